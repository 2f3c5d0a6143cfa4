"""The built-in rewrites that write an operator out in simpler ones, for a target that lacks it.

An expansion is called as a user's rewrite is, except that its constant inputs are traced too. It holds at
every size, 0 and 1 included. It returns None for a form that it does not cover: ONNX's function body is
then used, if there is one. It raises `Inexpressible` if no exact form exists.
"""

from ingest.expansions import (
    arithmetic,
    attention,
    movement,
    normalization,
    products,
    quantization,
    reduction,
)
from ingest.tracing.replacements import RewriteTable

__all__ = ["EXPANSIONS"]

_FAMILIES = (arithmetic, attention, movement, normalization, products, quantization, reduction)
EXPANSIONS = RewriteTable({cls: function for family in _FAMILIES for cls, function in family.TABLE.items()})
