"""From the IR back to ONNX."""

from ingest.export.files import linked_onnx, stream_onnx, write_onnx

__all__ = ["linked_onnx", "stream_onnx", "write_onnx"]
