import shutil

import pytest

import ingest
from tests.support.bundles import assert_runs, contents, make_bundle
from tests.support.registries import layers, save
from tests.support.running import ROOT, bias
from tests.support.serving import model_url, refusal, serving, tar_of, untarred


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="module")
def files(root):
    return contents(make_bundle(root / "allowed/m"))


@pytest.fixture(scope="module")
def served(root, files):
    with serving(root, "--root", root / "allowed") as running:
        running.outcome(running.upload("m", tar_of(*files.items()), params={"bundle": True}))
        yield running


def original(served, ref):
    return untarred(served.get(model_url(ref, "original")).content)


@pytest.mark.parametrize("lead", ["./", "m/", "path/to/m/"])
def test_a_tar_gives_the_folder_that_it_wraps(served, files, lead):
    members = [(lead + path, content) for path, content in files.items()]
    job = served.outcome(served.upload("m", tar_of(*members, ("._m", b"x")), params={"bundle": True}))
    skipped = {"code": "left-out", "message": "not stored: ._m. Hidden and temporary files are skipped"}
    assert (job["status"], job["warnings"]) == ("unchanged", [skipped])
    assert original(served, "m") == files


def test_hidden_and_temporary_files_are_reported_unless_a_model_names_them(served, tmp_path):
    save(layers(1), tmp_path / "m/onnx/a.onnx", ".weights")
    members = *contents(tmp_path).items(), ("m/.git/HEAD", b""), ("m/onnx/x.tmp", b"")
    for query in ({"bundle": True}, {}):
        [warning] = served.outcome(served.upload("hidden", tar_of(*members), params=query))["warnings"]
        assert (warning["code"], warning["message"].split(". ")[0]) == (
            "left-out",
            "not stored: m/.git/HEAD, m/onnx/x.tmp",
        )


@pytest.mark.parametrize("way", ["tar", "form", "client"])
async def test_an_upload_takes_the_names_that_add_takes(served, tmp_path, way):
    folder = save(layers(1), tmp_path / "m/a\u3000b.onnx", "w\u00a0.bin").parent
    for name in ("9.41\u202fAM.png", "\U0001f469\u200d\U0001f4bb", "soft\u00ad ", "\ue000"):
        (folder / name).write_text(name)
    if way != "form":  # whose sender escapes them
        (folder / 'line\nbreak\t"\\').touch()
    async with ingest.Pipeline(tmp_path / "local", jobs=1) as pipeline:
        local = await pipeline.add(folder, bundle=True)
    if way == "client":
        ingest.Registry(tmp_path / "local").copy("m", served.url, name=way)
    else:
        items = contents(folder).items()
        body = {"content": tar_of(*items)} if way == "tar" else {"files": [("files", item) for item in items]}
        served.outcome(served.upload(way, params={"bundle": True}, **body))
    assert served.get(model_url(way)).json()["digest"] == local.digest


def test_a_form_keeps_a_folder_of_graphs(served, files):
    sent = {path: content for path, content in files.items() if path.startswith("onnx/")}
    form = [("files", item) for item in sent.items()]
    served.outcome(served.put(model_url("form"), files=form, params={"bundle": True}))
    assert original(served, "form") == sent


def test_an_upload_without_the_flag_is_warned_of_what_it_loses(served, files):
    tar = tar_of(*files.items())
    assert "?bundle=true" in served.upload("lone", tar).json()["error"]["message"]
    [warning] = served.outcome(served.upload("lone", tar, params={"file": "onnx/twin.onnx"}))["warnings"]
    listed = "docs/é <b>.html, empty, encoder.onnx, onnx/decoder.onnx, tokenizer.json."
    assert warning["code"] == "left-out" and f"not stored: {listed}" in warning["message"]
    assert served.get(model_url("lone")).json()["warnings"] == []


@pytest.mark.parametrize(("name", "code"), [("x/bad.onnx", "not-onnx"), ("x/notes.txt", "not-found")])
def test_a_bad_bundle_fails_without_the_servers_paths(served, root, name, code):
    job = served.outcome(served.upload("bad", tar_of((name, b"<html>")), params={"bundle": True}))
    assert job["error"]["code"] == code and "jobs/" not in job["error"]["message"]


def test_a_side_file_is_always_a_download(served, files):
    answer = served.get(model_url("m", f"files/{(path := 'docs/é <b>.html')}"))
    assert (answer.content, answer.headers["content-type"]) == (files[path], "application/octet-stream")
    assert answer.headers["content-disposition"].startswith("attachment; ")
    assert answer.headers["x-content-type-options"] == "nosniff"
    assert (
        served.get(model_url("m", "files/tokenizer.json"), headers={"Range": "bytes=1-3"}).content == b'"a"'
    )
    assert served.get(model_url("m", "files/empty")).content == b""
    assert refusal(served.get(model_url("m", "files/other"))) == (404, "not-found")


def test_the_routes_cover_all_parts_or_one(served, files, tmp_path):
    def get(resource, **query):
        return served.get(model_url("m", resource), params=query)

    for path, content in untarred(get("onnx").content).items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(content)
    assert contents(tmp_path).keys() == files.keys()
    assert_runs(tmp_path)
    assert len({tensor["part"] for tensor in get("tensors").json()}) == 3
    assert "choose one of encoder.onnx" in get("ir").json()["error"]["message"]
    one = {"part": "encoder.onnx"}
    assert get("original", **one).content == files["encoder.onnx"]
    assert get("onnx", **one).content == (tmp_path / "encoder.onnx").read_bytes()
    assert get("tensors/bias", **one).content == bias().tobytes()
    assert get(None, **one).json()["operators"] == {"Add": 1}
    assert get("ir", **one).headers["etag"] != get("ir", part="onnx/twin.onnx").headers["etag"]
    assert get("diff", base="m", **one).json() == []
    assert refusal(get("sharing", part="other.onnx")) == (404, "not-found")


def test_a_job_takes_a_folder_under_a_root(served, root, files):
    def submit(source, **more):
        return served.post("/v1/jobs", json={"source": str(source), "name": "by path", **more})

    assert served.outcome(submit(root / "allowed/m", bundle=True))["status"] == "published"
    assert original(served, "by path") == files
    assert "`bundle`" in submit(root / "allowed/m").json()["error"]["message"]
    (make_bundle(root / "allowed/linked") / "log").symlink_to(root / "log")
    for source in (root, root / "allowed/linked"):
        assert refusal(submit(source, bundle=True)) == (403, "forbidden")


def test_a_job_takes_several_models_as_one_only_with_a_name(served, root):
    for name in ("a", "b"):
        make_bundle(root / "allowed/zoo" / name)
    request = {"source": str(root / "allowed/zoo"), "bundle": True}
    assert refusal(served.post("/v1/jobs", json=request)) == (400, "invalid-name")
    assert served.outcome(served.post("/v1/jobs", json={**request, "name": "zoo"}))["status"] == "published"


def test_the_warning_needs_no_list_of_files_in_the_manifest(tmp_path):
    shutil.copytree(ROOT / "tests/registry/format-1", tmp_path / "registry")
    with serving(tmp_path, "--disable", "linear") as old:  # as the versions were made
        source = untarred(old.get(model_url("Org/net", "original"), params={"form": "tar"}).content)
        job = old.outcome(old.upload("Org/net", tar_of(*source.items(), ("notes.txt", b""))))
    assert job["status"] == "unchanged" and "not stored: notes.txt." in job["warnings"][-1]["message"]
