"""Whatever befalls a process, a version is whole or absent, and the next run goes through."""

import errno
import itertools
import os
import random
import shlex
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from onnx.helper import make_node

import ingest
from tests.support import faults
from tests.support.registries import Listening, add, layers, refused, save, sources, square, tree
from tests.support.running import (
    CLI,
    PATIENCE,
    debris,
    environment,
    has_ended,
    pids_in,
    rows_of,
    run_cli,
    run_program,
    wait_until,
    workers_of,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "statuses"),
    [(faults.kill, {-signal.SIGKILL}), (faults.fill_the_disk, {faults.REFUSED, 0})],
    ids=["kill", "full disk"],
)
def test_a_fault_at_every_step(registry, tmp_path, fault, statuses):
    seeds = {"m@1": (1,), "old@1": (1, 2), "m@2": (1, 3)}
    whole = {ref: layers(*seeds[ref]).SerializeToString() for ref in seeds}
    add(registry, layers(1))
    registry.alias(add(registry, layers(1, 2), "old").manifest.ref, "prod")
    states = set()
    for step in itertools.count():
        copy = ingest.Registry(shutil.copytree(registry.path, tmp_path / str(step)))
        process = faults.processes.Process(target=faults.fail_at, args=(step, fault, copy.path))
        process.start()
        process.join(PATIENCE)
        if process.exitcode == faults.FINISHED:
            break
        assert process.exitcode in statuses, step
        found = sources(copy)
        assert found.items() <= whole.items(), step
        assert copy.verify().ok, step
        states.add(tuple(found))
        assert add(copy, layers(1, 3)).manifest.version == 2
        assert debris(copy.path) == [], step
        copy.gc()
        needed = {digest for manifest in copy.list(all_versions=True) for digest in manifest.arrays}
        assert set(copy.repository.store.sizes()) == needed, step
    assert states == {("m@1", "old@1"), ("m@1", "m@2", "old@1"), ("m@1", "m@2")}


@contextmanager
def started(folder, *arguments):
    """The command in a process group of its own, none of which outlives the block."""
    command = [*CLI, *map(str, arguments)]
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, env=environment(), **settings) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_the_command_killed_at_random_moments(registry, tmp_path):
    paths = [save(layers(0, n, side=700), tmp_path / "in" / f"m{n}.onnx") for n in range(1, 25)]
    whole = {f"{path.stem}@1": path.read_bytes() for path in paths}
    rng, before = random.Random(0), {}
    for _ in range(3):
        with started(tmp_path, "add", "in", "--jobs", 2, "--force", "--json") as process:
            reported = rows_of(process.stdout.readline())[0]
            workers = workers_of(process.pid)
            time.sleep(rng.uniform(0, 0.1))
        wait_until(lambda workers=workers: all(map(has_ended, workers)))
        found = sources(registry)
        assert before.items() <= found.items() <= whole.items()
        assert f"{reported['name']}@1" in found
        before = found
    assert run_cli(tmp_path, "add", "in").returncode == 0
    assert (sources(registry), debris(registry.path), registry.verify().ok) == (whole, [], True)


def overwrite(data, worker):
    with data.open("r+b") as file:
        file.write(b"other")


