"""What `--enable fuse` does to a model's speed in onnxruntime: `python -m benchmarks.fusing [MODEL.onnx...]`.

By default it takes the zoo. A model of your own gets random inputs with a batch of 1 and other open dims of
`SIZE`. Each figure is the fused export's processor time over that of the export without `fuse`, both in a
default session with one thread.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import ingest
from benchmarks.session import one_thread, taking_turns
from ingest.ir import dims
from ingest.runtime import import_onnxruntime
from tests.support import zoo
from tests.support.models import exported

SIZE = 64
OPSETS = ("source", 23)


def feed_for(path: Path, graph: ingest.ir.Graph) -> dict[str, np.ndarray]:
    if path.stem in zoo.NAMES:
        return zoo.feeds(path.stem)[-1]
    rng, feed = np.random.default_rng(0), {}
    for value in graph.inputs:
        names = [name for dim in value.shape for _, name in getattr(dim, "leaves", ())]
        shape = [
            dims.evaluate(dim, {name: 1 if "batch" in name else SIZE for name in names})
            for dim in value.shape
        ]
        drawn = rng.standard_normal(shape) if value.dtype.is_float else np.ones(shape)
        feed[value.name] = drawn.astype(value.dtype.numpy)
    return feed


def row(path: Path) -> str:
    graphs = [ingest.parse(path, ingest.Options(enable=enable)) for enable in ((), ("fuse",))]
    feed, cells = feed_for(path, graphs[0]), [str(sum(1 for _ in graph.walk())) for graph in graphs]
    for opset in OPSETS:
        files = (exported(graph, opset).SerializeToString() for graph in graphs)
        sessions = [import_onnxruntime().InferenceSession(file, one_thread()) for file in files]
        plain, share = taking_turns([partial(session.run, None, feed) for session in sessions])
        cells += [f"{plain * 1e3:.3g}", f"{share:.2f}"]
    return f"| {path.stem} | {' | '.join(cells)} |"


def main(paths: list[Path]) -> None:
    print("| model | nodes | fused | ms at the source's opset | fused over it | ms at 23 | fused over it |")
    print("| --- |" + " ---: |" * 6)
    for path in paths:
        print(row(path), flush=True)


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])] or [*map(zoo.path, zoo.NAMES)])
