"""What sets two versions apart, found without reading a stored tensor."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from ingest.ir import TensorData, TensorType
from ingest.registry.manifest import Port
from ingest.registry.model import Model
from ingest.store.reading import StoredData

Section = Literal["input", "output", "operator", "tensor", "option", "content"]
_DIGITS = 16  # of a digest, to show


class Change(msgspec.Struct, frozen=True):
    """One thing that differs. It is None on the side that lacks it."""

    section: Section
    name: str
    before: str | None
    after: str | None


def changes(first: Model, second: Model) -> Iterator[Change]:
    for (section, before), after in zip(_facts(first).items(), _facts(second).values(), strict=True):
        for name in before | after:
            if before.get(name) != after.get(name):
                yield Change(section, name, before.get(name), after.get(name))


def _facts(model: Model) -> dict[Section, dict[str, str | None]]:
    manifest = model.manifest
    options, recipe = manifest.provenance.options, manifest.recipe_digest
    return {
        "input": _ports(manifest.inputs),
        "output": _ports(manifest.outputs),
        "operator": {name: str(count) for name, count in manifest.operators.items()},
        "tensor": {name: _tensor(data) for name, data in model.tensors.items()},
        "option": {name: msgspec.json.encode(value).decode() for name, value in options.items()},
        # These catch all the rest, such as an attribute, an edge or metadata.
        "content": {"source": recipe and recipe[:_DIGITS], "graph": manifest.graph_digest[:_DIGITS]},
    }


def _ports(ports: list[Port]) -> dict[str, str | None]:
    return {port.name: port.type + " with a default" * port.has_default for port in ports}


def _tensor(data: TensorData) -> str:
    digest = data.address if isinstance(data, StoredData) else data.digest
    return f"{TensorType(data.dtype, data.shape)} {digest[:_DIGITS]}"
