"""Refs by digest, and rolling an alias back."""

import json

import pytest

import ingest
from ingest.registry.format.records import Tombstone
from tests.support.commands import invoke_cli
from tests.support.registries import add, layers, original, refused
from tests.support.serving import model_url, refusal


def test_a_digest_names_its_version_everywhere(pair, tmp_path):
    registry, direct = pair
    first, second = (add(direct, layers(seed)).manifest.digest for seed in (1, 2))
    for digits in (first, first[:12], first[:20].upper()):
        assert registry.open(f"m@blake3:{digits}").version == 1
    ref = f"m@blake3:{first}"
    assert registry.alias(ref, "prod").version == 1
    assert registry.tag(ref, {"a": "b"}) == registry.open("m@1").tags == {"a": "b"}
    assert registry.diff(ref, f"m@blake3:{second}") == registry.diff("m@1", "m@2") != []
    registry.copy(ref, other := ingest.Registry(tmp_path / "other"))
    assert original(other, ref) == layers(1).SerializeToString()
    assert registry.remove(f"m@blake3:{second[:12]}") == ["m@2"]
    with refused("unknown-model", "m@2 has been removed"):
        registry.open(f"m@blake3:{second}")
    with refused("unknown-model", "there is no version m@blake3:0+: the latest version is m@1"):
        registry.open(f"m@blake3:{'0' * 12}")


def test_routes_and_commands_take_a_digest(served, tmp_path):
    digest = served.publish("a/b", layers(1))["digest"]
    served.publish("a/b", layers(2))
    ref = f"a/b@blake3:{digest[:12]}"
    assert served.get(model_url(ref)).json()["version"] == 1
    assert served.get(f"/v1/models/{ref}/-/original").content == layers(1).SerializeToString()
    assert served.get(model_url("a/b", "diff"), params={"base": ref}).json() != []
    assert served.get("/v1/search", params={"q": ref}).json()["matches"][0]["found"]["version"] == 1
    assert refusal(served.get(model_url("a/b@blake3:xyz"))) == (400, "invalid-name")
    row = json.loads(
        invoke_cli("export", ref, tmp_path / "o.onnx", "--json", "--registry", served.registry).stdout
    )
    assert (row["version"], row["digest"]) == (1, digest)


@pytest.mark.parametrize("digits", ["", "0" * 11, "0" * 65, "g" * 12, "0" * 12 + "\n", "null"])
def test_a_malformed_digest_is_refused(registry, digits):
    add(registry, layers(1))
    with refused("invalid-name", "12 to 64 hexadecimal digits"):
        registry.open(f"m@blake3:{digits}")


def test_a_content_that_came_back_is_no_ambiguity_except_to_remove(registry):
    digest, *_ = (add(registry, layers(seed)).manifest.digest for seed in (1, 2, 1))
    assert {registry.open(f"m@blake3:{digits}").version for digits in (digest, digest[:12])} == {3}
    with refused("invalid-name", "the versions 1, 3"):
        registry.remove(f"m@blake3:{digest}")
    registry.remove("m@3")
    assert registry.open(f"m@blake3:{digest}").version == 1


def test_a_prefix_of_two_digests_is_an_error_even_if_one_was_removed(registry):
    digest, _ = (add(registry, layers(seed)).manifest.digest for seed in (1, 2))
    registry.repository.history("m").bury(2, Tombstone("m", 2, digest[:12].ljust(64, "0")))
    with refused("invalid-name", "ambiguous.* m@2 .* m@1 "):
        registry.open(f"m@blake3:{digest[:12]}")
    assert registry.open(f"m@blake3:{digest}").version == 1


def test_a_damaged_version_may_be_the_one_that_is_not_found(registry):
    first, second = (add(registry, layers(seed)).manifest.digest for seed in (1, 2))
    (registry.path / "models/m/2").write_bytes(b"noise")
    assert registry.open(f"m@blake3:{first[:12]}").version == 1
    with refused("damaged", "m@2"):
        registry.open(f"m@blake3:{second}")


def test_a_rollback_undoes_the_last_change_of_its_alias(pair):
    registry, direct = pair
    for seed in range(3):
        add(direct, layers(seed))
    with refused("unknown-model", "there is no alias m@prod"):
        registry.rollback("m", "prod")
    registry.alias("m@1", "prod")
    with refused("unknown-model", "at no version before"):
        registry.rollback("m", "prod")
    registry.alias("m@3", "prod")
    registry.alias("m@2", "other")
    assert registry.rollback("m", "prod", expect=3).version == 1
    with refused("alias-moved"):  # as a retry
        registry.rollback("m", "prod", expect=3)
    assert registry.rollback("m", "prod").version == 3
    registry.unalias("m", "prod")
    assert registry.rollback("m", "prod", expect=0).version == 3
    registry.alias("m@2", "prod")
    registry.remove("m@3")
    with refused("unknown-model", "was at m@3 before, which has been removed"):
        registry.rollback("m", "prod")
    assert registry.aliases("m") == {"other": 2, "prod": 2}


def test_a_rollback_loses_to_a_promotion_that_comes_between(registry, monkeypatch):
    for seed in range(3):
        registry.alias(add(registry, layers(seed)).manifest.ref, "prod")
    read = registry.labels
    monkeypatch.setattr(registry, "labels", lambda name: (read(name), registry.alias("m@1", "prod"))[0])
    with refused("alias-moved"):
        registry.rollback("m", "prod")
    assert registry.aliases("m") == {"prod": 1}


def test_the_command_rolls_back(registry):
    def alias(*words):
        return invoke_cli("alias", *words, "--registry", registry.path)

    for seed in range(2):
        registry.alias(add(registry, layers(seed)).manifest.ref, "prod")
    assert "alias-moved" in alias("m", "prod", "--rollback", "--expect", 1).stderr
    for wrong in (["m"], ["m@1", "prod"], ["m", "prod", "other"], ["m", "prod", "--delete"]):
        assert alias(*wrong, "--rollback").exit_code == 2
    assert alias("m", "prod", "--rollback", "--expect", 2).stdout == "m@prod -> m@1\n"


@pytest.mark.parametrize(
    ("digits", "code"), [("0123456789ab", "invalid-name"), ("abcdef012345", "unknown-model")]
)
def test_a_bare_digest_gets_a_hint(registry, digits, code):
    add(registry, layers(1))
    with refused(code, f"write m@blake3:{digits}"):
        registry.open(f"m@{digits}")
