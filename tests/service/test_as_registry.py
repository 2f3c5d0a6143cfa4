"""What a folder guarantees of aliases and damage holds through a service too."""

import pytest

import ingest
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.registries import add, chunk_file, flip, layers, original, refused, save
from tests.support.running import run_cli
from tests.support.serving import model_url, refusal, serving


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    variables = {"ONNX_INGEST_POLICY_KEEP_SIGNATURE": "true"}
    with serving(tmp_path_factory.mktemp("service"), variables=variables) as served:
        yield served


@pytest.fixture
def direct(served):
    return ingest.Registry(served.registry)


def test_keep_signature_guards_an_alias_on_every_route(served, direct, tmp_path):
    def pushed(proto):
        path = save(proto, tmp_path / "kept.onnx")
        return run_cli(tmp_path, "add", path, "--alias", "prod", "--registry", served.url).returncode

    direct.alias(add(direct, layers(1), "kept").manifest.ref, "prod")
    add(direct, breaking := layers(1, side=8), "kept")
    add(other := ingest.Registry(tmp_path / "other"), breaking, "kept")
    assert refusal(served.put(model_url("kept", "aliases/prod")))[1] == "policy"
    assert pushed(breaking) == 1
    with refused("policy", "since kept@1"):
        other.copy("kept", served.url, aliases="prod")
    assert direct.aliases("kept") == {"prod": 1}
    assert (pushed(layers(2)), direct.aliases("kept")) == (0, {"prod": 3})


def test_a_loss_is_damage_to_clients_and_on_the_routes(served, direct):
    for seed in (1, 2):
        add(direct, layers(seed), "lossy")
    (direct.path / "models/lossy/2").unlink()
    with refused("damaged", "lossy@2"):
        ingest.Registry(served.url).open("lossy")
    for resource in ("original", "log"):
        assert refusal(served.get(model_url("lossy", resource))) == (500, "damaged")
    assert len(served.get(model_url("lossy", "log"), params={"skip_damage": True}).json()) == 1
    assert ["lossy@2" in each["message"] for each in served.get("/v1/models").json()["errors"]] == [True]
    assert ingest.Registry(served.url).remove("lossy@2") == ["lossy@2"]
    assert ingest.Registry(served.url).open("lossy").version == 1


def test_a_clients_receipt_does_not_vouch_for_an_overwritten_tensor(served, direct, tmp_path):
    path = save(layers(77), tmp_path / "healed.onnx")
    for is_again in (False, True):
        if is_again:
            flip(chunk_file(direct, "healed"), 9)
        assert run_cli(tmp_path, "add", path, "--registry", served.url).returncode == 0
    assert original(direct, "healed@1") == path.read_bytes()
