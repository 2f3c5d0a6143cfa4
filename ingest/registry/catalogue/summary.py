"""The part of a manifest that lists show and filter by."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import Any

import msgspec

from ingest.registry.format.manifest import Description, Manifest, Port
from ingest.wire.operators import DEFAULT_DOMAINS, comparable_name


class Summary(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A version in brief. The long fields stay JSON until somebody needs them."""

    name: str
    version: int
    digest: str
    nodes: int
    logical_bytes: int
    time: datetime
    opset: int | None
    domains: list[str]
    parameters: int
    weight_bytes: int
    dtype: str | None
    parent: str | None
    parent_digest: str | None
    inputs: msgspec.Raw
    outputs: msgspec.Raw
    operators: msgspec.Raw
    source_operators: msgspec.Raw
    operator_names: str
    """Each name by which `has_operator` finds an operator, in lower case and on a line of its own."""

    @classmethod
    def of(cls, manifest: Manifest) -> Summary:
        """The manifest must have all its fields."""
        assert manifest.parameters is not None and manifest.bytes_by_dtype is not None
        origin = manifest.provenance
        used = {*manifest.operators, *manifest.source_operators}
        names = {*used, *(name.rpartition(".")[2] for name in used), *manifest.special_kinds}
        parts: Collection[tuple[str | None, Description]] = manifest.parts.items() or [(None, manifest)]
        return cls(
            name=manifest.name,
            version=manifest.version,
            digest=manifest.digest,
            nodes=manifest.nodes,
            logical_bytes=manifest.logical_bytes,
            time=origin.time,
            opset=origin.opsets.get(""),
            domains=sorted({name.rpartition(".")[0] for name in used}.difference(DEFAULT_DOMAINS)),
            parameters=manifest.parameters,
            weight_bytes=sum(manifest.bytes_by_dtype.values()),
            dtype=manifest.dtype,
            parent=origin.variant.parent.ref if origin.variant else None,
            parent_digest=origin.variant.parent.digest if origin.variant else None,
            inputs=_json([_port(port, path) for path, part in parts for port in part.inputs]),
            outputs=_json([_port(port, path) for path, part in parts for port in part.outputs]),
            operators=_json(manifest.operators),
            source_operators=_json(manifest.source_operators),
            operator_names="".join(f"\n{name}\n" for name in names).casefold(),
        )

    def has_operator(self, typed: str) -> bool:
        """Whether the source or the IR has it. Case does not count, and the domain may be left out."""
        domain, _, name = (whole := comparable_name(typed)).rpartition(".")
        qualified = name if domain in DEFAULT_DOMAINS else whole
        return bool(name) and f"\n{qualified}\n" in self.operator_names


def _json(content: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(content))


def _port(port: Port, part: str | None) -> dict[str, Any]:
    """What is no tensor has only its type as text. A dim that is no number or name is None."""
    tensor = port.structure if port.structure and port.structure["kind"] == "tensor" else {}
    dims = tensor.get("shape")
    return {
        "name": port.name,
        "type": port.type,
        "dtype": None if tensor.get("dtype") == "undefined" else tensor.get("dtype"),
        "rank": None if dims is None else len(dims),
        "shape": None if dims is None else [None if isinstance(dim, list) else dim for dim in dims],
        "part": part,
    }
