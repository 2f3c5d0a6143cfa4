"""One edit from file to file, as a whole process, for `benchmarks.editing`.

    python -m benchmarks.editors EDITOR SOURCE FOLDER REPORT [ARGUMENT...]

It writes FOLDER/model.onnx, and to REPORT the seconds of each step and the operators of the result, as JSON.
A cut takes the names of its input and its output. A rewrite takes the operators to replace.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SECONDS: dict[str, float] = {}


@contextmanager
def step(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    SECONDS[name] = time.perf_counter() - start


def parse(source: str, target: str) -> None:
    """Only the load, with the default passes."""
    from ingest import parse

    with step("load"):
        parse(source)


def _with_ingest(source: str, target: str, edit) -> Counter[str]:
    """The passes that would shorten the graph are off, so that the edit meets the same nodes as a peer's."""
    from ingest import Options, parse, save

    with step("load"):
        graph = parse(source, Options(simplify=False, disable=("identity", "linear")))
    with step("edit"):
        edited = edit(graph)
    with step("save"):
        save(edited, target, opset="source")
    return Counter(node.op.op_type for node in edited.nodes)


def cut(source: str, target: str, first: str, last: str) -> Counter[str]:
    return _with_ingest(source, target, lambda graph: graph.cut([first], [last]))


def rewrite(source: str, target: str, *operators: str) -> Counter[str]:
    from ingest import ops, rewrite

    rules = {
        "Tan": lambda node, x: ops.Sin()(x) / ops.Cos()(x),
        "Tanh": lambda node, x: ops.Sinh()(x) / ops.Cosh()(x),
        "Softmax": lambda node, x: ops.Exp()(ops.LogSoftmax()(x)),
        "Add": lambda node, a, b: ops.Sub()(b, -a),
    }
    chosen = {getattr(ops, name): rules[name] for name in operators}
    return _with_ingest(source, target, lambda graph: rewrite(graph, chosen))


def extract_model(source: str, target: str, first: str, last: str) -> None:
    """onnx's one call, without the checker. It needs inference for the types of the new input and output."""
    from onnx.utils import extract_model

    extract_model(source, target, [first], [last], check_model=False)


def extractor(source: str, target: str, first: str, last: str) -> Counter[str]:
    """The class behind `extract_model`, used so that only the external weights that stay are read."""
    import onnx

    with step("load"):
        model = onnx.shape_inference.infer_shapes(onnx.load(source, load_external_data=False))
    with step("edit"):
        edited = onnx.utils.Extractor(model).extract_model([first], [last])
    with step("save"):
        is_external = Path(f"{source}.data").exists()
        if is_external:
            onnx.load_external_data_for_model(edited, str(Path(source).parent))
        onnx.save(edited, target, save_as_external_data=is_external, location="model.onnx.data")
    return Counter(node.op_type for node in edited.graph.node)


def onnxscript(source: str, target: str, *operators: str) -> Counter[str]:
    """The rules alone, in place, without the passes that `onnxscript.rewriter.rewrite` runs after them."""
    import onnx_ir
    from onnxscript.rewriter.pattern import RewriteRule, RewriteRuleSet

    rules = {
        "Tan": (lambda op, x: op.Tan(x), lambda op, x: op.Div(op.Sin(x), op.Cos(x))),
        "Tanh": (lambda op, x: op.Tanh(x), lambda op, x: op.Div(op.Sinh(x), op.Cosh(x))),
        "Softmax": (lambda op, x: op.Softmax(x), lambda op, x: op.Exp(op.LogSoftmax(x))),
        "Add": (lambda op, a, b: op.Add(a, b), lambda op, a, b: op.Sub(b, op.Neg(a))),
    }
    chosen = RewriteRuleSet([RewriteRule(*rules[name]) for name in operators])
    with step("load"):
        model = onnx_ir.load(source)
    with step("edit"):
        chosen.apply_to_model(model)
    with step("save"):
        onnx_ir.save(model, target)
    return Counter(node.op_type for node in model.graph)


EDITORS = {editor.__name__: editor for editor in (parse, cut, rewrite, extract_model, extractor, onnxscript)}


def main(editor: str, source: str, folder: str, report: str, *arguments: str) -> None:
    Path(folder).mkdir()
    operators = EDITORS[editor](source, f"{folder}/model.onnx", *arguments)
    Path(report).write_text(json.dumps({"seconds": SECONDS, "operators": operators}))


if __name__ == "__main__":
    main(*sys.argv[1:])
