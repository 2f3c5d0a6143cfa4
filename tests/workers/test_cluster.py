import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

import ingest
from tests.support.registries import flip, tree
from tests.support.running import (
    CLI,
    PATIENCE,
    add_model,
    custom_model,
    environment,
    has_ended,
    pids_in,
    rows_of,
    run_cli,
    wait_until,
    workers_of,
)

pytestmark = pytest.mark.slow

pytest.importorskip("distributed")

PLUGIN = ["--plugin", "tests.support.misbehaving_plugin"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def started(command, folder, **settings):
    with subprocess.Popen(command, cwd=folder, env=environment(), **settings) as process:
        try:
            yield process
        finally:
            process.kill()


def dask(folder, program, *arguments):
    command = [
        sys.executable,
        "-m",
        "dask",
        program,
        *LOOPBACK,
        "--scheduler-file",
        "cluster.json",
        *arguments,
    ]
    return started(command, folder, stderr=subprocess.DEVNULL)


def add_on_new_cluster(stack, folder, workers):
    """The processes of the scheduler and of `add zoo`."""
    scheduler = stack.enter_context(dask(folder, "scheduler", "--port", "0"))
    for _ in range(workers):
        stack.enter_context(dask(folder, "worker", "--no-nanny", "--nthreads", "1"))
    file = folder / "cluster.json"
    address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
    command = [*CLI, "add", "zoo", "--json", "--scheduler", address, *PLUGIN]
    return scheduler, stack.enter_context(started(command, folder, stdout=subprocess.PIPE))


def digests(registry):
    return [(m.name, m.version, m.digest) for m in ingest.Registry(registry).list(all_versions=True)]


def test_a_killed_worker_loses_and_doubles_nothing(tmp_path):
    for seed in range(12):
        add_model(tmp_path / f"zoo/m{seed}.onnx", seed % 4, external=seed % 2)
    custom_model(tmp_path / "zoo/slow.onnx", "Misbehave", how="wait", mark=str(mark := tmp_path / "mark"))
    with ExitStack() as stack:
        _, run = add_on_new_cluster(stack, tmp_path, workers=2)
        [pid] = wait_until(lambda: pids_in(mark))
        (busy := psutil.Process(pid)).parent().kill()
        wait_until(lambda: has_ended(busy))
        (tmp_path / "mark.go").touch()
        rows = rows_of(run.communicate(timeout=PATIENCE)[0])
        assert (run.returncode, len(rows), len(pids_in(mark))) == (0, 13, 2)
        assert [worker.pid for worker in workers_of()] == pids_in(mark)[1:], "the survivor stays warm"
    assert run_cli(tmp_path, "add", "zoo", "--registry", "local", *PLUGIN).returncode == 0
    assert digests(tmp_path / "registry") == digests(tmp_path / "local")


def test_a_local_cluster_reports_as_a_local_run_does(tmp_path):
    add_model(tmp_path / "zoo/good.onnx")
    custom_model(tmp_path / "zoo/crash.onnx", "Misbehave", how="exit")
    ran = run_cli(tmp_path, "add", "zoo", "--json", "--scheduler", "local", "--jobs", "1", *PLUGIN)
    outcomes = {row["name"]: row["error"] and row["error"]["code"] for row in rows_of(ran.stdout)}
    assert (ran.returncode, outcomes) == (1, {"good": None, "crash": "worker-crashed"})
    assert "Traceback" not in ran.stderr


def test_a_lost_scheduler_fails_the_rest(tmp_path):
    for index in range(8):
        custom_model(tmp_path / f"zoo/{index}.onnx", "Misbehave", how="wait", mark=str(tmp_path / "mark"))
    with ExitStack() as stack:
        scheduler, run = add_on_new_cluster(stack, tmp_path, workers=1)
        wait_until(lambda: pids_in(tmp_path / "mark"))
        scheduler.kill()
        rows = rows_of(run.communicate(timeout=PATIENCE)[0])
    assert [row["error"]["code"] for row in rows] == ["cluster-unavailable"] * 8


def test_a_missing_scheduler_is_an_error(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        ran = run_cli(
            tmp_path, "add", "zoo", "--scheduler", address, DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT="1s"
        )
    assert ran.returncode == 1
    assert "cluster-unavailable" in ran.stderr and "Traceback" not in ran.stderr


@contextmanager
def cluster_that_sees(folder, instead, of):
    """The address of a cluster whose worker has the folder `instead` at the path `of`."""
    script = 'mount --bind "$0" "$1" && shift && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, instead, of]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    worker = [*mounted, sys.executable, "-m", "dask", "worker", *LOOPBACK, "--no-nanny"]
    with dask(folder, "scheduler", "--port", "0"):
        file = folder / "cluster.json"
        address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
        with started([*worker, address], folder, stderr=subprocess.DEVNULL):
            yield address


def files_of(registry, name):
    return {path: file.read_bytes() for path, file in registry.open(name).files.items()}


def test_workers_need_only_the_bucket(in_bucket, tmp_path):
    add_model((zoo := tmp_path / "client" / "zoo") / "m" / "model.onnx", external=True)
    (zoo / "m" / "config.json").write_text("{}")
    (tmp_path / "empty").mkdir()
    with cluster_that_sees(tmp_path, tmp_path / "empty", of=zoo.parent) as address:
        for flags in ([], ["--bundle"]):
            arguments = ["add", zoo, *flags, "--registry", in_bucket.url, "--scheduler", address]
            done = run_cli(tmp_path, *arguments)
            assert done.returncode == 0, done.stderr
        assert "not read again" in run_cli(tmp_path, *arguments).stderr
    assert (files_of(in_bucket, "m"), len(list(in_bucket.list(all_versions=True)))) == (tree(zoo / "m"), 2)
    assert in_bucket.repository.storage.names("staging") == []


def test_a_workers_stale_copy_is_never_published(in_bucket, tmp_path):
    add_model((client := tmp_path / "client") / "model.onnx", external=True)
    (client / "config.json").write_text("{}")
    subprocess.run(["cp", "-a", client, tmp_path / "stale"], check=True)
    for name in ("model.onnx.data", "config.json"):  # sizes and modification times stay
        before = (client / name).stat()
        flip(client / name, 1)
        os.utime(client / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    with cluster_that_sees(tmp_path, tmp_path / "stale", of=client) as address:
        for source in ([client / "model.onnx"], [client, "--bundle"]):
            done = run_cli(tmp_path, "add", *source, "--registry", in_bucket.url, "--scheduler", address)
            assert done.returncode == 0, done.stderr
    assert files_of(in_bucket, "client") == tree(client)
    assert files_of(in_bucket, "model")["model.onnx.data"] == (client / "model.onnx.data").read_bytes()
