"""What sets two versions apart, found without reading a stored tensor."""

import posixpath
from collections.abc import Iterator
from typing import Literal, get_args

import msgspec

from ingest.ir import TensorData, TensorType
from ingest.plain import Plain
from ingest.registry.format import format1
from ingest.registry.format.documents import digest_of
from ingest.registry.format.manifest import Port
from ingest.registry.model import Model
from ingest.registry.part import Part
from ingest.tensor_store.stored_data import StoredData

Section = Literal["variant", "file", "input", "output", "operator", "cost", "tensor", "option", "content"]
_Facts = dict[Section, dict[str, str | None]]
_DIGITS = 16  # of a digest, to show


class Change(Plain, msgspec.Struct, frozen=True, omit_defaults=True):
    """One thing that differs. It is None on the side that lacks it."""

    section: Section
    name: str
    before: str | None
    after: str | None
    part: str | None = None
    """The part of a bundle that it is in."""


def changes(first: Model, second: Model, part: str | None = None) -> Iterator[Change]:
    """The differences. Parts are paired by path, unless each side has one. `part` limits it to that one."""
    models = first, second
    digests = format1.digests_for(first.manifest, second.manifest)
    yield from _differing(_variant_facts(first), _variant_facts(second))
    if not any(model.manifest.is_bundle for model in models):
        yield from _differing(_lone_facts(first, part, digests), _lone_facts(second, part, digests))
        return
    if part is None:
        yield from _differing(_version_facts(first), _version_facts(second))
    for path, pair in _pairs(first, second, part).items():
        if len({each and each.description.graph_digest for each in pair}) > 1:
            before, after = (_part_facts(each, digests) if each else {} for each in pair)
            yield from _differing(before, after, path)


def _pairs(first: Model, second: Model, part: str | None) -> dict[str, tuple[Part | None, Part | None]]:
    """The parts to compare, by path. None stands for a `part` that one side lacks."""
    are_single = len(first.parts) == len(second.parts) == 1
    if part is not None:
        path = (first if posixpath.normpath(part) in first.parts else second).part(part).path
        before, after = (
            model.parts.get(path) if model.manifest.is_bundle and not are_single else model.part()
            for model in (first, second)
        )
        return {path: (before, after)}
    if are_single:
        return {(second if second.manifest.is_bundle else first).part().path: (first.part(), second.part())}
    return {
        path: (before, second.parts[path]) for path, before in first.parts.items() if path in second.parts
    }


def _differing(first: _Facts, second: _Facts, part: str | None = None) -> Iterator[Change]:
    for section in get_args(Section):
        before, after = first.get(section, {}), second.get(section, {})
        for name in before | after:
            if before.get(name) != after.get(name):
                yield Change(section, name, before.get(name), after.get(name), part)


def _lone_facts(model: Model, part: str | None, digests: format1.Digests) -> _Facts:
    facts = _part_facts(model.part(part), digests)
    return {
        **facts,
        "option": _options(model),
        "content": {"source": _source(model, digests), **facts["content"]},
    }


def _variant_facts(model: Model) -> _Facts:
    if (variant := model.manifest.provenance.variant) is None:
        return {}
    facts = {
        "parent": f"{variant.parent.ref} {variant.parent.digest[:_DIGITS]}",
        "steps": str(variant.steps),
        "error": variant.error_text or None,
        "kept": ", ".join(map(str, variant.kept)) or None,
    }
    return {"variant": facts}


def _version_facts(model: Model) -> _Facts:
    files = model.manifest.files or model.files.values()
    return {
        "file": {file.path: f"{file.size} bytes {file.digest[:_DIGITS]}" for file in files},
        "option": _options(model),
    }


def _part_facts(part: Part, digests: format1.Digests) -> _Facts:
    return {
        "input": _ports(part.description.inputs),
        "output": _ports(part.description.outputs),
        "operator": {name: str(count) for name, count in part.description.operators.items()},
        "cost": {"parameters": str(part.parameters)},
        "tensor": {name: _tensor(data) for name, data in part.tensors.items()},
        # This catches all the rest, such as an attribute, an edge or metadata.
        "content": {"graph": digests.of_ir(part.graph_json())[:_DIGITS]},
    }


def _options(model: Model) -> dict[str, str | None]:
    options = model.manifest.provenance.options
    return {name: msgspec.json.encode(value).decode() for name, value in options.items()}


def _source(model: Model, digests: format1.Digests) -> str | None:
    each = [digests.of_file(file) for file in model.files.values()]
    return digest_of("".join(each).encode())[:_DIGITS] if each else None


def _ports(ports: list[Port]) -> dict[str, str | None]:
    return {port.name: f"{port.type} with a default" if port.has_default else port.type for port in ports}


def _tensor(data: TensorData) -> str:
    digest = data.address if isinstance(data, StoredData) else data.digest
    return f"{TensorType(data.dtype, data.shape)} {digest[:_DIGITS]}"
