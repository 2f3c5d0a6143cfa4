import gzip
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.registries import layers, make_external
from tests.support.running import PATIENCE, wait_until
from tests.support.serving import model_url, refusal, serving, tar_of, untarred

TAR, FORM = "application/x-tar", "multipart/form-data; boundary=b"
LONE = layers(1).SerializeToString()
INVALID, TOO_LARGE = (400, "invalid-request"), (413, "limit-exceeded")


def with_data_file(location="data/w.bin"):
    proto = layers(2, side=600)
    weights = make_external(proto.graph.initializer[0], location)
    return {"model.onnx": proto.SerializeToString(), location: weights}


def form_of(*names, end=b"--b--\r\n"):
    part = b'--b\r\nContent-Disposition: form-data; name="files"; filename="%s"\r\n\r\n%s\r\n'
    return b"".join(part % (name, LONE) for name in names) + end


@pytest.mark.parametrize("name", ["org/team/model", "../up", "<script>x</script>", "modèle 模型?#%2F", "a/"])
def test_an_upload_is_published_under_its_name(served, name):
    accepted = served.upload(name, iter([LONE[:100], LONE[100:]]))
    job = served.outcome(accepted)
    assert (job["status"], job["name"], job["version"], job["error"]) == ("published", name, 1, None)
    assert served.get(accepted.headers["Location"]).json() == job
    manifest = served.get(model_url(name)).json()
    assert (manifest["digest"], manifest["provenance"]["source"]) == (job["digest"], "<upload>")
    assert served.get(model_url(name, "original")).content == LONE
    assert served.outcome(served.upload(name, LONE))["status"] == "unchanged"
    assert served.spooled() == []


@pytest.mark.parametrize("form", ["tar", "gzip", "multipart", "untyped tar", "untyped gzip"])
def test_data_files_come_along_and_go_back_out(served, form):
    files = with_data_file()
    members = [(f"./export/{name}", content) for name, content in files.items()]
    members += [("export", b"", {"type": tarfile.DIRTYPE}), ("export/._model.onnx", b"from a Mac")]
    if form == "multipart":
        accepted = served.upload(form, files=[("files", item) for item in files.items()])
    else:
        body = tar_of(*members, mode="w:gz" if "gzip" in form else "w")
        accepted = served.upload(form, body, {"tar": TAR, "gzip": "application/gzip"}.get(form))
    assert served.outcome(accepted)["status"] == "published"
    assert untarred(served.get(model_url(form, "original")).content) == files


def test_a_lone_model_may_be_gzipped_and_may_mention_a_tars_mark(served):
    proto = layers(1)
    proto.producer_name = " " * 252 + "ustar\x0000"
    body = proto.SerializeToString()
    assert body[257:262] == b"ustar"
    for name, content, headers in [
        ("mark", body, {}),
        ("gz", gzip.compress(body), {}),
        ("encoded", gzip.compress(body), {"Content-Encoding": "gzip"}),
    ]:
        served.outcome(served.put(model_url(name), content=content, headers=headers))
        assert served.get(model_url(name, "original")).content == body


def test_the_model_is_chosen_among_several(served):
    body = tar_of(("a.onnx", b"junk"), ("b.onnx", LONE))
    assert served.outcome(served.upload("chosen", body, TAR, params={"file": "b.onnx"}))["version"] == 1


