"""The operators of ai.onnx.ml that prepare features and labels."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from ingest.ir import Dim, DType, MapType, SequenceType, TensorData, TensorType, Value, dims
from ingest.ops.base import Draft, Op, Tensor
from ingest.ops.rules import require

__all__ = [
    "ArrayFeatureExtractor",
    "Binarizer",
    "CastMap",
    "CategoryMapper",
    "DictVectorizer",
    "FeatureVectorizer",
    "Imputer",
    "LabelEncoder",
    "Normalizer",
    "OneHotEncoder",
    "Scaler",
    "ZipMap",
]

Floats: TypeAlias = tuple[float, ...]
Integers: TypeAlias = tuple[int, ...]
Strings: TypeAlias = tuple[str, ...]


class Classical(Op):
    domain = "ai.onnx.ml"


def rows(x: Tensor) -> Dim:
    """The number of samples. A vector is one sample."""
    if x.dims is None:
        return dims.unknown()
    return x.dims[0] if x.rank > 1 else 1


class ArrayFeatureExtractor(Classical):
    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        if x.dims is None:
            return x
        require(x.dims, "the input must not be a scalar")
        count = dims.unknown() if indices.dims is None else dims.product(indices.dims)
        return x.with_shape((*(x.dims[:-1] or (1,)), count))


class Binarizer(Classical):
    threshold: float = 0.0

    def infer(self, x: Tensor) -> Tensor:
        return x


class Imputer(Classical):
    imputed_value_floats: Floats | None = None
    imputed_value_int64s: Integers | None = None
    replaced_value_float: float = 0.0
    replaced_value_int64: int = 0

    def infer(self, x: Tensor) -> Tensor:
        return x


class _ToFloat(Classical):
    def infer(self, x: Tensor) -> Tensor:
        return x.with_dtype(DType.FLOAT32)


class Normalizer(_ToFloat):
    norm: Literal["MAX", "L1", "L2"] = "MAX"


class Scaler(_ToFloat):
    offset: Floats | None = None
    scale: Floats | None = None


class CastMap(Classical):
    cast_to: Literal["TO_FLOAT", "TO_STRING", "TO_INT64"] = "TO_FLOAT"
    map_form: Literal["DENSE", "SPARSE"] = "DENSE"
    max_map: int = 1

    def infer(self, x: MapType) -> Tensor:
        dtype = {"TO_FLOAT": DType.FLOAT32, "TO_STRING": DType.STRING, "TO_INT64": DType.INT64}[self.cast_to]
        if self.map_form == "DENSE":
            return Tensor(dtype, (1, dims.unknown()))
        require(self.max_map > 0, "max_map must be positive")
        return Tensor(dtype, (1, self.max_map))


class DictVectorizer(Classical):
    int64_vocabulary: Integers | None = None
    string_vocabulary: Strings | None = None

    def infer(self, x: MapType) -> Tensor:
        dtype = x.element.dtype if isinstance(x.element, TensorType) else DType.UNDEFINED
        return Tensor(dtype, (1, len(self.string_vocabulary or self.int64_vocabulary or ())))


class FeatureVectorizer(Classical):
    inputdimensions: Integers | None = None

    def infer(self, *inputs: Tensor) -> Tensor:
        widths = self.inputdimensions or ()
        require(min(widths, default=0) >= 0, "inputdimensions must not be negative")
        return Tensor(DType.FLOAT32, (rows(inputs[0]), sum(widths) if widths else dims.unknown()))


class _Categories(Classical):
    cats_int64s: Integers | None = None
    cats_strings: Strings | None = None


class CategoryMapper(_Categories):
    default_int64: int = -1
    default_string: str = "_Unused"

    def infer(self, x: Tensor) -> Tensor:
        other = {DType.STRING: DType.INT64, DType.INT64: DType.STRING}
        return x.with_dtype(other.get(x.dtype, DType.UNDEFINED))


class OneHotEncoder(_Categories):
    zeros: bool = True

    def infer(self, x: Tensor) -> Tensor:
        count = len(self.cats_int64s or self.cats_strings or ())
        return Tensor(DType.FLOAT32, None if x.dims is None else (*x.dims, count))


class LabelEncoder(Classical):
    keys_floats: Floats | None = None
    keys_int64s: Integers | None = None
    keys_strings: Strings | None = None
    keys_tensor: TensorData | None = None
    values_floats: Floats | None = None
    values_int64s: Integers | None = None
    values_strings: Strings | None = None
    values_tensor: TensorData | None = None
    default_float: float = -0.0
    default_int64: int = -1
    default_string: str = "_Unused"
    default_tensor: TensorData | None = None

    def infer(self, x: Tensor) -> Tensor:
        if self.values_tensor is not None:
            return x.with_dtype(self.values_tensor.dtype)
        lists = {
            DType.FLOAT32: self.values_floats,
            DType.INT64: self.values_int64s,
            DType.STRING: self.values_strings,
        }
        given = [dtype for dtype, values in lists.items() if values is not None]
        require(given, "it needs values")
        return x.with_dtype(max(given, key=lambda dtype: bool(lists[dtype])))

    @classmethod
    def upgrade(cls, node: Draft) -> Sequence[Value] | None:
        """Version 1 maps its classes to their positions or back, as the input's dtype asks."""
        if node.opset >= 2:
            return None
        classes, dtype = node.attributes.pop("classes_strings", ()), node.input(0).dtype
        require(isinstance(classes, tuple), "classes_strings must be a list")
        positions = tuple(range(len(classes)))
        if dtype is DType.INT64 or (not dtype and "default_string" in node.attributes):
            node.attributes.update(keys_int64s=positions, values_strings=classes)
        else:
            node.attributes.update(keys_strings=classes, values_int64s=positions)
        return None

    def lower(self, node: Draft) -> Sequence[Value] | None:
        if node.opset < 2:
            for name in ("keys_int64s", "keys_strings", "values_int64s", "values_strings"):
                node.attributes.pop(name, None)
            node.attributes["classes_strings"] = self.keys_strings or self.values_strings or ()
        return None


class ZipMap(Classical):
    classlabels_int64s: Integers | None = None
    classlabels_strings: Strings | None = None

    def infer(self, x: Tensor) -> SequenceType:
        key = DType.STRING if self.classlabels_strings else DType.INT64
        return SequenceType(MapType(TensorType(DType.FLOAT32, ()), key), rows(x))
