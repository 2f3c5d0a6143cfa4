"""Runs the code of a page in docs/."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<shown>.*?)^```$)?", re.M | re.S)


def code_of(name, language, block=0):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / name).read_text(), re.M | re.S)[block]


def run_commands(name, folder, block=0, *, status=0, **variables):
    """Run one `sh` block of docs/NAME in `folder`, by default the first."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command, variables = ["sh", "-ec", code_of(name, "sh", block)], os.environ | {"PATH": path} | variables
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout


def run_page(name, folder):
    """Run the `python` blocks of docs/NAME as one script, in `folder` and in a process of its own.

    A `text` block right after one is what it must print. Line numbers in a traceback are the page's.
    """
    text, script, expected = (ROOT / "docs" / name).read_text(), "", []
    for block in _BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n"))
        script += block["code"] + 'print(end="\\f")'
        expected.append(block["shown"])
    assert expected, f"{name} has no Python block"
    (Path(folder) / "page.py").write_text(script)
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    for printed, shown in zip(done.stdout.split("\f"), expected, strict=False):
        assert shown in (None, printed), f"{name} shows\n{shown}but its code prints\n{printed}"