REFUSED = {
    "parent": (tar_of(("../../../../escaped.onnx", LONE)), TAR, INVALID),
    "absolute": (tar_of(("/dev/null/m.onnx", LONE)), TAR, INVALID),
    "symlink": (
        tar_of(("m.onnx", LONE), ("w", b"", {"type": tarfile.SYMTYPE, "linkname": ".."})),
        TAR,
        INVALID,
    ),
    "hard link out": (
        tar_of(("m.onnx", LONE), ("w", b"", {"type": tarfile.LNKTYPE, "linkname": "../../../log"})),
        TAR,
        INVALID,
    ),
    "hard link ahead": (
        tar_of(("w", b"", {"type": tarfile.LNKTYPE, "linkname": "m.onnx"}), ("m.onnx", LONE)),
        TAR,
        INVALID,
    ),
    "swelling hard links": (
        tar_of(
            ("m.onnx", bytes(3 << 20)),
            *((name, b"", {"type": tarfile.LNKTYPE, "linkname": "m.onnx"}) for name in "ab"),
        ),
        TAR,
        TOO_LARGE,
    ),
    "no UTF-8": (tar_of(("m\udcff.onnx", LONE)), TAR, INVALID),
    "device": (tar_of(("m.onnx", b"", {"type": tarfile.CHRTYPE})), TAR, INVALID),
    "pipe": (tar_of(("m.onnx", b"", {"type": tarfile.FIFOTYPE})), TAR, INVALID),
    "repeated": (tar_of(("m.onnx", LONE), ("./m.onnx", LONE)), TAR, INVALID),
    "file as folder": (tar_of(("m.onnx", LONE), ("m.onnx/w", b"")), TAR, INVALID),
    "long name": (tar_of(("m" * 300, LONE)), TAR, INVALID),
    "deep name": (tar_of(("a/" * 1500 + "m.onnx", LONE)), TAR, INVALID),
    "long header": (tar_of(("m.onnx", LONE, {"pax_headers": {"comment": "x" * (2 << 20)}})), TAR, INVALID),
    "two models": (tar_of(("a.onnx", LONE), ("b.onnx", LONE)), TAR, INVALID),
    "no member": (tar_of(), TAR, INVALID),
    "cut tar": (tar_of(("m.onnx", LONE))[:2000], TAR, INVALID),
    "no tar": (LONE, TAR, INVALID),
    "no gzip": (LONE, "application/gzip", INVALID),
    "cut gzip": (gzip.compress(tar_of(("m.onnx", LONE)))[:-4], "application/gzip", INVALID),
    "swelling gzip": (tar_of(("m.onnx", bytes(9 << 20)), mode="w:gz"), "application/gzip", TOO_LARGE),
    "swelling file": (gzip.compress(bytes(9 << 20)), None, TOO_LARGE),
    "parent in form": (form_of(b"../../../../escaped.onnx"), FORM, INVALID),
    "nameless part": (form_of(b""), FORM, INVALID),
    "cut form": (form_of(b"m.onnx", end=b""), FORM, INVALID),
    "two forms": (form_of(b"m.onnx") + form_of(b"notes"), FORM, INVALID),
    "no boundary": (form_of(b"m.onnx"), "multipart/form-data", INVALID),
    "declared too large": (bytes(9 << 20), None, TOO_LARGE),
    "found too large": ([bytes(1 << 20)] * 9, None, TOO_LARGE),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_upload_leaves_nothing(served, case):
    body, content_type, expected = REFUSED[case]
    jobs = served.get("/v1/jobs").json()
    assert refusal(served.upload("refused", body, content_type)) == expected
    assert served.get("/v1/jobs").json() == jobs
    assert served.spooled() + list(served.registry.parent.rglob("escaped.onnx")) == []


@pytest.mark.parametrize("name", ["", "a@1", "a\0b", "a/-/b", "a\n", b"\xff"])
def test_a_bad_name_is_refused(served, name):
    assert refusal(served.upload(name, LONE)) == (400, "invalid-name")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", "empty-file"),
        (LONE[:-40], "truncated"),
        (with_data_file()["model.onnx"], "external-data-missing"),
    ],
    ids=["empty", "cut", "alone"],
)
def test_a_bad_model_fails_its_job_with_the_pipelines_code(served, body, code):
    job = served.outcome(served.upload("bad", body))
    assert (job["status"], job["error"]["code"]) == ("failed", code)
    assert str(served.registry) not in job["error"]["message"]


def half_sent(served):
    return served.begin("PUT /v1/models/dropped", f"Content-Length: {len(LONE) + 1}", body=LONE)


def test_a_dropped_upload_leaves_nothing(served):
    with half_sent(served):
        wait_until(served.spooled)
    wait_until(lambda: not served.spooled())
    assert "dropped" not in served.get("/v1/jobs").text


def test_the_next_start_clears_an_upload_that_a_crash_cut_off(tmp_path):
    with serving(tmp_path) as served, half_sent(served):
        wait_until(served.spooled)
        served.process.kill()
        served.process.wait(PATIENCE)
    assert served.spooled()
    with serving(tmp_path) as served:
        assert (served.spooled(), served.get("/v1/jobs").json()["jobs"]) == ([], [])


def test_a_stop_does_not_wait_for_a_paused_upload(tmp_path):
    with serving(tmp_path) as served, half_sent(served) as paused:
        wait_until(served.spooled)
        served.process.terminate()
        assert paused.recv(12) == b"HTTP/1.1 503"
        assert (served.process.wait(PATIENCE), served.spooled(), served.log.read_text()) == (0, [], "")


def test_an_upload_may_neither_stall_nor_name_the_servers_data(tmp_path):
    files = with_data_file(location := str(tmp_path / "private.bin"))
    (tmp_path / "private.bin").write_bytes(files[location])
    with serving(tmp_path, "--data-root", tmp_path, stall_seconds=2) as served, half_sent(served) as stalled:
        job = served.outcome(served.upload("nosy", files["model.onnx"]))
        assert job["error"]["code"] == "external-data-outside"
        assert stalled.recv(12) == b"HTTP/1.1 400"
        assert served.spooled() == []


def test_concurrent_uploads_are_all_published(served):
    with ThreadPoolExecutor(50) as threads:
        accepted = list(
            threads.map(lambda n: served.upload(f"many/{n}", layers(n).SerializeToString()), range(50))
        )
    assert [served.outcome(each)["status"] for each in accepted] == ["published"] * 50
