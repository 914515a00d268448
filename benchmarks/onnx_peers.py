"""The other folders, file to file. `python -m benchmarks.onnx_peers NAME IN OUT` runs one.

Each imports only what it needs, since that counts in the time and the peak of its process.
"""

import os
import sys


def onnxruntime(source, target):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = os.fspath(target)
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_prepacking", "1")
    if os.path.exists(f"{source}.data"):
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, f"{os.path.basename(target)}.data")
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def onnxscript(source, target):
    import onnx_ir
    from onnxscript import optimizer

    model = onnx_ir.load(source)
    optimizer.optimize(model, input_size_limit=1 << 40, output_size_limit=1 << 40)
    onnx_ir.save(model, target)


def onnxslim(source, target):
    import onnxslim

    onnxslim.slim(source, target)


def onnxsim(source, target):
    import onnx
    import onnxsim

    onnx.save(onnxsim.simplify(source)[0], target)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
