"""The files that people most often give in place of a model, by their first bytes."""

import re

_CONVERT = "Export the model to ONNX or safetensors."
_KINDS = {
    rb"\Z": "is empty. Download or export it again.",
    rb"\W*version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` for the real file.",
    rb"(?i)\W*<(!doctype|html|\?xml|head|!--)": (
        "is a web page. Download the raw file, not the page that shows it."
    ),
    rb"PK\x03\x04|\x1f\x8b\x08|\x80[\x02-\x05][\x8a\x95c}]|.{257}ustar": (
        "is an archive or a PyTorch checkpoint. Unpack it, or export it to ONNX or safetensors."
    ),
    rb"GGUF|\x93NUMPY": f"is a GGUF or NumPy file. {_CONVERT}",
    rb"\x89HDF|....TFL3": f"is a Keras or LiteRT model. {_CONVERT}",
    rb"....ORTM": "is in onnxruntime's .ort format. Give the .onnx file that it was made from.",
    rb'[\xef\xbb\xbf\s]*{\s*"[\w.-]+"\s*:': (
        "is JSON, such as a configuration or an index of shards. Give the model's own file."
    ),
}
HEAD_BYTES = 512


def wrong_kind(head: bytes) -> str | None:
    """What a file that starts like this is, if it is a usual mistake, and the way out."""
    return next((kind for start, kind in _KINDS.items() if re.match(start, head, re.DOTALL)), None)
