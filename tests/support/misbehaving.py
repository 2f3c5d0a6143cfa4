"""An operator that does in a worker what a faulty library might. Importing this module registers nothing."""

import ctypes
import mmap
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from ingest.ops import Op, Tensor


class Misbehave(Op):
    domain = "test"
    how: str = ""
    mark: str = ""
    """A file to which the process adds its id."""

    def infer(self, x: Tensor) -> Tensor:
        if self.mark:
            with open(self.mark, "a") as file:
                print(os.getpid(), file=file)
        if self.how:
            getattr(self, self.how)()
        return x

    def segfault(self):
        ctypes.string_at(0)

    def exit(self):
        os._exit(3)

    def raise_error(self):
        raise ZeroDivisionError("on purpose")

    def hold_the_gil(self):
        re.match("(a|a)*b", "a" * 64)

    def wait(self):
        while not os.path.exists(f"{self.mark}.go"):
            time.sleep(0.02)

    def meet(self):
        """Wait for a second process, since a worker takes back what no helper has begun."""
        while len(set(Path(self.mark).read_text().split())) < 2:
            time.sleep(0.02)

    def hoard(self):
        kept = b"x" * (300 << 20)
        time.sleep(len(kept))

    def chatter(self):
        os.write(1, b"\x00noise\n" * 50_000)
        os.write(2, b"noise\n")

    def read_a_cut_mapping(self):
        with tempfile.TemporaryFile() as file:
            file.truncate(1 << 16)
            mapping = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            mapping[-1]

    def check_surroundings(self):
        assert "workers" not in sys.modules
        assert os.environ["OPENBLAS_NUM_THREADS"] == "1"
