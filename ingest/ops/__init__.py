"""One class per operator. A family module's `__all__` is the list of the operators that it adds."""

import typing as _typing
from inspect import ismodule as _is_module

from ingest.ops import catalog as _catalog
from ingest.ops import microsoft as microsoft
from ingest.ops.base import Draft as Draft
from ingest.ops.base import InvalidNode as InvalidNode
from ingest.ops.base import Op as Op
from ingest.ops.base import Opaque as Opaque
from ingest.ops.base import Param as Param
from ingest.ops.base import Tensor as Tensor
from ingest.ops.catalog import register as register

# isort: split
from ingest.ops.activations import *
from ingest.ops.arithmetic import *
from ingest.ops.attention import *
from ingest.ops.casting import *
from ingest.ops.coalesced import *
from ingest.ops.constants import *
from ingest.ops.control import *
from ingest.ops.convolution import *
from ingest.ops.elementwise import *
from ingest.ops.estimators import *
from ingest.ops.generators import *
from ingest.ops.indexing import *
from ingest.ops.linalg import *
from ingest.ops.linear import *
from ingest.ops.logic import *
from ingest.ops.ml import *
from ingest.ops.normalization import *
from ingest.ops.optionals import *
from ingest.ops.pooling import *
from ingest.ops.quantization import *
from ingest.ops.random import *
from ingest.ops.recurrent import *
from ingest.ops.reduction import *
from ingest.ops.reshaping import *
from ingest.ops.resize import *
from ingest.ops.sequences import *
from ingest.ops.signal import *
from ingest.ops.slicing import *
from ingest.ops.text import *
from ingest.ops.training import *
from ingest.ops.vision import *

_catalog.include(
    cls
    for cls in (*globals().values(), *vars(microsoft).values())
    if isinstance(cls, type) and issubclass(cls, Op) and cls not in (Op, Opaque)
)

if not _typing.TYPE_CHECKING:  # a type checker follows the imports above, and could not read this
    __all__ = [
        "microsoft",
        *(name for name, it in globals().items() if name[0] != "_" and not _is_module(it)),
    ]
