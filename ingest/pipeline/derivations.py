"""Turns the arguments of `derive` into a derivation, for a worker to carry out. All of it blocks."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ingest.derivation import Derivation, Parent, Sample, Steps, checked_steps
from ingest.errors import Code, IngestError, tolerating
from ingest.registry.format.manifest import Manifest
from ingest.registry.format.names import check_name
from ingest.registry.registry import Registry

GivenSample: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | bytes
"""Arrays by the inputs' names, or an .npz file of them: its path or its content."""
Samples: TypeAlias = GivenSample | Sequence[GivenSample] | None


def derivation_of(
    registry: Registry, ref: str, name: str, steps: Steps, inputs: Samples, check: bool
) -> Derivation:
    """The derivation from the version that `ref` names now."""
    check_name(name)
    given = [] if inputs is None else [*inputs] if isinstance(inputs, list | tuple) else [inputs]
    steps = checked_steps(steps, check=check, has_samples=bool(given))
    model = registry.open(ref)
    if name in _names_of_ancestors(registry, model.manifest):
        problem = f"a variant needs a name of its own, or it would become the latest version of {name}"
        raise IngestError(Code.INVALID_NAME, problem)
    if steps.part is not None:
        model.part(steps.part)
    parent = Parent(model.name, model.version, model.manifest.digest, model.manifest.logical_bytes)
    samples = tuple(_sample(each, f"sample {number}") for number, each in enumerate(given, 1))
    return Derivation(parent=parent, steps=steps, samples=samples, check=check)


def _names_of_ancestors(registry: Registry, manifest: Manifest) -> set[str]:
    """The version's own name, and those of its ancestors as far as the registry still has them."""
    names, seen = {manifest.name}, set[str]()
    with tolerating(Code.UNKNOWN_MODEL, Code.DAMAGED):
        while (variant := manifest.provenance.variant) and variant.parent.digest not in seen:
            names.add(variant.parent.name)
            seen.add(variant.parent.digest)
            manifest = registry.open(variant.parent.ref).manifest
    return names


def _sample(given: object, label: str) -> Sample:
    try:
        if isinstance(given, str | os.PathLike):
            return Sample(label := os.fsdecode(given), Path(given).read_bytes())
        if isinstance(given, Mapping | bytes):
            return Sample(label, given if isinstance(given, bytes) else _npz(given))
    except (OSError, ValueError) as error:
        raise IngestError(Code.INVALID_OPTION, f"cannot read {label} as .npz: {error}") from None
    problem = (
        f"{label} must be a dict of arrays by name or the path of an .npz file, not {type(given).__name__}"
    )
    raise IngestError(Code.INVALID_OPTION, problem)


def _npz(arrays: Mapping[str, Any]) -> bytes:
    """`np.savez` would take an input that is named `file` for its own argument."""
    import numpy as np

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, given in arrays.items():
            array = np.asarray(given)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
    return content.getvalue()
