"""Work on a registry in processes of its own, where it can be killed or made to fail at an exact step."""

import errno
import itertools
import multiprocessing
import os
import random
import signal
import sys

import ingest
import ingest.storage.bucket
from ingest.net import retry
from tests.support.registries import add, layers, original

# Forks of a process that has the imports done start in milliseconds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__])

FINISHED, REFUSED = 10, 11
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def changes_a_file(event, arguments):
    return event in _CHANGES or (event == "open" and arguments[2] & os.O_CREAT)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def replace_a_version(registry):
    add(registry, layers(1, 3))
    registry.remove("old", force=True)
    registry.gc()


def fail_at(step, fault, path, work=replace_a_version):
    """Run `work`, with `fault` just before its change to the file system of that number."""
    steps = itertools.count()

    def hook(event, arguments):
        if changes_a_file(event, arguments) and next(steps) == step:
            fault()

    sys.dont_write_bytecode = True
    sys.addaudithook(hook)
    try:
        work(ingest.Registry(path))
    except ingest.IngestError as error:
        os._exit(REFUSED if error.code == "disk-full" else 1)
    os._exit(FINISHED if next(steps) <= step else 0)


def in_environment(variables, function=None, *arguments):
    """A fork of the fork server has the server's variables, not the test's."""
    os.environ.clear()
    os.environ.update(variables)
    retry._FIRST_PAUSE = 0.001
    return function and function(*arguments)


def publish(path, worker, rounds):
    """Add what all workers add, what only this one does, and what others remove. Returns the outcomes."""
    registry, rng, outcomes = ingest.Registry(path), random.Random(worker), []
    for turn in range(rounds):
        for name, seeds in [(f"same{turn}", (0, turn)), ("different", (0, 100 + worker * rounds + turn))]:
            outcome = add(registry, layers(*seeds), name)
            outcomes.append((outcome.manifest.ref, outcome.status, seeds))
        # These weights keep losing their last user, and gaining one again.
        passing = layers(1000 + rng.randrange(3))
        ref = add(registry, passing, f"passing{worker}").manifest.ref
        assert original(registry, ref) == passing.SerializeToString()
        registry.alias(outcomes[-1][0], f"worker{worker}")
        registry.remove(ref)
    return outcomes


def collect(registry):
    registry.gc()


def read(registry):
    for manifest in registry.list("[sd]*"):
        assert len(original(registry, manifest.ref)) == manifest.logical_bytes
    assert registry.verify().problems == []


def repeat(action, path, stop):
    """Do `action` until the file `stop` exists, and at least once."""
    registry = ingest.Registry(path)
    registry.create()
    action(registry)
    while not stop.exists():
        action(registry)
