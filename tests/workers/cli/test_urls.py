import pytest

from tests.support.running import add_model, run_cli


@pytest.mark.parametrize(
    "command",
    [
        "add m.onnx --registry ftp://me:SECRET@127.0.0.1/r",
        "add m.onnx --data-root s3://bucket/data",
        "export m s3://bucket/out.onnx",
        "export m gs://bucket/out.onnx --original",
        "watch s3://bucket/inbox",
        "list --config https://127.0.0.1/settings.toml?SECRET",
    ],
)
def test_a_url_never_becomes_a_local_folder(tmp_path, command):
    add_model(tmp_path / "m.onnx")
    if command.startswith("export"):
        run_cli(tmp_path, "add", "m.onnx")
    run = run_cli(tmp_path, *command.split())
    assert (run.returncode, "invalid-url" in run.stderr, "SECRET" in run.stderr) == (2, True, False)
    assert not [*tmp_path.glob("*:")]
