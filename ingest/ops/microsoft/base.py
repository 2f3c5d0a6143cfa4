"""The domain of onnxruntime's own operators."""

from ingest.ops.base import Op


class Contrib(Op):
    domain = "com.microsoft"
