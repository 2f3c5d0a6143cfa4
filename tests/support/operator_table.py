"""Writes docs/operators.md from the catalogue of operators: `make docs`."""

from itertools import groupby

from ingest import codegen
from ingest.ops import catalog

HEAD = """# Operators

Generated from the classes by `make docs`. Each class stands for its operator at every opset, in the newest
form. Any other operator passes through as `Opaque`.
[`onnx-ingest operators --json`](backends.md#the-list-of-operators) also gives defaults, dtypes and lowerings.

An input with `?` is optional, one with `*` repeats, and one in bold is lifted into `node.parameters`.
An attribute with `!` is required. "Folds" says that a node with constant inputs is evaluated.
"""


def _row(spec):
    inputs = [
        ("**{}**" if port.parameter else "{}").format(port.name) + "\\*" * port.variadic + "?" * port.optional
        for port in spec.inputs
    ]
    attributes = [attribute.name + "!" * attribute.required for attribute in spec.attributes]
    return f"| `{spec.name}` | {', '.join(inputs)} | {', '.join(attributes)} | {'yes' * spec.folds} |"


def page():
    lines = [HEAD]
    own = {(cls.domain, cls.__name__) for cls in catalog.built_in()}
    listed = [spec for spec in codegen.operators() if (spec.domain, spec.name) in own]
    for domain, specs in groupby(listed, lambda spec: spec.domain):
        lines += [
            f"## {domain or 'ai.onnx'}\n",
            "| class | inputs | attributes | folds |",
            "| --- | --- | --- | --- |",
        ]
        lines += [*map(_row, specs), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
