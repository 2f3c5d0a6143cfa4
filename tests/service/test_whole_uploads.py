"""An upload is published whole, and as its sender listed it, or not at all."""

import gzip
import io
import json
import os
import shutil
import subprocess
import tarfile

import pytest
from blake3 import blake3

from ingest.buffers import STREAM_BYTES
from tests.support.registries import layers, save, tree
from tests.support.serving import model_url, refusal, tar_of, untarred

BLOCK = tarfile.BLOCKSIZE
MODEL = layers(1).SerializeToString()
FILES = {"m.onnx": MODEL, "notes.txt": b"notes", "é/extended header": b"x"}
TAR = tar_of(*FILES.items())
_, SECOND, THIRD = tarfile.open(fileobj=io.BytesIO(TAR)).getmembers()  # noqa: SIM115
END = THIRD.offset_data + BLOCK


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


BROKEN = {
    "cut in the first header": (TAR[:300], "cut off"),
    "cut in a file": (TAR[: SECOND.offset - 1000], "end of data"),
    "cut at a header": (TAR[: SECOND.offset], "cut off"),
    "cut in a header": (TAR[: SECOND.offset + 100], "cut off"),
    "cut in an extended header": (TAR[: THIRD.offset + BLOCK + 5], "cut off"),
    "cut after an extended header": (TAR[: THIRD.offset_data - BLOCK], "cut off"),
    "cut in the padding": (TAR[: END - 1], "end of data"),
    "no end": (TAR[:END], "cut off"),
    "half an end": (TAR[: END + 2 * BLOCK - 1], "cut off"),
    **{f"first header flipped at {at}": (flipped(TAR, at), "byte 0 is damaged") for at in (0, 135, 154, 257)},
    "later header flipped": (flipped(TAR, SECOND.offset), f"byte {SECOND.offset} is damaged"),
    "header flipped after an extended one": (flipped(TAR, THIRD.offset_data - BLOCK), "is damaged"),
    "header zeroed": (TAR[: SECOND.offset] + bytes(BLOCK) + TAR[SECOND.offset_data :], "a header is lost"),
    "two tars": (TAR + tar_of(("more", b"x")), "two tars"),
    "two gzipped tars": (gzip.compress(TAR) + gzip.compress(tar_of(("more", b"x"))), "two tars"),
    "cut tar in a whole gzip": (gzip.compress(TAR[: SECOND.offset]), "cut off"),
    "cut gzip": (gzip.compress(TAR)[:-1], "no whole gzip"),
    "flipped gzip checksum": (flipped(packed := gzip.compress(TAR), len(packed) - 5), "no whole gzip"),
}


@pytest.mark.parametrize("bundle", [False, True], ids=["lone", "bundle"])
@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_tar_is_refused(served, case, bundle):
    body, cause = BROKEN[case]
    answer = served.upload("broken", body, params={"bundle": bundle})
    assert refusal(answer) == (400, "invalid-request")
    assert cause in (message := answer.json()["error"]["message"]) and "Pack the files again" in message
    assert (served.get(model_url("broken")).status_code, served.spooled()) == (404, [])


def test_a_tar_needs_no_more_than_its_two_blocks_of_zeros(served):
    job = served.outcome(served.upload("short", TAR[: END + 2 * BLOCK], params={"bundle": True}))
    assert (job["status"], job["warnings"]) == ("published", [])


@pytest.mark.parametrize("past_the_chunk", [-1, 0, 1, 4, 8])
def test_a_forms_last_boundary_is_found_at_the_edge_of_a_chunk(served, past_the_chunk):
    """Only gzip gives chunks of a known size."""
    head = b'--b\r\nContent-Disposition: form-data; name="files"; filename="%s"\r\n\r\n'
    start, end = head % b"m.onnx" + MODEL + b"\r\n" + head % b"filling", b"\r\n--b--"
    form = start.ljust(STREAM_BYTES + past_the_chunk - len(end), b"x") + end
    statuses = [
        served.upload("edge", gzip.compress(body), "multipart/form-data; boundary=b").status_code
        for body in (form, form + b"\r\n", form + b"\r\n" + head % b"late" + end)
    ]
    assert statuses == [202, 202, 400]


