"""Turns the arguments of `derive` into a derivation, for a worker to carry out. All of it blocks."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ingest.derivation import Derivation, Parent, Sample, Steps, checked_steps
from ingest.errors import Code, IngestError
from ingest.registry.format.names import check_name
from ingest.registry.registry import Registry

GivenSample: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | bytes
"""Arrays by the inputs' names, or an .npz file of them: its path or its content."""


def derivation_of(
    registry: Registry,
    ref: str,
    name: str,
    steps: Steps,
    inputs: GivenSample | Iterable[GivenSample],
    check: bool,
) -> tuple[Derivation, dict[str, str]]:
    """The derivation from the version that `ref` names now, and that version's tags."""
    check_name(name)
    given = [inputs] if isinstance(inputs, Mapping | str | os.PathLike | bytes) else [*inputs]
    steps = checked_steps(steps, check=check, has_samples=bool(given))
    model = registry.open(ref)
    if name == model.name:
        problem = f"a variant needs a name of its own, or it would become the latest version of {name}"
        raise IngestError(Code.INVALID_NAME, problem)
    if steps.part is not None:
        model.part(steps.part)
    parent = Parent(model.name, model.version, model.manifest.digest, model.manifest.logical_bytes)
    samples = tuple(_sample(each, number) for number, each in enumerate(given, 1))
    return Derivation(parent=parent, steps=steps, samples=samples, check=check), model.tags


def _sample(given: GivenSample, number: int) -> Sample:
    label = f"sample {number}" if isinstance(given, Mapping | bytes) else os.fsdecode(given)
    try:
        if isinstance(given, Mapping):
            return Sample(label, _npz(given))
        return Sample(label, given if isinstance(given, bytes) else Path(given).read_bytes())
    except (OSError, ValueError) as error:
        raise IngestError(Code.INVALID_OPTION, f"cannot read {label} as .npz: {error}") from None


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
