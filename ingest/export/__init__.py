"""From the IR back to ONNX."""

from ingest.export.files import DataFile, linked_onnx, save, stream_onnx, write_onnx

__all__ = ["DataFile", "linked_onnx", "save", "stream_onnx", "write_onnx"]
