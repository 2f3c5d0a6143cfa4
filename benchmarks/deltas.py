"""What `compact` saves and costs on published fine-tunes: `python -m benchmarks.deltas`.

Each checkpoint becomes an ONNX file whose tensors have other names, and another order, than in its partner's.
A size is all that the older version adds to a registry that has the newer one, over the size of its file.
A speed is that file's size over the median time of the call in Python, which makes its output durable.
Beside it is the time of the whole command, in a process of its own.
"""

import filecmp
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numcodecs import zstd
from onnx import TensorProto, helper

import ingest
from benchmarks.timing import Contender, race
from ingest.storage.files import size_of
from tests.support.registries import add

ROUNDS = 3
DISTILBERT = "distilbert/distilbert-base-uncased"
PAIRS = {
    "distilbert, sst-2 (float32)": (DISTILBERT, f"{DISTILBERT}-finetuned-sst-2-english"),
    "SmolLM2-135M, Instruct (bfloat16)": (
        "HuggingFaceTB/SmolLM2-135M",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
}
_TYPES = {"F32": (TensorProto.FLOAT, "<u4"), "BF16": (TensorProto.BFLOAT16, "<u2")}
_XOR_BYTES = 4 << 20

Checkpoint = dict[str, tuple[int, np.ndarray]]
"""Each tensor's ONNX type and bits."""


def download(repository: str) -> Checkpoint:
    content = np.memmap(hf_hub_download(repository, "model.safetensors"), np.uint8, "r")
    start = 8 + int(content[:8].view("<u8")[0])
    header = json.loads(bytes(content[8:start]))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in sorted(header.items()):
        kind, bits = _TYPES[entry["dtype"]]
        tensors[name] = (
            kind,
            content[start:][slice(*entry["data_offsets"])].view(bits).reshape(entry["shape"]),
        )
    return tensors


def with_another_row(checkpoint: Checkpoint) -> Checkpoint:
    name = max(checkpoint, key=lambda name: checkpoint[name][1].nbytes)
    kind, embedding = checkpoint[name]
    changed = np.array(embedding)
    changed[12345] = changed[2345]
    return checkpoint | {name: (kind, changed)}


def save(checkpoint: Checkpoint, path: Path, seed: int) -> Path:
    """A graph that takes a row of each tensor."""
    numbers = np.random.default_rng(seed).permutation(len(checkpoint))
    row = helper.make_tensor_value_info("row", TensorProto.INT64, [])
    proto = helper.make_model(
        helper.make_graph([], "g", [row], []), opset_imports=[helper.make_opsetid("", 21)]
    )
    graph = proto.graph
    for number, (kind, bits) in zip(numbers, checkpoint.values(), strict=True):
        name = f"onnx::Gather_{number}"
        graph.initializer.add(name=name, data_type=kind, dims=bits.shape, raw_data=bits.tobytes())
        graph.node.append(helper.make_node("Gather", [name, "row"], [f"y{number}"]))
        graph.output.append(helper.make_tensor_value_info(f"y{number}", kind, bits.shape[1:]))
    graph.initializer.sort(key=lambda tensor: tensor.name)
    onnx.save(proto, path)
    return path


def xor_bytes(old: Checkpoint, new: Checkpoint) -> int:
    """XOR, byte planes and zstd, with the tensors paired by their true names. Equal ones are free."""
    total = 0
    for name, (_, bits) in old.items():
        flat = (bits ^ new[name][1] if name in new else bits).reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _XOR_BYTES) if flat.any() else ():
            planes = flat[start : start + _XOR_BYTES].reshape(-1, bits.itemsize).T
            total += sum(len(zstd.compress(np.ascontiguousarray(plane), 1)) for plane in planes)
    return total


def median_seconds(calls: Iterable[Callable[[], object]]) -> float:
    seconds = []
    for call in calls:
        os.sync()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def measure(label: str, old: Checkpoint, new: Checkpoint, folder: Path) -> str:
    first, second = save(old, folder / "old.onnx", 1), save(new, folder / "new.onnx", 2)
    size = first.stat().st_size
    add(newer := ingest.Registry(folder / "newer"), second)
    add(both := ingest.Registry(folder / "weighed"), first)
    add(both, second)
    copies = [shutil.copytree(both.path, folder / str(number)) for number in range(2 * ROUNDS)]
    estimate = both.compact(dry_run=True).after_bytes

    program, exported = [sys.executable, "-m", "workers"], folder / "out/model.onnx"
    compacting = Contender("compact", [*program, "compact", "--registry", folder / "{run}"])
    export = [*program, "export", "m@1", exported, "--original", "--registry", both.path]
    exporting = Contender("export", export, exported.parent)
    race([compacting], ROUNDS)
    race([exporting], ROUNDS)
    calls = [
        median_seconds(ingest.Registry(copy).compact for copy in copies[ROUNDS:]),
        median_seconds(
            partial(both.open("m@1").export, folder / f"{n}.onnx", original=True) for n in range(ROUNDS)
        ),
    ]
    if not filecmp.cmp(first, folder / "0.onnx", shallow=False):
        raise RuntimeError(f"{label}: the original did not come back")

    sizes = [size_of(both.path) - size_of(newer.path), estimate, xor_bytes(old, new)]
    cells = [f"{size / 1e6:.0f}", *(f"{each / size:.2%}" for each in sizes)]
    for seconds, command in zip(calls, (compacting, exporting), strict=True):
        cells.append(f"{size / 1e6 / seconds:.0f} MB/s, {command.median:.2f} s")
    cells.append(f"{max(compacting.peak_bytes, exporting.peak_bytes) / 1e6:.0f}")
    return f"| {label} | {' | '.join(cells)} |"


def main() -> None:
    pairs = {label: (download(old), download(new)) for label, (old, new) in PAIRS.items()}
    pairs["distilbert, one embedding row"] = (base := download(DISTILBERT)), with_another_row(base)
    print("| older, newer | MB | compacted | `--dry-run` | XOR | compact | export | peak MB |")
    print("| --- |" + " ---: |" * 7)
    for label, (old, new) in pairs.items():
        with tempfile.TemporaryDirectory() as folder:
            print(measure(label, old, new, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
