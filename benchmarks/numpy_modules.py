"""NumPy modules beside onnx.reference and onnxruntime: `python -m benchmarks.numpy_modules [MODEL.onnx...]`.

By default it takes MiniLM and ResNet-50. A model of your own gets the inputs of `benchmarks.fusing`. Each
figure is the median processor time of a run on one thread. The peers run the export of the same IR.
"""

import os

os.environ |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")

import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

import ingest
from benchmarks.fusing import feed_for
from benchmarks.session import one_thread, seconds
from ingest.runtime import import_onnxruntime
from tests.support import zoo
from tests.support.models import exported, parse
from tests.support.numpy_modules import module_of
from tests.support.resnet import resnet50
from tests.support.tracing import floats

ROUNDS = 5


def row(title: str, graph: ingest.ir.Graph, feed: dict[str, np.ndarray]) -> str:
    proto = exported(graph)
    session = import_onnxruntime().InferenceSession(proto.SerializeToString(), one_thread())
    runs = [partial(module_of(graph).run, **feed)]
    runs += [partial(peer.run, None, feed) for peer in (ReferenceEvaluator(proto), session)]
    _, *rounds = ([*map(seconds, runs)] for _ in range(1 + ROUNDS))  # the first allocates
    ours, reference, native = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    return f"| {title} | {ours:.1f} | {reference:.1f} | {native:.1f} | {reference / ours:.1f} |"


def default_works():
    ones = np.ones((1, 128), np.int64)
    tokens = {"input_ids": ones.cumsum(1), "attention_mask": ones, "token_type_ids": 0 * ones}
    yield "MiniLM", ingest.parse(zoo.path("minilm")), tokens
    resnet = parse(resnet50())
    yield "ResNet-50", resnet, {resnet.inputs[0].name: floats(1, 3, 224, 224)}


def own_works(paths: list[Path]):
    for path in paths:
        yield path.stem, (graph := ingest.parse(path)), feed_for(path, graph)


def main(paths: list[Path]) -> None:
    print("| model | module, ms | `onnx.reference`, ms | onnxruntime, ms | reference over module |")
    print("| --- |" + " ---: |" * 4)
    for work in own_works(paths) if paths else default_works():
        print(row(*work), flush=True)


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])])
