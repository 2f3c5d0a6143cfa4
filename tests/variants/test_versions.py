"""A variant is an ordinary version: in a bundle, a bucket and a service, from the command line and Python."""

import base64
import json

import anyio
import jsonschema
import numpy as np
import pytest

import ingest
from ingest import Code, events
from tests.support.commands import invoke_cli
from tests.support.manual import ROOT
from tests.support.models import model
from tests.support.registries import add, chunk_file, flip, original, refused, save, tree
from tests.support.running import debris, rows_of, run_cli
from tests.support.serving import model_url, refusal, serving
from tests.support.variants import derive, error, normal

X = {"x": normal(3, 128, size=1)}


def dense(seed=0, name="x"):
    text = f"g (float[N, 128] {name}) => (float[N, 128] y) {{ y = MatMul({name}, w) }}"
    return model(text, w=normal(128, 128, seed=seed))


def printed(registry, *arguments):
    result = invoke_cli(*arguments, "--registry", registry.path)
    assert result.exit_code == 0, result.output
    return result.stdout


async def test_a_variant_outlives_its_parent(anywhere):
    parent = add(anywhere, dense()).manifest
    anywhere.tag("m", {"team": "search", "stage": "test"})
    seen = []
    async with ingest.Pipeline(anywhere, jobs=1, on_event=seen.append) as pipeline:
        arguments = {"weights": "int8", "inputs": X, "aliases": ["prod"], "tags": {"stage": "prod"}}
        first, again = [await pipeline.derive("m", "v", **arguments) for _ in range(2)]
    assert (first.status, again.status, again.variant) == ("published", "unchanged", first.variant)
    assert [event.phase for event in seen if isinstance(event, events.Phase)][:3] == [
        "convert",
        "measure",
        "scan",
    ]
    anywhere.remove("m@1")
    anywhere.gc()
    variant = anywhere.open("v@prod")
    assert variant.tags == {"team": "search", "stage": "prod"}
    assert variant.manifest.provenance.variant.parent == first.variant.parent
    assert (first.variant.parent.ref, first.variant.parent.digest) == ("m@1", parent.digest)
    assert error(dense(), original(anywhere, "v"), X) == pytest.approx(first.variant.error, rel=1e-3)
    assert variant.check(tolerance=0.02)
    assert anywhere.verify().ok


async def test_a_cancelled_call_leaves_nothing(registry):
    add(registry, dense())
    async with ingest.Pipeline(registry, jobs=1) as pipeline:
        with anyio.CancelScope() as scope:

            def cancel(event):
                if isinstance(event, events.Bytes):
                    scope.cancel()

            await pipeline.derive("m", "v", weights="int8", on_event=cancel)
        assert scope.cancelled_caught
    assert ([manifest.name for manifest in registry.list()], debris(registry.path)) == (["m"], [])


def test_it_never_becomes_the_latest_version_of_its_parent(registry):
    add(registry, dense())
    with refused(Code.INVALID_NAME, "a name of its own"):
        derive(registry, name="m", dims={"N": 1})
    derive(registry, weights="int8")
    derive(registry, "v", "w", rename={"x": "in"})
    with refused(Code.INVALID_NAME, "latest version of m"):
        derive(registry, "w", "m", dims={"N": 1})


def test_an_unchanged_version_keeps_its_tags_and_its_record(registry):
    add(registry, dense())
    registry.tag("m", {"stage": "prod"})
    derive(registry, weights="int8", check=False)
    registry.tag("v", {"stage": "test"})
    again = derive(registry, weights="int8")
    assert (again.status, [warning.code for warning in again.warnings]) == ("unchanged", ["other-record"])
    assert registry.open("v").tags == {"stage": "test"}


async def test_the_pipelines_dims_are_no_step(registry):
    add(registry, dense())
    async with ingest.Pipeline(registry, jobs=1, options=ingest.Options(dims={"N": 7})) as pipeline:
        await pipeline.derive("m", "v", weights="int8")
    assert registry.open("v").manifest.inputs[0].type == "float32[N, 128]"


def test_a_rebuild_keeps_the_tags_and_the_record(registry):
    add(registry, dense())
    record = derive(registry, weights="int8").variant
    registry.tag("v", {"team": "search"})
    rebuilt = registry.rebuild("v", ingest.Options(dims={"N": 1})).manifest
    assert (rebuilt.version, rebuilt.provenance.variant, registry.open("v").tags) == (
        2,
        record,
        {"team": "search"},
    )


