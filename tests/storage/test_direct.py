import mmap
import os
from itertools import pairwise

import numpy as np
import pytest

from ingest.storage.direct import read_direct, write_direct

MIB = 1 << 20
CUTS = {
    "nothing": [0],
    "less than a block": [0, 100],
    "whole windows": [0, 5 * MIB, 6 * MIB],
    "whole windows and a rest": [0, MIB, 2 * MIB + 7, 2 * MIB + 50],
    "windows that start inside a block": [13, 5 * MIB + 13, 10 * MIB + 13],
    "exactly one buffer": [1, 4 * MIB + 1],
    "a window after a rest": [0, 4095, 4096, 6 * MIB, 6 * MIB, 11 * MIB],
}


@pytest.mark.parametrize("cuts", CUTS.values(), ids=CUTS)
def test_the_file_holds_the_chunks_wherever_they_lie(tmp_path, cuts):
    memory = mmap.mmap(-1, 11 * MIB)  # starts on a page
    memory.write(np.random.default_rng(0).bytes(len(memory)))
    with open(tmp_path / "file", "wb") as file:
        write_direct(file.fileno(), (memoryview(memory)[a:b] for a, b in pairwise(cuts)))
    content = memory[cuts[0] : cuts[-1]]
    assert (tmp_path / "file").read_bytes() == content
    for length in (len(content) // 2, len(content) + 1):
        with open(tmp_path / "file", "rb") as file:
            assert b"".join(map(bytes, read_direct(file.fileno(), length))) == content[:length]


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs a file that is on no disk")
def test_a_file_in_memory_is_written_too():
    content = np.random.default_rng(0).bytes(5 * MIB + 1)
    with open(os.memfd_create("file"), "rb+") as file:
        write_direct(file.fileno(), [content])
        assert os.pread(file.fileno(), 6 * MIB, 0) == content
