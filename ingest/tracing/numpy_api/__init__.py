"""NumPy's functions for traced values, written in ONNX's operators.

An implementation gives NumPy's result or raises. It may get NumPy arrays as well as traced values, since an
operator's result is an array whenever it is known at once.
"""

import numpy as np

from ingest.tracing.numpy_api import (
    creation,
    elementwise,
    indexing,
    joining,
    products,
    reductions,
    shapes,
    sorting,
    writing,
)
from ingest.tracing.numpy_api.arguments import Functions, result_type

FUNCTIONS: Functions = {
    **creation.FUNCTIONS,
    **creation.NEW_ARRAYS,
    **elementwise.FUNCTIONS,
    **indexing.FUNCTIONS,
    **joining.FUNCTIONS,
    **products.FUNCTIONS,
    **reductions.FUNCTIONS,
    **sorting.FUNCTIONS,
}
"""Those whose results share no memory with their arguments."""

VIEWS: Functions = {
    **creation.VIEWS,
    **indexing.VIEWS,
    **joining.VIEWS,
    **products.VIEWS,
    **reductions.VIEWS,
    **shapes.VIEWS,
    **writing.FUNCTIONS,
    "result_type": result_type,
    "can_cast": lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting),
    "iscomplexobj": lambda x: x.dtype.kind == "c",
}
"""Those whose results are taken as they are: views, the arguments themselves, and what is no array."""
