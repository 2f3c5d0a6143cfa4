from pathlib import Path

import msgspec
import pytest

import ingest
from tests.support.running import ROOT
from workers.config import Settings, load_settings


def loaded(folder, content, flags=None, **variables):
    (file := folder / "config.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(file, flags, {f"ONNX_INGEST_{key}": value for key, value in variables.items()})


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    text = """
        jobs = 1
        prefix = "file"
        strict = true
        compress = true
        exclude = ["file"]
        dims = {a = 1, b = 1, c = 1}
        limits = {rank = 1, depth = 1}
    """
    variables = {
        "JOBS": "2",
        "PREFIX": "2",
        "STRICT": "0",
        "EXCLUDE": "x, y",
        "DIMS": "b=2,c=2",
        "COMPRESS": "",
    }
    settings = loaded(tmp_path, text, {"jobs": 3, "dims": {"c": 3}}, LIMITS_DEPTH="2", OTHER="?", **variables)
    assert (settings.jobs, settings.prefix, settings.compress, settings.exclude) == (3, "2", True, ("x", "y"))
    limits = ingest.Limits(rank=1, depth=2)
    assert settings.options() == ingest.Options(strict=False, dims={"a": 1, "b": 2, "c": 3}, limits=limits)


def test_a_pass_is_on_or_off_as_the_highest_layer_says(tmp_path):
    settings = loaded(tmp_path, 'disable = ["a", "b"]\nenable = ["c"]', {"enable": ("a",)})
    assert (settings.enable, settings.disable) == (("a",), ("b",))
    settings = loaded(tmp_path, 'enable = ["a", "b"]', {"disable": ("a",)}, DISABLE="c")
    assert (settings.enable, settings.disable) == (("b",), ("a",))
    assert loaded(tmp_path, 'enable = ["a"]', DISABLE="a").enable == ()


@pytest.mark.parametrize(
    ("link", "host"), [("tcp://10.0.0.7:80", "10.0.0.7"), ("tcp://[fd00::7]:80", "fd00::7")]
)
def test_what_kubernetes_says_of_a_service_is_no_setting(tmp_path, link, host):
    def address(**variables):
        service = loaded(tmp_path, "", **variables).service
        return service.host, service.port

    assert address(PORT=link, SERVICE_HOST=host, SERVICE_PORT="80") == ("127.0.0.1", 8000)
    assert address(PORT=link, SERVICE_HOST="::", SERVICE_PORT="81") == ("::", 81)
    assert address(SERVICE_HOST=host, SERVICE_PORT="80") == (host, 80)
    assert address(SERVICE_PORT=link) == ("127.0.0.1", 8000)


def test_a_policy_can_come_from_variables(tmp_path):
    settings = loaded(tmp_path, "[policy]\ncheck = true", POLICY_DOMAINS="a, b", POLICY_MAX_OPSET="17")
    assert settings.policy == ingest.Policy(check=True, domains=("a", "b"), max_opset=17)


def test_paths_in_a_file_start_from_its_folder(tmp_path):
    settings = loaded(tmp_path, 'registry = "r"\ndata_roots = ["/abs", "~/w"]')
    assert (settings.registry, settings.data_roots) == (str(tmp_path / "r"), ("/abs", str(Path.home() / "w")))
    assert loaded(tmp_path, 'registry = "r"', REGISTRY="here").registry == "here"


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(tmp_path):
    settings = loaded(tmp_path, "", {"data_roots": ("~/w",)}, REGISTRY="~/r")
    assert (settings.registry, *settings.data_roots) == (str(Path.home() / "r"), str(Path.home() / "w"))


def test_a_variable_can_name_the_file(tmp_path):
    (tmp_path / "c.toml").write_bytes(b"\xef\xbb\xbfjobs = 7\r\n")
    assert load_settings(environ={"ONNX_INGEST_CONFIG": str(tmp_path / "c.toml")}).jobs == 7


@pytest.mark.parametrize(
    ("content", "variables", "words"),
    [
        ("", {"POLICY_MAXOPSET": "13"}, "did you mean `ONNX_INGEST_POLICY_MAX_OPSET`?"),
        ("job = 1", {}, "unknown key `job`: did you mean `jobs`?"),
        ("Log-Level = 'info'", {}, "did you mean `log_level`?"),
        ("[limits]\nminutes = 1", {}, "unknown key `limits.minutes`"),
        ("[limits]\njobs = 1", {}, "belongs above the first table"),
        ("jobs = 0", {}, "`jobs`"),
        ("jobs = '2'", {}, "`jobs`"),
        ("registry = ''", {}, "`registry`"),
        ("exclude = 'a'", {}, "`exclude`"),
        ("limits = 3", {}, "`limits`"),
        ("log_format = 'xml'", {}, "`log_format`: choose from console, json"),
        ("settle = 5", {}, "belongs in [watch]"),
        ("registry = /data", {}, "text needs quotes"),
        ("[dims]\np2o.dim.0 = 1", {}, "`dims.p2o` is no size: a name with dots needs quotes"),
        ("[dims]\nstrict = true", {}, "`dims.strict` is no size: it belongs above the first table"),
        ("[limits]\nseconds = -1", {}, "`limits.seconds`"),
        ("[dims]\nbatch = -1", {}, "`dims.batch`"),
        ("\njobs = ", {}, "invalid TOML"),
        ("\njobs =\N{NO-BREAK SPACE}1", {}, r"line 2, column 7): it has '\xa0' there"),
        ("jobs = 1".encode("utf-16"), {}, "UTF-8"),
        ("", {"LOG_LEVEL": "DEBUG"}, "choose from debug, info"),
        ("[policy]\nmax_op = 13", {}, "did you mean `max_opset`?"),
        ("[policy]\ndenied_operators = 'Loop'", {}, "`policy.denied_operators`"),
        ("[service.tokens]\nname = 'a'", {}, "in double brackets: [[service.tokens]]"),
        ("[[service.tokens]]\nname = 'a'\nrole = 'Admin'\nenv = 'T'", {}, "choose from read, write, admin"),
        ("[[service.tokens]]\nname = 'a'\nrole = 'read'", {}, "missing required field `env`"),
        ("[[service.tokens]]\ntoken = 'a'", {}, "give its name as `env`"),
        ("[[service.webhooks]]\nurl = 'u'\nenv = '$S'", {}, "give the name of the variable"),
        ("[[tokens]]\nname = 'a'", {}, "belongs in [service]"),
        ("", {"JOBS": "many"}, "ONNX_INGEST_JOBS"),
        ("", {"LIMITS_SECONDS": "0"}, "ONNX_INGEST_LIMITS_SECONDS"),
        ("", {"DIMS": "batch"}, "ONNX_INGEST_DIMS: 'batch' is not NAME=SIZE"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, variables, words):
    with pytest.raises(ingest.IngestError) as caught:
        loaded(tmp_path, content, **variables)
    assert caught.value.code == "invalid-option"
    assert words in caught.value.message
    assert variables or "config.toml" in caught.value.message


@pytest.mark.parametrize("example", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_load(example):
    assert load_settings(example, environ={}) != Settings()


def test_every_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = [field.name for field in msgspec.structs.fields(Settings)]
    assert [key for key in keys if f"`{key}`" not in page and f"[{key}]" not in page] == []
