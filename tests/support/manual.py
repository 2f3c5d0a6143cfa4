"""Runs the examples of the manual, and notices one that a test leaves out."""

import os
import re
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(
    r"^```(?P<language>\w*)\n(?P<code>.*?)^```\n(?:\n```text\n(?P<shown>.*?)^```$)?", re.M | re.S
)


def blocks_of(path):
    """A page's examples: all its fenced blocks but those of `text`, which show output or a layout."""
    return [block for block in _BLOCK.finditer(path.read_text()) if block["language"] != "text"]


def shell_variables(**variables):
    """The environment of an example, in which `onnx-ingest` and `python` are those under test."""
    return (
        os.environ
        | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
        | variables
    )


class Page:
    """The examples of one page, which run in `folder`. Blocks are numbered within their language."""

    def __init__(self, path, folder):
        self._path, self._folder = path, Path(folder)
        self._blocks = blocks_of(path)
        self.unused = list(self._blocks)

    def _take(self, language, number=None):
        blocks = [block for block in self._blocks if block["language"] == language]
        blocks = blocks if number is None else [blocks[number]]
        assert blocks, f"{self._path.name} has no block of {language}"
        self.unused = [block for block in self.unused if block not in blocks]
        return blocks

    def code(self, language, number=0):
        """The text of a block that the test runs or checks in its own way."""
        return self._take(language, number)[0]["code"]

    def sh(self, number=0, *, status=0, **variables):
        """Run one `sh` block, and give what it printed. A `text` block right after it must be that."""
        [block] = self._take("sh", number)
        printed = self._run(["sh", "-ec", block["code"]], status, variables)
        self._check(block, printed)
        return printed

    def python(self, **variables):
        """Run all `python` blocks as one script. Line numbers in a traceback are the page's."""
        blocks, script = self._take("python"), ""
        for block in blocks:
            script += "\n" * (block.string.count("\n", 0, block.start("code")) - script.count("\n"))
            script += block["code"] + 'print(end="\\f")'
        (self._folder / "page.py").write_text(script)
        outputs = self._run([sys.executable, "page.py"], 0, variables).split("\f")
        for block, printed in zip(blocks, outputs, strict=False):
            self._check(block, printed)

    def _run(self, command, status, variables):
        env = shell_variables(**variables)
        done = subprocess.run(command, cwd=self._folder, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def _check(self, block, printed):
        shown = block["shown"]
        assert shown in (None, printed), f"{self._path.name} shows\n{shown}but its code prints\n{printed}"


@contextmanager
def examples(name, folder):
    """The page with this path in the project. The block must use each of its examples."""
    yield (page := Page(ROOT / name, folder))
    assert [block["code"] for block in page.unused] == [], f"the test of {name} leaves these examples out"
