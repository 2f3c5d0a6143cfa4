"""onnxruntime's operators. They have a namespace of their own, since some share a name with ONNX's."""

from ingest.ops.microsoft.attention import *
from ingest.ops.microsoft.experts import *
from ingest.ops.microsoft.fused import *
from ingest.ops.microsoft.images import *
from ingest.ops.microsoft.qlinear import *
from ingest.ops.microsoft.quantized import *