def test_the_policy_and_damage_stop_it(registry):
    add(registry, dense())
    with refused(Code.POLICY, "DequantizeLinear"):
        derive(registry, weights="int8", policy=ingest.Policy(denied_operators=("DequantizeLinear",)))
    flip(chunk_file(registry, "m"), 100)
    for steps in ({"weights": "int8", "check": False}, {"dims": {"N": 1}}):
        with refused(Code.DAMAGED):
            derive(registry, **steps)
    assert [manifest.name for manifest in registry.list()] == ["m"]


def test_the_commands_print_the_record(registry, tmp_path):
    digest = add(registry, dense()).manifest.digest
    np.savez(tmp_path / "in.npz", **X)
    command = ["derive", "m", "--name", "v", "--weights", "int8", "--rename", "x=in", "--inputs", "in.npz"]
    first, again = run_cli(tmp_path, *command, "--tag", "a=b"), run_cli(tmp_path, *command, "--json")
    [row] = rows_of(again.stdout)
    assert (row["status"], row["version"], row["variant"]["parent"]["digest"]) == ("unchanged", 1, digest)
    assert first.stdout.startswith("published  v@1\n")
    assert "65.6 kB -> 17.9 kB" in first.stdout
    facts = [
        "m@1",
        digest[:16],
        "--rename x=in --weights int8",
        f"{row['variant']['error']:.3g} on given inputs",
    ]
    for text in (
        first.stdout,
        *(printed(registry, *c) for c in (["show", "v"], ["log", "v"], ["diff", "m", "v"])),
    ):
        assert [fact for fact in facts if fact not in text] == []
    shown = json.loads(printed(registry, "show", "v", "--json"))
    assert shown["provenance"]["variant"] == row["variant"]
    schema = json.loads((ROOT / "docs/schemas/manifest.schema.json").read_text())
    jsonschema.validate(row["variant"], {"$defs": schema["$defs"], "$ref": "#/$defs/Variant"})
    checked = printed(
        registry, "check", "v", "--against", "m", "--inputs", tmp_path / "in.npz", "--tolerance", 0.05
    )
    assert f"v@1 agrees with m@1 in 1 run: its error is {row['variant']['error']:.3g}" in checked


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--weights", "int8"], 2, "--name"),
        (["--name", "m", "--weights", "int8"], 2, "a name of its own"),
        (["--name", "v", "--part", "a.onnx", "--dim", "N=1"], 1, "failed     m: m@1 has no part"),
        (["--name", "v", "--rename", "x"], 2, "OLD=NEW"),
        (["--name", "v", "--weights", "int8", "--max-error", "1e-6"], 1, "[inaccurate]"),
    ],
)
def test_the_command_fails(registry, tmp_path, arguments, status, text):
    add(registry, dense())
    done = run_cli(tmp_path, "derive", "m", *arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert text in done.stderr
    assert debris(registry.path) == []


@pytest.fixture
def bundle(tmp_path):
    """Two parts share a data file, and one has nothing to convert."""
    folder = tmp_path / "bundle"
    save(dense(0), folder / "encoder.onnx")
    save(dense(1, "h"), folder / "onnx/decoder.onnx", "weights.bin")
    save(dense(2, "h"), folder / "onnx/other.onnx", "weights.bin")
    save(model("g (float[K] x) => (float[K] y) { y = Relu(x) }"), folder / "relu.onnx")
    (folder / "tokenizer.json").write_text("{}")
    return folder


async def test_a_bundle(registry, bundle, tmp_path):
    before, feeds = tree(bundle), {"encoder": X, "onnx/decoder": {"h": X["x"]}, "onnx/other": {"h": X["x"]}}
    async with ingest.Pipeline(registry, jobs=2) as pipeline:
        await pipeline.add(bundle, "b", bundle=True)
        whole = await pipeline.derive("b", "whole", weights="int8", inputs=[X, {"h": X["x"]}])
        await pipeline.derive("b", "one", part="onnx/decoder.onnx", weights="int4")
        await pipeline.derive("b", "named", rename={"h": "hidden"}, dims={"K": 4})
        with refused(Code.NOT_FOUND, "no part 'x.onnx'"):
            await pipeline.derive("b", "none", part="x.onnx", weights="int4")
        with refused(Code.INVALID_OPTION, "would change nothing"):
            await pipeline.derive("b", "none", part="relu.onnx", weights="int4")
    for name in ("whole", "one", "named"):
        registry.open(name).export(tmp_path / name, original=True)

    def errors(name):
        return [error(bundle / f"{p}.onnx", tmp_path / name / f"{p}.onnx", feed) for p, feed in feeds.items()]

    def same(name):
        return {path for path, content in tree(tmp_path / name).items() if before.get(path) == content}

    assert max(errors("whole")) == pytest.approx(whole.variant.error, rel=1e-3)
    assert (tree(tmp_path / "whole").keys(), same("whole")) == (
        before.keys(),
        {"relu.onnx", "tokenizer.json"},
    )
    assert [found > 0 for found in errors("one")] == [False, True, False]
    assert same("one") == before.keys() - {"onnx/decoder.onnx"}
    assert same("named") == {"encoder.onnx", "onnx/weights.bin", "tokenizer.json"}
    report = registry.open("named").check(against=registry.open("b"))
    assert (report.passed, report.error, len(report.parts)) == (True, 0, 4)


async def test_the_parts_of_a_bundle_are_told_apart(registry, bundle):
    text = "g (float[N, 128] x) => (int64[N, 1] y) { p = MatMul(x, w) y = ArgMax<axis=1>(p) }"
    async with ingest.Pipeline(registry, jobs=1) as pipeline:
        await pipeline.add(bundle, "b", bundle=True)
        await pipeline.derive("b", "first", part="encoder.onnx", rename={"y": "z"})
        await pipeline.derive("first", "second", part="onnx/decoder.onnx", rename={"h": "z"})
        save(model(text, w=normal(128, 128)), bundle / "labels.onnx")
        await pipeline.add(bundle, "more", bundle=True, options=ingest.Options(dims={"K": 5}))
        record = (await pipeline.derive("more", "v", weights="int8")).variant
    assert registry.open("second").check(against=registry.open("b"))
    assert 0 < record.error < 0.02
    assert record.note.startswith("on generated inputs; not measured in labels.onnx")
    assert registry.open("v").manifest.parts["relu.onnx"].inputs[0].type == "float32[5]"
    for first, second in (("b", "more"), ("more", "b")):
        report = registry.open(first).check(against=registry.open(second))
        assert [path for path, part in report.parts.items() if not part] == ["labels.onnx"]


async def test_through_a_service(tmp_path):
    local = ingest.Registry(tmp_path / "local")
    add(local, dense())
    record = derive(local, weights="int8", inputs=X).variant
    with serving(tmp_path) as served:
        served.publish("m", dense())
        remote = ingest.Registry(str(served.base_url))
        remote.tag("m", {"team": "search"})
        async with ingest.Pipeline(remote, jobs=1) as pipeline:
            result = await pipeline.derive("m", "v", weights="int8", inputs=X, aliases=["prod"])
            with refused(Code.INVALID_OPTION, "^m@1: there is no input dim 'Q'"):
                await pipeline.derive("m", "v", dims={"Q": 1})
        assert (result.digest, result.variant) == (local.open("v").manifest.digest, record)
        assert remote.open("v@prod").tags == {"team": "search"}
        assert local.copy("v", remote, name="copied").manifest.provenance.variant == record

        route = model_url("m", "derive")
        np.savez(tmp_path / "in.npz", **X)
        body = {
            "name": "v",
            "weights": "int8",
            "inputs": [base64.b64encode((tmp_path / "in.npz").read_bytes()).decode()],
        }
        job = served.outcome(served.post(route, json=body))
        assert (job["status"], job["kind"], job["variant"]["error"]) == ("unchanged", "variant", record.error)
        assert refusal(served.post(route, json={"name": "v"})) == (400, "invalid-option")
        assert refusal(served.post(route, json={"name": "v", "weight": "int8"})) == (400, "invalid-request")
        assert refusal(served.post(model_url("none", "derive"), json=body)) == (404, "unknown-model")


@pytest.mark.slow
def test_on_a_cluster(registry, tmp_path):
    add(registry, dense())
    done = run_cli(
        tmp_path, "derive", "m", "--name", "v", "--weights", "int8", "--json", ONNX_INGEST_SCHEDULER="local"
    )
    assert rows_of(done.stdout)[0]["variant"]["parent"]["name"] == "m"
