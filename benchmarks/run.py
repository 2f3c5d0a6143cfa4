"""The product beside its peers: `python -m benchmarks.run [WORK...] [--rounds N] [--chart OUT.png]`.

It prints the table of docs/benchmarks.md, and needs about 15 GB in the temporary folder. The work `bucket`
runs the MinIO server that the variable TEST_MINIO names, on loopback.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

import click

from benchmarks import synth
from benchmarks.latency import delayed
from benchmarks.timing import Contender, race, ratio
from tests.support import zoo
from tests.support.buckets import BUCKET, make_bucket, minio, s3_variables
from tests.support.clouds import hide_clouds

COMMAND = Path(sysconfig.get_path("scripts"), "onnx-ingest")
PEERS = {"stock": "onnx's load, infer and save", "symbolic": "onnx-shape-inference"}
CHARTED = ("the zoo, 587 MB", "100,000 nodes", "1,000 small models", "4 GiB of external weights")
NODE_CASES = 2000
LATENCY = 0.03

Race = tuple[str, list[Contender]]
"""A title, and the product followed by what it is held against."""


class Works:
    """Each public method makes its inputs in `folder` and yields its races."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._registry = folder / "registry"

    def _made(self, kind: str, size: int) -> Path:
        path = self._folder / f"{kind}{size}" / ("" if kind in ("many", "cases") else "model.onnx")
        synth.KINDS[kind](path, size)
        return path

    def _add(self, source: Path, *flags: object, label: str = "onnx-ingest") -> Contender:
        return Contender(
            label, [COMMAND, "add", source, "--registry", self._registry, *flags], self._registry
        )

    def _peer(self, peer: str, source: Path) -> Contender:
        output = self._folder / peer
        return Contender(
            PEERS.get(peer, peer), [sys.executable, "-m", "benchmarks.peers", peer, source, output], output
        )

    def _copy(self, source: Path) -> Contender:
        output = self._folder / "copy"
        return Contender("`cp`", ["cp", "-r", source, output], output)

    def _copies(self, model: Path) -> list[Contender]:
        """`cp`, and a copy of the data file that passes the page cache as ours does."""
        output = self._folder / "direct"
        direct = ["dd", f"if={model}.data", f"of={output}", "bs=16M", "oflag=direct"]
        return [self._copy(model.parent), Contender("`dd oflag=direct`", direct, output)]

    def _one_job_less(self, title: str, path: Path) -> Race:
        return f"{title}, `--jobs 2`", [self._add(path, "-j2"), self._add(path, "-j1", label="`--jobs 1`")]

    def _filled(self, source: Path) -> Path:
        subprocess.run(
            [COMMAND, "add", source, "--registry", self._folder / "filled"], check=True, capture_output=True
        )
        return self._folder / "filled"

    def _zoo(self) -> Path:
        (folder := self._folder / "zoo").mkdir()
        for name in zoo.NAMES:
            shutil.copy(zoo.path(name), folder)
        return folder

    def _transfers(self, models: Path, address: str, prefix: str, remark: str) -> Iterator[Race]:
        """The cache lies in the output folder, so that it is empty in each run."""
        output, url = self._folder / "out", f"s3://{BUCKET}/{prefix}"
        os.environ.update(s3_variables(address), ONNX_INGEST_CACHE_DIR=str(output / "cache"))
        plain, target = [sys.executable, "-m", "benchmarks.transfers"], output / "kokoro.onnx"
        add = [COMMAND, "add", models, "--registry", url + "/registry{run}"]
        upload = Contender("a plain upload", [*plain, "upload", url + "/plain{run}", models])
        yield f"the zoo, to MinIO{remark}", [Contender("onnx-ingest", add, output), upload]
        export = [COMMAND, "export", "kokoro", target, "--original", "--registry", f"{url}/registry0"]
        download = Contender("a plain download", [*plain, "download", f"{url}/plain0", target], output)
        twice = Contender("the same into two files", [*download.command, output / "copy"], output)
        title = f"`export kokoro --original`, 326 MB, from MinIO{remark}"
        yield title, [Contender("onnx-ingest", export, output), download, twice]

    def bucket(self) -> Iterator[Race]:
        if not (program := shutil.which(os.environ.get("TEST_MINIO") or "minio")):
            click.echo("The rows on a bucket are left out: set TEST_MINIO to MinIO's program.", err=True)
            return
        models = self._zoo()
        with patch.dict(os.environ), minio(program, self._folder) as near, delayed(near, LATENCY) as far:
            hide_clouds(os.environ)
            make_bucket(near)
            yield from self._transfers(models, near, "near", "")
            yield from self._transfers(models, far, "far", f", {LATENCY * 1000:g} ms a request")

    def zoo(self) -> Iterator[Race]:
        folder = self._zoo()
        peers = [self._peer(peer, folder) for peer in ("stock", "onnxsim", "onnxslim")]
        yield "the zoo, 587 MB", [self._add(folder), *peers, self._copy(folder)]

    def cold(self) -> Iterator[Race]:
        path = zoo.path("magika")
        yield "one model of 3 MB (magika)", [self._add(path), self._peer("stock", path)]

    def chain(self) -> Iterator[Race]:
        long, short = self._made("chain", 100_000), self._made("chain", 10_000)
        peers = [self._peer(peer, long) for peer in ("stock", "symbolic")]
        yield "100,000 nodes", [self._add(long), *peers, self._add(short, label="10,000 nodes")]

    def experts(self) -> Iterator[Race]:
        path = self._made("experts", 20_000)
        yield "20,000 weights of 2.3 kB", [self._add(path), self._peer("stock", path)]

    def trees(self) -> Iterator[Race]:
        path = self._made("trees", 1_000_000)
        yield "a TreeEnsemble of a million nodes", [self._add(path), self._peer("stock", path)]

    def subgraphs(self) -> Iterator[Race]:
        yield self._one_job_less("60,000 nodes in two branches", self._made("branches", 60_000))
        yield self._one_job_less("64,000 nodes in 16 loops", self._made("loops", 64_000))

    def many(self) -> Iterator[Race]:
        folder = self._made("many", 1000)
        peers = [self._peer(peer, folder) for peer in ("stock", "onnxsim")]
        yield "1,000 small models", [self._add(folder), *peers]

    def cases(self) -> Iterator[Race]:
        folder = self._made("cases", NODE_CASES)
        yield f"{NODE_CASES:,} of ONNX's node cases", [self._add(folder), self._peer("stock", folder)]

    def external(self) -> Iterator[Race]:
        path = self._made("external", 4096)
        yield "4 GiB of external weights", [self._add(path), *self._copies(path)]
        registry, output = self._filled(path), self._folder / "export"
        again = [COMMAND, "add", path, "--registry", registry, "--name", "again{run}"]
        yield "the same under a new name", [Contender("onnx-ingest", again), self._copy(path.parent)]
        export = [COMMAND, "export", "model", output / "model.onnx", "--original", "--registry", registry]
        yield "`export --original` of it", [Contender("onnx-ingest", export, output), *self._copies(path)]

    def single(self) -> Iterator[Race]:
        path = self._made("single", 3072)
        yield "one tensor of 3 GiB", [self._add(path), *self._copies(path)]

    def inline(self) -> Iterator[Race]:
        path = self._made("inline", 1024)
        yield "1 GiB of inline weights", [self._add(path), self._peer("stock", path), self._copy(path.parent)]

    def startup(self) -> Iterator[Race]:
        registry = self._filled(zoo.path("kokoro"))
        for title, arguments in (
            ("`--help`", ["--help"]),
            ("`show kokoro`", ["show", "kokoro", "--registry", registry]),
        ):
            yield (
                title,
                [
                    Contender("onnx-ingest", [COMMAND, *arguments]),
                    Contender("`import onnx`", [sys.executable, "-c", "import onnx"]),
                ],
            )


