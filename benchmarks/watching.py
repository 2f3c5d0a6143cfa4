"""Memory, descriptors and idle CPU of the watcher: `python -m benchmarks.watching [FLAG...]`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.running import CLI, add_model, environment

BURST, BURSTS = 1000, 3
IDLE_SECONDS = 30


def main(root: Path, flags: list[str]) -> None:
    content = add_model(root / "model.onnx").read_bytes()
    (folder := root / "in").mkdir()
    command = [*CLI, "watch", str(folder), *flags]
    with subprocess.Popen(command, cwd=root, env=environment(), stdout=subprocess.PIPE) as child:
        try:
            watcher = psutil.Process(child.pid)
            for burst in range(BURSTS):
                (folder / str(burst)).mkdir()
                for index in range(BURST):
                    (folder / f"{burst}/{index}.onnx").write_bytes(content)
                assert all(child.stdout.readline().startswith(b"published") for _ in range(BURST))
                resident = watcher.memory_info().rss / 1e6
                print(f"{(burst + 1) * BURST} models: {resident:.1f} MB, {watcher.num_fds()} descriptors")
            watcher.cpu_percent()
            time.sleep(IDLE_SECONDS)
            print(f"idle: {watcher.cpu_percent():.1f}% of a core")
        finally:
            child.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
