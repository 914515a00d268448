"""llama.cpp as a peer: GGUF files of a Llama-style checkpoint, and a model that gives logits.

    model = llama.Model(llama.gguf("Q4_0"), threads=1)
    logits = model.decode(tokens, all_logits=True)

The files hold no tokenizer, as the ONNX files beside them hold none. Writing one needs `gguf`.
"""

import ctypes
import functools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import llama_build, models


@functools.cache
def library(build="native"):
    """llama-cpp-python's low-level module. One process can load only one build."""
    if "llama_cpp" in sys.modules:
        raise RuntimeError(f"another build is loaded: use {build!r} in a process of its own")
    sys.path.insert(0, str(llama_build.folder(build)))
    from llama_cpp import llama_cpp

    llama_cpp.silence = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(llama_cpp.silence, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def gguf(kind, name="llm-fused"):
    """The file of one of `models.FUSED`, as "F32", "Q8_0", "Q4_0", "Q4_K_M" and so on."""
    target = models.cache() / "gguf" / f"{name}.{kind}.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch, "floats.gguf")
            _write_floats(models.checkpoint(name), draft)
            if kind != "F32":
                draft = _quantize(draft, kind)
            draft.rename(target)
    return target


def _write_floats(checkpoint, target):
    import gguf
    import ml_dtypes  # noqa: F401 (gives NumPy bfloat16)
    from safetensors import safe_open

    config = json.loads((checkpoint / "config.json").read_text())
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    for key, value in {
        "vocab_size": config["vocab_size"],
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads["q"],
        "attention.head_count_kv": heads["k"],
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    renamer = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(checkpoint / "model.safetensors", "numpy") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (it is no mapping)
            module, tensor = name.removesuffix(".weight"), tensors.get_tensor(name)
            if module.endswith(("q_proj", "k_proj")):
                tensor = tensor[_paired_rows(len(tensor), heads[module[-6]])]
            writer.add_tensor(f"{renamer[module]}.weight", tensor.astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _paired_rows(count, heads):
    """A checkpoint rotates row i of a head with row i + half. llama.cpp wants those adjacent."""
    first, second = np.split(np.arange(count).reshape(heads, -1), 2, axis=1)
    return np.stack([first, second], axis=-1).ravel()


def _quantize(source, kind):
    api, target = library(), source.with_name("quantized.gguf")
    parameters = api.llama_model_quantize_default_params()
    parameters.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp could not quantise to {kind}")
    return target


class Model:
    """One sequence of up to `context` tokens. `length` is how many are in the cache."""

    def __init__(self, path, *, threads=1, context=1024, build="native", flash_attention=True):
        api = self._api = library(build)
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        parameters = api.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = context
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.flash_attn_type = int(flash_attention)
        self._context = api.llama_init_from_model(self._model, parameters)
        self._keep_threads(threads)
        self._batch = api.llama_batch_init(context, 0, 1)
        self._words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self.length = 0

    def _keep_threads(self, threads):
        """As llama.cpp's own programs do. Otherwise it starts its threads anew for each token."""
        # Through libllama, which has loaded ggml. The folder holds further copies of that.
        native = ctypes.CDLL(str(Path(self._api.__file__).with_name("lib") / "libllama.so"))
        parameters = ctypes.create_string_buffer(4096)  # Room for a `ggml_threadpool_params`.
        native.ggml_threadpool_params_init(parameters, threads)
        native.ggml_threadpool_new.restype = ctypes.c_void_p
        pool = ctypes.c_void_p(native.ggml_threadpool_new(parameters))
        native.llama_attach_threadpool(ctypes.c_void_p(self._context), pool, pool)

    def rewind(self, length=0):
        """Forget all tokens after the first `length`."""
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1)
        self.length = length

    def decode(self, tokens, *, all_logits=False):
        """Append tokens. Gives a row of logits for the last, or for each."""
        batch, count = self._batch, len(tokens)
        batch.n_tokens = count
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index] = int(token), self.length + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = all_logits or index == count - 1
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self.length += count
        shape = count if all_logits else 1, self._words
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape).copy()
