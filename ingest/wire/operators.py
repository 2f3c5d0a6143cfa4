"""Lists the operators that a file uses, before any pass has folded or merged them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ingest.wire.proto import AttributeProto, ModelProto, NodeProto

DEFAULT_DOMAINS = ("", "ai.onnx")
_RUNTIMES_OWN = re.compile(r"$|ai\.onnx|com\.microsoft")


def comparable_name(typed: str) -> str:
    """An operator's name as somebody typed it, in lower case and with a dot after any domain."""
    return typed.strip().replace("::", ".").replace(":", ".").casefold()


def source_operators(model: ModelProto) -> set[str]:
    """The operators of all graphs and functions, each after its domain unless that is the default.

    A call of a local function does not count, unless a runtime may have an operator of that name.
    """
    from ingest.wire.proto import text  # reading a registry imports this module, and needs no protobuf

    waiting: list[Sequence[NodeProto]] = [model.graph.node]
    for training in model.training_info:
        waiting += [training.initialization.node, training.algorithm.node]
    for function in model.functions:
        waiting += [function.node, *_bodies(function.attribute_proto)]
    used = set()
    while waiting:
        for node in waiting.pop():  # no slice: protobuf slows down with each of its objects that is alive
            used.add((node.domain, node.op_type, node.overload))
            if attributes := node.attribute:
                waiting += _bodies(attributes[:])
    used -= {
        (f.domain, f.name, f.overload) for f in model.functions if not _RUNTIMES_OWN.match(text(f.domain))
    }
    return {
        text(kind) if domain in DEFAULT_DOMAINS else f"{text(domain)}.{text(kind)}"
        for domain, kind, _ in used
    }


def _bodies(attributes: Iterable[AttributeProto]) -> list[Sequence[NodeProto]]:
    bodies: list[Sequence[NodeProto]] = []
    for attribute in attributes:
        if attribute.HasField("g") or attribute.graphs:
            bodies += [graph.node for graph in (attribute.g, *attribute.graphs)]
    return bodies
