"""What sets two versions apart, found without reading a stored tensor."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from ingest.ir import TensorData, TensorType
from ingest.registry.documents import digest_of
from ingest.registry.first_format import has_first_digest
from ingest.registry.identity import common_ir_digest, ir_digest, recipe_digest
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
    is_old = has_first_digest(first.manifest) or has_first_digest(second.manifest)
    for (section, before), after in zip(
        _facts(first, is_old).items(), _facts(second, is_old).values(), strict=True
    ):
        for name in before | after:
            if before.get(name) != after.get(name):
                yield Change(section, name, before.get(name), after.get(name))


def _facts(model: Model, is_old: bool) -> dict[Section, dict[str, str | None]]:
    manifest = model.manifest
    options = manifest.provenance.options
    return {
        "input": _ports(manifest.inputs),
        "output": _ports(manifest.outputs),
        "operator": {name: str(count) for name, count in manifest.operators.items()},
        "tensor": {name: _tensor(data) for name, data in model.tensors.items()},
        "option": {name: msgspec.json.encode(value).decode() for name, value in options.items()},
        # These catch all the rest, such as an attribute, an edge or metadata.
        "content": {
            "source": _source(model, is_old),
            "graph": (common_ir_digest if is_old else ir_digest)(model.graph_json())[:_DIGITS],
        },
    }


def _source(model: Model, by_recipe: bool) -> str | None:
    digests = [file.digest for file in model.manifest.files]
    if by_recipe:
        digests = [recipe_digest(file.recipe) for file in model.files.values()]
    return digest_of("".join(digests).encode())[:_DIGITS] if digests else None


def _ports(ports: list[Port]) -> dict[str, str | None]:
    return {port.name: port.type + " with a default" * port.has_default for port in ports}


def _tensor(data: TensorData) -> str:
    digest = data.address if isinstance(data, StoredData) else data.digest
    return f"{TensorType(data.dtype, data.shape)} {digest[:_DIGITS]}"
