"""The intermediate representation: graphs of typed values. It knows no protobuf and does no I/O."""

from ingest.ir import dims
from ingest.ir.data import MemoryData, SparseData, TensorData
from ingest.ir.dtypes import DType
from ingest.ir.expr import Dim, Expr
from ingest.ir.graph import OMITTED, Graph, ModelInfo, Node, Value
from ingest.ir.operator import Attribute
from ingest.ir.types import (
    MapType,
    OpaqueType,
    OptionalType,
    SequenceType,
    Shape,
    SparseTensorType,
    TensorType,
    Type,
)

__all__ = [
    "OMITTED",
    "Attribute",
    "DType",
    "Dim",
    "Expr",
    "Graph",
    "MapType",
    "MemoryData",
    "ModelInfo",
    "Node",
    "OpaqueType",
    "OptionalType",
    "SequenceType",
    "Shape",
    "SparseData",
    "SparseTensorType",
    "TensorData",
    "TensorType",
    "Type",
    "Value",
    "dims",
]
