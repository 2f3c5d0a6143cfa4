"""`derive` beside other converters: `python -m benchmarks.variants [speed] [accuracy] [--exported FOLDER]`.

`speed` needs 12 GB in the temporary folder. `accuracy` takes the zoo, and from FOLDER two exports by optimum:

    optimum-cli export onnx -m microsoft/resnet-50 --task image-classification FOLDER/resnet50
    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct FOLDER/smollm2 \\
        --task text-generation-with-past
"""

import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import

import click
import numpy as np
import onnxruntime

from benchmarks import synth
from benchmarks.run import COMMAND
from benchmarks.timing import Contender, race, ratio
from tests.support import zoo

PEER = [sys.executable, "-m", "benchmarks.converters"]
HALVED = ("minilm", "magika", "ppocr-det", "ppocr-rec", "silero-vad", "piper-john", "piper-ljspeech")
TRIALS = [
    *((name, "--compute float16", "float16") for name in HALVED),
    *((name, "--weights int8", "rounding") for name in ("minilm", "resnet50", "smollm2")),
    ("smollm2", "--weights int4", "int4"),
    ("minilm", "--compute int8 --max-error 0.1", "dynamic_int8"),
]


def run(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout


def speed(folder: Path, rounds: int) -> None:
    synth.external(source := folder / "big/model.onnx", 4096)
    run(COMMAND, "add", source, "--name", "m", "--registry", base := folder / "base")
    print("| 4 GiB to | onnx-ingest | onnxruntime | our time ÷ theirs |\n| --- | --- | --- | --- |")
    for peer, flags in (("float16", "--compute float16"), ("int4", "--weights int4")):
        # Each run has a registry of its own, or it would find its weights stored already.
        script = f'cp -al "$1" "$2" && "$0" derive m --name v --no-check {flags} --registry "$2"'
        ours = Contender("onnx-ingest", ["sh", "-c", script, COMMAND, base, folder / "own"], folder / "own")
        theirs = Contender(peer, [*PEER, peer, source, folder / "out"], folder / "out")
        race([ours, theirs], rounds)
        cells = [f"{each.median:.1f} s, {each.peak_bytes / 1e6:,.0f} MB" for each in (ours, theirs)]
        print(f"| {peer} | {' | '.join(cells)} | {ratio(ours, theirs):.2f} |", flush=True)


def feeds_of(name: str) -> list[dict]:
    rng = np.random.default_rng(0)
    if name == "resnet50":
        return [{"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)} for batch in (1, 2)]
    if name != "smollm2":
        return zoo.feeds(name)
    names = (f"past_key_values.{layer}.{kind}" for layer in range(30) for kind in ("key", "value"))
    cache = dict.fromkeys(names, np.zeros((1, 3, 0, 64), np.float32))
    return [
        {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
            **cache,
        }
        for ids in (rng.integers(1, 30_000, (1, length)) for length in (8, 16, 32, 48, 64))
    ]


def session(path: Path, optimised: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def error(parent: Path, variant: Path, feeds: list[dict], optimised: bool) -> str:
    """That of the worst output: on the worse of two inputs, or the median of more.

    A language model's error leaps on the odd input, whoever has converted it.
    """
    first, second = session(parent, optimised), session(variant, optimised)
    errors = [
        max(
            np.linalg.norm(b - a) / np.linalg.norm(a) if a.shape == b.shape else math.inf
            for a, b in zip(first.run(None, feed), second.run(None, feed), strict=True)
        )
        for feed in feeds
    ]
    return f"{statistics.median_high(errors):.2%}"


def judged(parent: Path, folder: Path, feeds: list[dict]) -> list[str]:
    """The size of the variant in `folder`, and its errors with the optimiser on and off."""
    share = sum(file.stat().st_size for file in folder.iterdir()) / parent.stat().st_size
    return [
        f"{share:.2f}",
        ", ".join(error(parent, folder / "model.onnx", feeds, on) for on in (True, False)),
    ]


def accuracy(folder: Path, exported: Path | None) -> None:
    print("| model | steps | size | error | kept | peer | its size | its error |\n" + "| --- " * 8 + "|")
    ours, theirs, registry = folder / "ours", folder / "theirs", ["--registry", folder / "registry"]
    for name, flags, peer in (trial for trial in TRIALS if exported or trial[0] in zoo.NAMES):
        parent, feeds = (
            zoo.path(name) if name in zoo.NAMES else exported / name / "model.onnx",
            feeds_of(name),
        )
        inputs = []
        for number, feed in enumerate(feeds):
            np.savez(path := folder / f"{number}.npz", **feed)
            inputs += ["--inputs", path]
        for old in (ours, theirs):
            shutil.rmtree(old, ignore_errors=True)
        run(COMMAND, "add", parent, "--name", name, *registry)
        printed = run(COMMAND, "derive", name, "--name", "v", *flags.split(), *inputs, *registry)
        run(COMMAND, "export", "v", ours / "model.onnx", "--original", *registry)
        run(*PEER, peer, parent, theirs)
        cells = [
            *judged(parent, ours, feeds),
            str(printed.count("\n  kept ")),
            peer,
            *judged(parent, theirs, feeds),
        ]
        print(f"| {name} | `{flags}` | {' | '.join(cells)} |", flush=True)
    print(latencies({"float32": parent, "ours": ours / "model.onnx", "theirs": theirs / "model.onnx"}))


def latencies(paths: dict[str, Path]) -> str:
    """Of MiniLM and its variants on 128 tokens and one thread: the medians of 50 runs in turn."""
    ones = np.ones((1, 128), np.int64)
    feed = {"input_ids": np.arange(1000, 1128)[None], "attention_mask": ones, "token_type_ids": 0 * ones}
    sessions, seconds = (
        {label: session(path) for label, path in paths.items()},
        {label: [] for label in paths},
    )
    for _ in range(50):
        for label, one in sessions.items():
            start = time.perf_counter()
            one.run(None, feed)
            seconds[label].append(time.perf_counter() - start)
    return ", ".join(f"{label} {np.median(times) * 1e3:.1f} ms" for label, times in seconds.items())


@click.command()
@click.argument("work", nargs=-1, type=click.Choice(["speed", "accuracy"]))
@click.option("--exported", type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=3)
def main(work: tuple[str, ...], exported: Path | None, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if "speed" in work or not work:
            speed(Path(folder), rounds)
        if "accuracy" in work or not work:
            accuracy(Path(folder), exported)


if __name__ == "__main__":
    main()
