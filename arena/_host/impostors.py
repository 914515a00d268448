"""The files that people most often give in place of a model."""

import re


def impostor(head: bytes) -> str | None:
    """What a file that starts like this really is, if it is a usual mistake, and the way out."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty. Download or export it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer. Run `git lfs pull` to get the real file."
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        return "is a web page. Download the raw file, not the page that shows it."
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b\x08")):
        return (
            "is an archive or a PyTorch checkpoint. Unpack it, or export it to ONNX or safetensors."
        )
    if head.startswith((b"GGUF", b"\x93NUMPY")):
        return "is a GGUF or NumPy file. Convert it to ONNX or safetensors."
    if re.match(rb'{\s*"[\w.-]+"\s*:', text):
        return "is JSON, such as a configuration or an index of shards. Give the file of weights."
    return None