@pytest.mark.parametrize(
    "command",
    [
        "tar ch m",
        "tar chz m",
        "tar ch --format=posix m",
        "tar ch --format=ustar --blocking-factor=1 m",
        "tar ch --format=v7 m",
        "bsdtar -cLf - m",
        "bsdtar -czLf - m",
        "git -C m init -q && git -C m add . && git -C m commit -qm x && git -C m archive HEAD",
    ],
)
def test_the_tars_of_real_tools_are_taken(served, tmp_path, command):
    if shutil.which(tool := command.split()[0]) is None:
        pytest.skip(f"there is no `{tool}` on PATH")
    folder = save(layers(1), tmp_path / "m/onnx/a.onnx", "w.bin").parent.parent
    (folder / "notes.txt").write_text("notes")
    os.link(folder / "onnx/a.onnx", folder / "onnx/hard.onnx")
    if tool != "git":  # which cannot follow them
        (folder / "soft.txt").symlink_to("notes.txt")
    expected = tree(folder)
    author = {f"GIT_{who}_{what}": "x" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    variables = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "COPYFILE_DISABLE": "1", **author}
    body = subprocess.check_output(command, shell=True, cwd=tmp_path, env=variables)
    job = served.outcome(served.upload("real", body, params={"bundle": True}))
    assert (job["error"], job["warnings"]) == (None, [])
    assert untarred(served.get(model_url("real", "original")).content) == expected


def list_of(files, **changes):
    rows = [
        {"path": path, "size": len(content), "digest": blake3(content).hexdigest(), **changes}
        for path, content in files.items()
    ]
    return json.dumps(rows).encode()


def upload_listed(served, name, files, file_list, **query):
    return served.upload(name, tar_of(*files.items(), ("list", file_list)), params={"list": "list", **query})


@pytest.mark.parametrize("bundle", [False, True], ids=["lone", "bundle"])
@pytest.mark.parametrize("changes", [{}, {"digest": None}], ids=["digests", "sizes"])
def test_files_that_match_their_list_are_published_without_it(served, tmp_path, bundle, changes):
    save(layers(2), tmp_path / "export/model.onnx", "data/w.bin")
    files = tree(tmp_path)
    job = served.outcome(upload_listed(served, "listed", files, list_of(files, **changes), bundle=bundle))
    assert (job["error"], job["warnings"]) == (None, [])
    assert untarred(served.get(model_url("listed", "original")).content) == tree(tmp_path / "export")


def test_a_form_can_have_a_list(served):
    form = [("files", item) for item in (("list", list_of(FILES)), *FILES.items())]
    query = {"list": "list", "bundle": True}
    assert served.outcome(served.upload("form", files=form, params=query))["status"] == "published"
    assert refusal(served.upload("form", files=form[:-1], params=query)) == (400, "invalid-request")


@pytest.mark.parametrize(
    ("files", "file_list", "cause"),
    [
        ({"m.onnx": MODEL}, list_of(FILES), "'notes.txt' is in the list of files, but did not arrive"),
        ({**FILES, ".more": b""}, list_of(FILES), "'.more' arrived, but is not in the list"),
        ({**FILES, "notes.txt": b"note"}, list_of(FILES), "arrived with 4 bytes, but is listed with 5"),
        (FILES, b"[]", "is not in the list"),
        (FILES, list_of(FILES)[:-1], "is not valid"),
        (FILES, list_of(FILES, sha256="0"), "unknown field `sha256`"),
        (FILES, list_of(FILES, path="m.onnx"), "a path twice"),
        (FILES, list_of({**FILES, "../../lock": b""}), "did not arrive"),
    ],
    ids=["dropped", "added", "shortened", "empty", "cut", "misspelt", "repeated", "outside"],
)
def test_files_that_differ_from_their_list_are_refused(served, files, file_list, cause):
    answer = upload_listed(served, "unlike", files, file_list, bundle=True)
    assert (refusal(answer), served.spooled()) == ((400, "invalid-request"), [])
    assert cause in answer.json()["error"]["message"]


def test_a_list_that_was_announced_must_arrive(served):
    assert refusal(served.upload("unlisted", TAR, params={"list": "list"})) == (400, "invalid-request")


@pytest.mark.parametrize(
    ("files", "listed", "bundle", "code", "named"),
    [
        ({"m.onnx": flipped(MODEL, 2000)}, {"m.onnx": MODEL}, False, "source-changed", "model.onnx"),
        ({**FILES, "notes.txt": b"Notes"}, FILES, True, "source-changed", "notes.txt"),
        ({**FILES, "x.tmp": b""}, None, True, "left-out", "x.tmp"),
        ({"m.onnx": MODEL, "model.onnx": MODEL}, None, False, "left-out", "model.onnx"),
    ],
    ids=["flipped model", "flipped side file", "temporary file", "file that the model does not name"],
)
def test_a_job_publishes_only_what_is_listed_and_all_of_it(served, files, listed, bundle, code, named):
    query = {"bundle": True} if bundle else {"file": "m.onnx"}
    error = served.outcome(upload_listed(served, "other", files, list_of(listed or files), **query))["error"]
    assert (error["code"], f": {named} " in error["message"]) == (code, True)
    assert served.get(model_url("other")).status_code == 404