@pytest.mark.parametrize(
    ("harm", "code"),
    [
        (overwrite, "source-changed"),
        (lambda data, worker: os.truncate(data, 100), "source-changed"),
        (lambda data, worker: data.unlink(), "source-changed"),
        (lambda data, worker: os.kill(worker, signal.SIGKILL), "worker-crashed"),
    ],
    ids=["source changes", "source shrinks", "source vanishes", "worker is killed"],
)
def test_harm_while_a_model_is_read(registry, tmp_path, harm, code):
    proto, mark = layers(1, side=700), tmp_path / "mark"
    proto.opset_import.add(domain="test", version=1)
    proto.graph.node.append(make_node("Misbehave", ["x1"], ["y"], domain="test", how="wait", mark=str(mark)))
    proto.graph.output.add(name="y")
    path = save(proto, tmp_path / "m.onnx", "data")
    arguments = ["add", path, "--json", "--plugin", "tests.support.misbehaving_plugin"]
    with started(tmp_path, *arguments) as process:
        worker = wait_until(lambda: pids_in(mark))[0]
        harm(tmp_path / "data", worker)
        mark.with_suffix(".go").touch()
        (row,) = rows_of(process.communicate(timeout=PATIENCE)[0])
    assert (process.returncode, row["error"]["code"]) == (1, code)
    assert list(tree(registry.path)) == ["registry.json"]
    (tmp_path / "data").write_bytes(square(1, 700).tobytes())
    assert add(registry, path).manifest.version == 1


def test_a_change_between_the_hash_and_the_copy(registry, tmp_path, monkeypatch):
    path = save(layers(1), tmp_path / "m.onnx", "data")
    with refused("source-changed", "data"):
        add(
            registry,
            path,
            host=Listening(lambda done, total: overwrite(tmp_path / "data", None), monkeypatch),
        )
    assert list(registry.repository.store.sizes()) == []


def unshared(*flags):
    """The start of a command that runs in namespaces of its own."""
    command = ["unshare", *flags]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return command


def test_a_really_full_disk(tmp_path):
    for seed, (name, side) in enumerate([("kept", 32), ("first", 850), ("second", 750)]):
        save(layers(seed, side=side), tmp_path / f"{name}.onnx")
    (tmp_path / "registry").mkdir()
    script = f"""
        mount -t tmpfs -o size=4m tmpfs registry || exit 99
        cli() {{ {shlex.join(CLI)} "$@"; }}
        cli add --json --jobs 1 kept.onnx first.onnx
        cli add --json second.onnx
        cat /dev/zero > registry/filler
        cli rm first >&2 && cli gc >&2 && cli add --json second.onnx
        cp -r registry copy
    """
    done = run_program([*unshared("--map-root-user", "--mount"), "sh", "-c", script], tmp_path)
    if done.returncode == 99:
        pytest.skip("cannot mount a small file system")
    results = [row["error"]["code"] if row["error"] else row["status"] for row in rows_of(done.stdout)]
    assert results == ["published", "published", "disk-full", "published"], done.stderr
    registry = ingest.Registry(tmp_path / "copy")
    assert sources(registry) == {f"{n}@1": (tmp_path / f"{n}.onnx").read_bytes() for n in ("kept", "second")}
    assert debris(registry.path) == []


@pytest.mark.parametrize("start", ["cli add kept.onnx first.onnx", "cp -r old/. registry"])
def test_removing_and_collecting_need_neither_blocks_nor_inodes(tmp_path, start):
    for seed, name in enumerate(["kept", "first"]):
        save(layers(seed, side=300), tmp_path / f"{name}.onnx")
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old")
    (tmp_path / "registry").mkdir()
    doomed = "first" if "add" in start else "Org/net --all-versions"
    script = f"""
        mount -t tmpfs -o size=4m,nr_inodes=100 tmpfs registry || exit 99
        cli() {{ {shlex.join(CLI)} "$@"; }}
        fill() {{
            cat /dev/zero >> registry/.filler
            while n=$((n + 1)); touch registry/.$n; do :; done
        }}
        {start} >&2 && cli alias {doomed.split()[0]} prod >&2
        fill; cli rm --force {doomed} >&2 || exit 1
        fill; cli gc --json && cli verify
    """
    done = run_program([*unshared("--map-root-user", "--mount"), "sh", "-c", script], tmp_path)
    if done.returncode == 99:
        pytest.skip("cannot mount a small file system")
    assert done.returncode == 0, done.stderr
    assert rows_of(done.stdout)[0]["arrays"] > 0


