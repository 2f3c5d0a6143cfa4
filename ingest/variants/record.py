"""What a variant records of the steps that were taken on its graphs."""

from collections.abc import Mapping

from msgspec.structs import replace

from ingest.derivation import Derivation, Variant
from ingest.variants.precision import Converted
from ingest.variants.signature import Signatures


def variant_record(
    derivation: Derivation, before: Variant | None, signatures: Signatures, converted: Mapping[str, Converted]
) -> Variant:
    """`before` is the parent's own record. The graphs are by path, which for a lone model is empty."""
    steps, first_names = derivation.steps, dict(before.first_names if before else {})
    for path, renamed in signatures.renamed.items():
        earlier = first_names.get(path, {})
        first_names[path] = {name: first for name, first in earlier.items() if name not in renamed}
        first_names[path] |= {new: earlier.get(old, old) for old, new in renamed.items()}
    return Variant(
        parent=derivation.parent,
        steps=steps,
        error=max((each.error for each in converted.values() if each.error is not None), default=None),
        note=_note(converted)
        if derivation.check or not converted
        else "not measured, since the check was turned off",
        kept=[replace(kept, part=path or None) for path, each in converted.items() for kept in each.kept],
        is_cut=bool(steps.cut_from or steps.cut_at or (before and before.is_cut)),
        first_names=first_names,
    )


def _note(converted: Mapping[str, Converted]) -> str:
    kinds = sorted({each.inputs for each in converted.values() if each.error is not None}, reverse=True)
    notes = [f"on {' and '.join(kinds)} inputs"] if kinds else []
    for path, each in converted.items():
        if each.error is None:
            notes.append(f"not measured{path and f' in {path}'}, since {each.unmeasured}")
        if each.differing:
            notes.append(
                f"the output {each.differing!r}{path and f' of {path}'} differs too, and holds no floats"
            )
    return "; ".join(notes)
