"""Writes docs/operators.md from the operator classes: `make docs`."""

from itertools import groupby

import msgspec

from ingest.ir.operator import attribute_fields, formal_inputs
from ingest.ops import Op, catalog

HEAD = """# Operators

Generated from the classes by `make docs`. Each class stands for its operator at every opset, in the newest
form. Any other operator passes through as `Opaque`.

An input with `?` is optional, one with `*` repeats, and one in bold is lifted into `node.parameters`.
An attribute with `!` is required. "Folds" says that a node with constant inputs is evaluated.
"""


def _row(cls):
    inputs = [
        ("**{}**" if formal.parameter else "{}").format(formal.name)
        + ("\\*" if formal.variadic else "?" if formal.optional else "")
        for formal in formal_inputs(cls)
    ]
    attributes = [name + "!" * (default is msgspec.NODEFAULT) for name, _, default in attribute_fields(cls)]
    folds = "yes" if cls.pure and (cls.views_input or cls.fold is not Op.fold) else ""
    return f"| `{cls.__name__}` | {', '.join(inputs)} | {', '.join(attributes)} | {folds} |"


def page():
    lines = [HEAD]
    ordered = sorted(catalog.built_in(), key=lambda cls: (cls.domain, cls.__name__))
    for domain, classes in groupby(ordered, lambda cls: cls.domain):
        lines += [
            f"## {domain or 'ai.onnx'}\n",
            "| class | inputs | attributes | folds |",
            "| --- | --- | --- | --- |",
        ]
        lines += [*map(_row, classes), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