WORKS: dict[str, Callable[[Works], Iterator[Race]]] = {
    name: work for name, work in vars(Works).items() if name[0] != "_"
}


def _figures(contender: Contender) -> str:
    memory = f", {contender.peak_bytes / 1e6:,.0f} MB" if contender.peak_bytes > 2e7 else ""
    return f"{contender.median:.2f} s{memory}" + (contender.failures and f", {contender.failures}")


def _chart(races: list[Race], path: Path) -> None:
    """One panel for each race against another tool."""
    from matplotlib.figure import Figure

    panels = [
        (title, [one for one in field if not one.label[0].isdigit()])
        for title, field in races
        if title in CHARTED
    ]
    figure = Figure(figsize=(7, 0.3 * sum(len(field) + 2 for _, field in panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=[len(field) for _, field in panels])
    for axes, (title, field) in zip(grid[:, 0], panels, strict=True):
        colours = ["#2563eb"] + ["#9ca3af"] * (len(field) - 1)
        bars = axes.barh(
            [one.label.replace("`", "") for one in field], [one.median for one in field], color=colours
        )
        axes.bar_label(bars, fmt="%.1f s", padding=3)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.xaxis.set_visible(False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


@click.command()
@click.argument("works", nargs=-1, type=click.Choice(list(WORKS)))
@click.option("--rounds", default=5, show_default=True)
@click.option("--chart", type=click.Path(path_type=Path))
def main(works: tuple[str, ...], rounds: int, chart: Path | None) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # so that each contender's untimed first run compiles it
    print("| work | onnx-ingest | against | theirs | our time ÷ theirs |\n| --- | --- | --- | --- | --- |")
    races = []
    for name in works or WORKS:
        with tempfile.TemporaryDirectory() as folder:
            for title, (ours, *others) in WORKS[name](Works(Path(folder))):
                race([ours, *others], rounds)
                races.append((title, [ours, *others]))
                for index, other in enumerate(others):
                    head = "| |" if index else f"{title} | {_figures(ours)} |"
                    print(
                        f"| {head} {other.label} | {_figures(other)} | {ratio(ours, other):.2f} |", flush=True
                    )
    if chart:
        _chart(races, chart)


if __name__ == "__main__":
    main()
