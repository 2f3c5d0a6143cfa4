"""`onnx-ingest operators`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workers.cli.common import command
from workers.cli.output import say_json, say_table
from workers.config import Settings

if TYPE_CHECKING:
    from ingest.codegen import OperatorSpec


def _cells(spec: OperatorSpec) -> list[str]:
    inputs = ", ".join(port.name + "?" * port.optional + "*" * port.variadic for port in spec.inputs)
    attributes = ", ".join(attribute.name + "!" * attribute.required for attribute in spec.attributes)
    return [spec.qualified_name, f"({inputs}) {attributes}"]


@command()
def operators(settings: Settings, as_json: bool) -> None:
    """List the typed operators.

    An input with ? is optional, one with * repeats, and an attribute with ! is required.

    With --json: attributes with their defaults, inputs, dtypes, and what each lowers to.
    """
    from ingest import codegen

    specs = codegen.operators()
    if as_json:
        for spec in specs:
            say_json(spec)
    else:
        say_table([["OPERATOR", "(INPUTS) ATTRIBUTES"], *map(_cells, specs)])
