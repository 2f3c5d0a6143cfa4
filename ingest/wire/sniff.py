"""Recognises the files that people mistake for models."""

import re

from ingest.errors import Code, IngestError

SIGNATURE_BYTES = 64

_LFS_POINTER = b"version https://git-lfs"
_LFS_REMEDY = "a Git LFS pointer, not the file that it stands for: run `git lfs pull`"
_PAGE_REMEDY = "download the file itself, not the page about it"
_EXPORT = "export the model to ONNX"
_HTML = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[ >])")

_OTHER_FORMATS = {
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]": f"an HTML or XML page: {_PAGE_REMEDY}",
    rb"(\xef\xbb\xbf)?\s*\{\s*\"": "JSON: give the model's .onnx file",
    rb"PK\x03\x04": "a zip archive, as PyTorch checkpoints are: unpack it, or export to ONNX",
    rb"\x80(\x02\x8a\x0a|[\x04\x05]\x95)": f"a Python pickle, as old PyTorch checkpoints are: {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, as Keras models are: {_EXPORT}",
    rb"\x1f\x8b": "a gzip archive: unpack it first",
    rb"GGUF": f"a GGUF file: {_EXPORT}",
    rb"(?s)..\x00\x00ORTM": "in onnxruntime's own format: give the .onnx file that it was made from",
    rb"(?s)(?!\x08.\x12).{4}\x00{4}\{\"": f"a safetensors file: {_EXPORT}",
    rb"[\t\n\r -~]+\Z": "plain text: give the model's binary .onnx file",
}
_SIGNATURES = [(re.compile(pattern), what) for pattern, what in _OTHER_FORMATS.items()]


def malformed(problem: str) -> IngestError:
    return IngestError(Code.MALFORMED, f"{problem}. The file is damaged: copy or export it again")


def refuse_other_formats(start: bytes) -> None:
    """Raise if a file that starts with these bytes is known not to be a model."""
    if not start:
        raise IngestError(Code.EMPTY_FILE, "the file is empty: copy or download it again")
    if start.startswith(_LFS_POINTER):
        raise IngestError(Code.LFS_POINTER, f"the file is {_LFS_REMEDY}")
    for pattern, what in _SIGNATURES:
        if pattern.match(start):
            raise IngestError(Code.NOT_ONNX, f"the file is no ONNX model: it is {what}")
    if start[0] < 8 or start[0] & 7 not in (0, 1, 2, 3, 5):
        raise IngestError(Code.NOT_ONNX, "the file is no ONNX model: it does not start as protobuf does")


def refuse_stand_ins(location: str, start: bytes) -> None:
    """Raise if a data file is what a failed download leaves. Weights can be any bytes, so few signs count."""
    if start.startswith(_LFS_POINTER):
        raise IngestError(Code.LFS_POINTER, f"the data file {location!r} is {_LFS_REMEDY}")
    if _HTML.match(start):
        raise IngestError(Code.NOT_ONNX, f"the data file {location!r} is an HTML page: {_PAGE_REMEDY}")
