"""Reads ONNX files without reading their weights."""
