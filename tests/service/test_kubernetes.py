"""docker/kubernetes.yaml, as far as it can be tried without a cluster."""

import tomllib
from contextlib import ExitStack

import kubernetes_validate
import pytest
import yaml

import ingest
from tests.service.test_webhooks import SECRET, receiving
from tests.support.buckets import BUCKET, s3_server, s3_variables  # noqa: F401
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.registries import layers, refused, save
from tests.support.relay import relaying
from tests.support.running import ROOT, wait_until
from tests.support.serving import TOKEN, Served, serving

OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "docker/kubernetes.yaml").read_text())}
POD = OBJECTS["Deployment"]["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]


def test_the_objects_fit_their_schemas_and_each_other():
    for each in OBJECTS.values():
        kubernetes_validate.validate(each, "1.33", strict=True)
    selectors = [
        OBJECTS[kind]["spec"]["selector"]["matchLabels"] for kind in ("Deployment", "PodDisruptionBudget")
    ]
    assert [*selectors, OBJECTS["Service"]["spec"]["selector"]] == [POD["metadata"]["labels"]] * 3
    [port], [exposed] = CONTAINER["ports"], OBJECTS["Service"]["spec"]["ports"]
    assert (exposed["targetPort"], CONTAINER["args"][-2:]) == (
        port["name"],
        ["--port", str(port["containerPort"])],
    )


def test_the_cache_and_a_full_queue_fit_a_volume_that_is_not_the_nodes_disk():
    config = tomllib.loads(OBJECTS["ConfigMap"]["data"]["service.toml"])
    [scratch] = [volume for volume in POD["spec"]["volumes"] if volume["name"] == "scratch"]
    size = scratch["ephemeral"]["volumeClaimTemplate"]["spec"]["resources"]["requests"]["storage"]
    needed = config["cache_bytes"] + config["service"]["queue"] * config["service"]["upload_bytes"]
    assert int(size.removesuffix("Gi")) << 30 > needed
    assert "ephemeral-storage" not in CONTAINER["resources"]["requests"]


@pytest.mark.slow
async def test_two_replicas_serve_one_bucket(s3_server, tmp_path):  # noqa: F811
    def replica(folder):
        folder.mkdir()
        config = OBJECTS["ConfigMap"]["data"]["service.toml"].replace("my-models", BUCKET)
        hook = f'[[service.webhooks]]\nurl = "{receiver.url}"\nenv = "SECRET"'
        (folder / "service.toml").write_text(config.replace("/scratch", str(folder)) + hook)
        arguments = [argument.replace("/config", str(folder)) for argument in CONTAINER["args"][1:]]
        variables = {
            each["name"]: each["value"].replace("/scratch", str(folder)) for each in CONTAINER["env"]
        }
        variables |= {
            "CI_TOKEN": "ci",
            "INFERENCE_TOKEN": "inference",
            "SECRET": SECRET,
            **s3_variables(s3_server),
        }
        variables |= {"ONNX_INGEST_CACHE_DIR": "", "ONNX_INGEST_LEASE_SECONDS": "8"}
        return serving(
            folder, *arguments, "--host", "127.0.0.1", "--port", 0, token=TOKEN, variables=variables
        )

    with ExitStack() as stack:
        receiver = stack.enter_context(receiving())
        first, second = (stack.enter_context(replica(tmp_path / name)) for name in "ab")
        url = stack.enter_context(relaying(first.url, second.url)).url
        with Served(url, tmp_path) as kubelet:
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                assert kubelet.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
        ci, inference, admin = (ingest.Registry(url, token=token) for token in ("ci", "inference", TOKEN))
        async with ingest.Pipeline(ci, jobs=1) as pipeline:
            await pipeline.add(save(layers(1), tmp_path / "m.onnx"))
            wait_until(lambda: receiver.taken)
            first.process.kill()  # it has sent the webhooks so far
            await pipeline.add(save(layers(2), tmp_path / "m.onnx"))
            with refused("policy"):
                await pipeline.add(save(layers(1, 2), tmp_path / "m.onnx"))
        ci.alias("m", "prod", expect=0)
        with refused("alias-moved"):
            ci.alias("m@1", "prod", expect=0)
        assert admin.prune(keep=1) == ["m@1"]
        assert [entry.actor for entry in inference.log("m")] == ["ci", "ci", "ci", "admin"]
        assert inference.open("m@prod").files["model.onnx"].read_bytes() == layers(2).SerializeToString()
        wait_until(lambda: ("version.removed", "m", 1) in receiver.taken)
        assert len(set(receiver.taken)) == 4
