"""Remembers what inference found, since blocks repeat within a model and architectures across a zoo."""

from collections.abc import Hashable

from ingest.ops.base import Op
from ingest.phases.inference import Inferred

_MOST_SHARED = 4096
_LONGEST_SHARED = 64
_LIGHT_KINDS = ("int", "float", "string", "ints", "floats")

_shared: dict[Hashable, list[Inferred]] = {}


class Memo(dict[Hashable, list[Inferred] | None]):
    """One graph's findings, with None for what is new. The small ones serve later graphs too."""

    def __missing__(self, key: Hashable) -> list[Inferred] | None:
        if (found := _shared.get(key)) is not None:
            self[key] = found
        return found

    def note(self, key: tuple[Hashable, ...], op: Op, found: list[Inferred]) -> None:
        self[key] = found
        if len(key) // 2 + len(found) <= _LONGEST_SHARED and _is_light(op) and all(map(_is_exact, found)):
            if len(_shared) >= _MOST_SHARED:
                _shared.clear()
            _shared[key] = found


def _is_light(op: Op) -> bool:
    """A user's class is left out, since it may be edited in a running program."""
    is_ours = type(op).__module__.startswith("ingest.") and not op.is_opaque
    return is_ours and all(
        attribute.kind in _LIGHT_KINDS
        and (not isinstance(attribute.value, tuple | str) or len(attribute.value) <= _LONGEST_SHARED)
        for attribute in op.attributes()
    )


def _is_exact(found: Inferred) -> bool:
    """A key does not tell -0.0 from 0.0, and no result may depend on the models that came before."""
    return not any(isinstance(element, float) for element in found.elements or ())
