import signal
import subprocess

import pytest

from tests.support.running import CLI, PATIENCE, add_model, debris, environment, rows_of, run_cli, wait_until

ADD = [*CLI, "add", "-", "--name", "m", "--json"]


@pytest.mark.parametrize("through", ["pipe", "file"])
def test_standard_input_gives_the_digest_of_the_file(tmp_path, through):
    path = add_model(tmp_path / "m.onnx", rows=1000)
    with path.open("rb") as file:
        given = {"stdin": file} if through == "file" else {"input": file.read()}
        printed = subprocess.check_output(ADD, cwd=tmp_path, env=environment(), timeout=PATIENCE, **given)
    rows = rows_of(printed) + rows_of(run_cli(tmp_path, "add", path, "--json").stdout)
    assert [(row["status"], row["version"]) for row in rows] == [("published", 1), ("unchanged", 1)]


def test_it_needs_a_name(tmp_path):
    run = run_cli(tmp_path, "add", "-")
    assert run.returncode == 2
    assert "--name" in run.stderr


def test_a_silent_pipe_does_not_keep_a_signal_waiting(tmp_path):
    with subprocess.Popen(ADD, cwd=tmp_path, env=environment(), stdin=subprocess.PIPE) as process:
        wait_until(lambda: list(tmp_path.glob("registry/staging/*/model.onnx")))
        process.terminate()
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    assert debris(tmp_path / "registry") == []
