import json
import signal
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.registries import layers
from tests.support.running import PATIENCE, add_model, custom_model, rows_of, wait_until
from tests.support.serving import PLUGIN, block, events_of, model_url, refusal, serving, tar_of

pytestmark = pytest.mark.slow


def samples(served):
    families = text_string_to_metric_families(served.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_jobs_are_queued_followed_cancelled_and_counted(tmp_path):
    body = layers(1).SerializeToString()
    with serving(tmp_path, *PLUGIN, queue=3) as served:
        running, _ = block(served, tmp_path)
        waiting, unwanted = served.upload("waiting", body), served.upload("unwanted", body)
        full = served.upload("late", body)
        assert (*refusal(full), full.headers["Retry-After"]) == (429, "queue-full", "5")
        queued = served.get("/v1/jobs", params={"status": "queued", "limit": 1}).json()
        older = served.get("/v1/jobs", params={"after": queued["next"]}).json()
        assert [job["name"] for job in queued["jobs"] + older["jobs"]] == ["unwanted", "waiting", "blocker"]
        assert samples(served)["onnx_ingest_queue_depth",] == 2

        with served.stream("GET", f"{waiting.headers['Location']}/events") as response:
            events = events_of(response)
            assert next(events)["status"] == "queued"
            for accepted in (unwanted, running):
                assert served.delete(accepted.headers["Location"]).json()["status"] == "cancelled"
            assert list(events)[-1]["status"] == "published"

        assert served.delete(waiting.headers["Location"]).json()["status"] == "published"
        assert [row["name"] for row in served.get("/v1/models").json()["models"]] == ["waiting"]
        assert served.spooled() == []
        crash = custom_model(tmp_path / "crash.onnx", "Misbehave", how="exit").read_bytes()
        assert served.outcome(served.upload("crash", crash))["error"]["code"] == "worker-crashed"
        counted = samples(served)
        outcomes = [
            counted["onnx_ingest_models_total", kind] for kind in ("published", "failed", "cancelled")
        ]
        assert outcomes == [1, 1, 2]
        assert counted["onnx_ingest_bytes_total", "read"] == len(body)
        assert counted["onnx_ingest_phase_seconds_count", "finalization"] == 1


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)])
def test_accepted_jobs_survive_a_restart_in_their_order(tmp_path, stop, status):
    flags = *PLUGIN, "--root", tmp_path
    with serving(tmp_path, *flags) as served:
        done = served.upload("done", layers(9).SerializeToString())
        before = served.outcome(done)
        running, release = block(served, tmp_path)
        cancelled = served.upload("cancelled", layers(1).SerializeToString())
        served.delete(cancelled.headers["Location"])
        queued = [served.upload("m", layers(seed).SerializeToString()) for seed in range(3)]
        queued.append(served.post("/v1/jobs", json={"source": str(add_model(tmp_path / "m.onnx"))}))
        with served.stream("GET", "/v1/jobs/events"):
            served.process.send_signal(stop)
            assert served.process.wait(PATIENCE) == status
    release()
    with serving(tmp_path, *flags, "--jobs", 2) as served:
        assert [served.outcome(accepted)["version"] for accepted in [running, *queued]] == [1, 1, 2, 3, 4]
        assert (served.job(done), served.job(cancelled)["status"]) == (before, "cancelled")
        assert served.get(model_url("m@3", "original")).content == layers(2).SerializeToString()
        assert served.spooled() == []
        assert served.log.read_text() == ""


def test_a_jobs_labels_and_list_of_files_survive_a_restart(tmp_path):
    flags, body = (*PLUGIN, "--root", tmp_path), layers(1).SerializeToString()
    request = {"source": str(add_model(tmp_path / "m.onnx")), "aliases": ["next"], "tags": {"by": "path"}}
    wrong_list = json.dumps([{"path": "m.onnx", "size": len(body), "digest": "0" * 64}]).encode()
    with serving(tmp_path, *flags) as served:
        _, release = block(served, tmp_path)
        queued = [
            served.upload("m", body, params={"alias": ["prod", "v1"], "tag": ["a=b=c", "empty="]}),
            served.post("/v1/jobs", json=request),
            served.upload("m", tar_of(("m.onnx", body), (".l", wrong_list)), params="list=.l&alias=prod"),
        ]
    release()
    with serving(tmp_path, *flags) as served:
        assert [served.outcome(each)["status"] for each in queued] == ["published", "published", "failed"]
        versions = served.get(model_url("m", "history")).json()["versions"]
    assert {row["version"]: (row["aliases"], row["tags"]) for row in versions} == {
        1: (["prod", "v1"], {"a": "b=c", "empty": ""}),
        2: (["next"], {"by": "path"}),
    }