@pytest.mark.parametrize(
    ("call", "number", "applies"),
    [
        ("fsync", errno.EINVAL, os.path.isdir),
        ("rename", errno.EXDEV, lambda path: "values" in str(path)),
        ("link", errno.EPERM, lambda path: True),
    ],
    ids=["no sync of folders", "overlayfs", "no hard links"],
)
def test_lesser_file_systems(registry, monkeypatch, call, number, applies):
    real = getattr(os, call)

    def refusing(first, *others, **more):
        if applies(first):
            raise OSError(number, os.strerror(number))
        return real(first, *others, **more)

    monkeypatch.setattr(os, call, refusing)
    for seed in (1, 2):
        add(registry, layers(seed))
    registry.remove("m@1")
    assert (registry.gc().arrays, len(registry.repository.store.sizes()), registry.verify().ok) == (
        1,
        1,
        True,
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("owned", [".", "registry.json"], ids=["folder", "volume of root's"])
def test_what_root_writes_belongs_to_the_registrys_owner(registry, tmp_path, owned):
    registry.path.mkdir()
    if owned != ".":
        registry.create()
    os.chown(registry.path / owned, 1234, 1234)
    assert run_cli(tmp_path, "add", save(layers(*range(20)), tmp_path / "m.onnx")).returncode == 0
    add(registry, layers(50))
    registry.tag("m", {"by": "root"})
    registry.remove("m@1")
    with registry.repository.storage.leases.condemning(["a"]):
        assert {path.lstat().st_uid for path in registry.path.rglob("*")} == {1234}


def test_a_read_only_registry(registry, tmp_path):
    add(registry, layers(1))
    save(layers(2), tmp_path / "new.onnx")
    before = tree(registry.path)
    command = [*(unshared("--user") if os.geteuid() == 0 else []), *CLI]  # root may write anywhere
    subprocess.run(["chmod", "-R", "a-w", registry.path], check=True)
    try:
        for arguments in ("add new.onnx", "alias m prod", "rm m", "gc"):
            done = run_program([*command, *arguments.split()], tmp_path)
            assert (done.returncode, "[unwritable]" in done.stderr) == (1, True), done.stderr
        for arguments in ("list", "verify", "gc --dry-run", "export m out.onnx --original"):
            done = run_program([*command, *arguments.split()], tmp_path)
            assert done.returncode == 0, done.stderr
    finally:
        subprocess.run(["chmod", "-R", "u+w", registry.path], check=True)
    assert tree(registry.path) == before


@pytest.mark.parametrize("kind", ["folder", "bucket", "unreliable bucket"])
def test_publishers_beside_gc_and_readers(request, registry, tmp_path, kind):
    (workers, rounds), stop = (8, 6) if kind == "folder" else (3, 2), tmp_path / "stop"
    if kind != "folder":
        registry = request.getfixturevalue("in_bucket")
        request.getfixturevalue("proxy").be_unreliable(0.03 * (kind != "bucket"))
    actions = [faults.collect, faults.collect, faults.read]
    setup = faults.processes, faults.in_environment, (dict(os.environ),)
    with ProcessPoolExecutor(workers + len(actions), *setup) as pool:
        others = [pool.submit(faults.repeat, action, registry.url, stop) for action in actions]
        try:
            running = [pool.submit(faults.publish, registry.url, worker, rounds) for worker in range(workers)]
            outcomes = [outcome for future in running for outcome in future.result(PATIENCE)]
        finally:
            stop.touch()
        for future in others:
            future.result(PATIENCE)
    refs = [f"same{turn}@1" for turn in range(rounds)] + [
        f"different@{n + 1}" for n in range(workers * rounds)
    ]
    assert Counter(ref for ref, status, _ in outcomes if status == "published") == Counter(refs)
    assert sources(registry) == {ref: layers(*seeds).SerializeToString() for ref, _, seeds in outcomes}
    assert len(registry.aliases("different")) == workers
    assert (registry.verify().problems, registry.repository.storage.names("staging")) == ([], [])
