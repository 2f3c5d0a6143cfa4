"""The passes that a caller can turn on and off by name."""

import msgspec

from ingest.errors import Code, IngestError
from ingest.options import Options


class Pass(msgspec.Struct, frozen=True):
    does: str
    simplifies: bool = True
    """Whether turning `simplify` off turns it off."""
    default: bool = True


PASSES = {
    "identity": Pass("Removes Identity nodes.", simplifies=False),
    "fold": Pass("Evaluates nodes whose inputs and outputs are small constants.", simplifies=False),
    "remap": Pass("Gives convolutions and pools their 1d, 2d or 3d kind.", simplifies=False),
    "no-op": Pass("Removes nodes that give back their input.", simplifies=False),
    "linear": Pass("Makes Linear of products with a constant matrix.", simplifies=False),
    "attention": Pass("Makes Attention of scaled dot-product attention.", simplifies=False),
    "dead-code": Pass("Removes nodes that no output needs.", simplifies=False),
    "fold-large": Pass("Evaluates larger constant nodes, within the size budget."),
    "fold-shapes": Pass("Makes constants of values that the shapes determine."),
    "known-branch": Pass("Replaces an If whose condition is known by its branch."),
    "reshape-target": Pass("Makes constants of computed Reshape targets."),
    "reshape-as-transpose": Pass("Makes a Transpose of a Reshape that only moves dims of 1."),
    "shape-arithmetic": Pass("Computes each vector of sizes once, and in one step where it can."),
    "neutral": Pass("Removes operations with a neutral operand."),
    "add-zero": Pass("Removes the addition of a float zero, which can change the sign of a zero."),
    "broadcast": Pass("Removes an Expand whose user broadcasts anyway."),
    "idempotent": Pass("Removes operators that repeat or undo the one before."),
    "chains": Pass("Merges runs of views, Transpose, Cast, Slice and Concat."),
    "common-nodes": Pass("Merges pure nodes with equal attributes and the same inputs."),
    "equal-constants": Pass("Merges constants with the same bits."),
    "unused-outputs": Pass("Omits optional outputs that nothing reads."),
    "fold-into-conv": Pass("Folds BatchNormalization and constant arithmetic into weights.", default=False),
    "freeze-inputs": Pass("Makes constants of inputs that have a default.", default=False),
}


def check_options(options: Options) -> None:
    for name in (*options.enable, *options.disable):
        if name not in PASSES:
            raise IngestError(
                Code.INVALID_OPTION, f"there is no pass {name!r}: choose from {', '.join(PASSES)}"
            )
        if name in options.enable and name in options.disable:
            raise IngestError(Code.INVALID_OPTION, f"the pass {name!r} is both enabled and disabled")
    for name, size in options.dims.items():
        if not 0 <= size < 1 << 63:
            raise IngestError(Code.INVALID_OPTION, f"{size} is no size for the dim {name!r}")


def active_passes(options: Options) -> frozenset[str]:
    usual = {name for name, one in PASSES.items() if one.default and (options.simplify or not one.simplifies)}
    return frozenset(usual.union(options.enable).difference(options.disable))