@pytest.mark.parametrize(
    ("query", "code"),
    [("alias=1st", "invalid-name"), ("tag==x", "invalid-name"), ("tag=x", "invalid-request")],
)
def test_a_bad_label_is_refused_before_there_is_a_job(served, query, code):
    assert refusal(served.upload("mislabelled", layers(1).SerializeToString(), params=query)) == (400, code)


def test_only_a_caller_who_has_had_the_last_event_is_told_to_stop(served):
    events = f"/v1/jobs/{served.publish('over', layers(1))['id']}/events"
    assert "\nid: finished\n" in served.get(events, headers={"Last-Event-ID": "other"}).text
    again = served.get(events, headers={"Last-Event-ID": "finished"})
    assert (again.status_code, again.content) == (204, b"")


def test_a_path_that_leaves_its_root_while_it_waits_fails_like_any_model(tmp_path):
    path, outside = add_model(tmp_path / "root/m.onnx"), add_model(tmp_path / "outside.onnx")
    with serving(tmp_path, *PLUGIN, "--root", path.parent, "--log-level=info", "--log-format=json") as served:
        _, release = block(served, tmp_path)
        waiting = served.post("/v1/jobs", json={"source": str(path), "name": "blocker"})
        path.unlink()
        path.symlink_to(outside)
        release()
        error = served.outcome(waiting)["error"]
    assert (error["code"], error["message"].startswith(f"{path}: ")) == ("forbidden", True)
    records = rows_of((tmp_path / "log").read_text())
    assert [record["error"] for record in records if record["event"] == "failed"] == [error]


def test_two_services_share_a_registry_and_not_their_jobs(tmp_path):
    with ExitStack() as stack:
        first = stack.enter_context(serving(tmp_path, *PLUGIN))
        running, release = block(first, tmp_path)
        second = stack.enter_context(serving(tmp_path, *PLUGIN))
        assert second.get("/v1/jobs").json()["jobs"] == []
        release()
        assert first.outcome(running)["digest"] == second.get(model_url("blocker")).json()["digest"]


def test_the_watched_folder_shows_as_jobs(tmp_path):
    add_model(tmp_path / "inbox/there.onnx")
    (tmp_path / "service.toml").write_text("[watch]\nsettle = 0.05\n")
    with serving(tmp_path, "--watch", "inbox", "--prefix", "in", "--config", "service.toml") as served:
        add_model(tmp_path / "new/later.onnx", external=True).parent.rename(tmp_path / "inbox/new")
        (tmp_path / "page").write_text("<!DOCTYPE html><html></html>")
        (tmp_path / "page").rename(tmp_path / "inbox/bad.onnx")

        def outcomes():
            jobs = served.get("/v1/jobs").json()["jobs"]
            return {job["name"]: job["status"] for job in jobs if job["status"] in ("published", "failed")}

        wait_until(lambda: len(outcomes()) == 3)
        assert outcomes() == {"in/there": "published", "in/new/later": "published", "in/bad": "failed"}
        (tmp_path / "inbox/new/tokenizer.json").touch()
        wait_until(lambda: "left out 1 file beside the models (new/tokenizer.json)" in served.log.read_text())
        [failure] = (line for line in served.log.read_text().splitlines() if "not-onnx" in line)
        assert "inbox/bad.onnx" in failure
        served.process.terminate()
        assert served.process.wait(PATIENCE) == 0


def test_the_answer_to_an_upload_can_follow_its_job(served):
    with served.stream(
        "PUT", "/v1/models/awaited?wait=true", content=layers(9).SerializeToString()
    ) as answer:
        *_, last = events_of(answer)
    assert (answer.status_code, last["status"], last["new_bytes"] > 0) == (202, "published", True)
    assert served.get(answer.headers["Location"]).json() == last
