"""The one commit, over a storage that lets a rival in or fails at an exact step."""

import pytest

import ingest
from ingest.job.tasks import draft_job
from ingest.processes.host import Host
from ingest.registry.commit import commit
from ingest.registry.format.labels import NewLabels
from tests.support.injection import failing, injected
from tests.support.registries import add, job_for, layers, original, refused, sources

PROD = NewLabels(("prod",), {"stage": "final"}, "tester")


def committed(registry, *models):
    """Each model is a name and a ModelProto. All go into one commit."""
    registry.create()
    with registry.repository.lease() as lease:
        drafts = [draft_job(job_for(registry, proto, name), lease.id, Host()) for name, proto in models]
        return commit(registry.repository, drafts)


def test_the_drafts_of_one_model_are_numbered_in_their_order(anywhere):
    outcomes = committed(anywhere, ("a", layers(1)), ("b", layers(1)), ("a", layers(2)), ("a", layers(2)))
    assert [(each.manifest.ref, each.status) for each in outcomes] == [
        ("a@1", "published"),
        ("b@1", "published"),
        ("a@2", "published"),
        ("a@2", "unchanged"),
    ]
    assert original(anywhere, "a@2") == layers(2).SerializeToString()


@pytest.mark.parametrize(("rival", "ref", "status"), [(1, "m@1", "unchanged"), (2, "m@2", "published")])
def test_a_rival_takes_the_number(anywhere, rival, ref, status):
    racing = injected(anywhere).before("put_all_if_absent", lambda: add(anywhere, layers(rival)))
    outcome = add(racing, layers(1), labels=PROD)
    assert (outcome.manifest.ref, outcome.status) == (ref, status)
    assert original(anywhere, "m@prod") == layers(1).SerializeToString()
    assert original(anywhere, "m@1") == layers(rival).SerializeToString()


@pytest.mark.parametrize("way", ["add", "rebuild", "copy"])
def test_every_way_in_holds_the_loser_of_a_race_against_the_winner(anywhere, tmp_path, way):
    policy, other = ingest.Policy(keep_signature=True), ingest.Registry(tmp_path / "other")
    add(anywhere, layers(1))
    add(other, layers(2))
    racing = injected(anywhere).before("put_all_if_absent", lambda: add(anywhere, layers(1, 2)))
    with refused("policy", "'x2' is gone since m@2"):
        if way == "add":
            add(racing, layers(2), policy=policy)
        elif way == "rebuild":
            racing.rebuild("m", ingest.Options(disable=("linear",)), policy=policy)
        else:
            other.copy("m", racing, policy=policy)
    assert list(sources(anywhere)) == ["m@1", "m@2"]


def test_a_model_that_cannot_be_read_fails_alone(anywhere):
    faulty = injected(anywhere).always_before("names", failing("unreadable"), "models/b")
    faulty.create()
    with anywhere.repository.lease() as lease:
        drafts = [draft_job(job_for(anywhere, layers(1), name), lease.id, Host()) for name in "abc"]
        first, second, third = commit(faulty.repository, drafts)
    assert (first.status, second.code, third.status) == ("published", "unreadable", "published")


def test_a_put_that_fails_leaves_no_version_and_no_label(anywhere):
    with refused("disk-full"):
        add(injected(anywhere).before("put_all_if_absent", failing("disk-full")), layers(1), labels=PROD)
    assert (sources(anywhere), anywhere.labels("m").aliases) == ({}, {})


def test_a_journal_that_cannot_be_written_fails_nothing(anywhere):
    outcome = add(injected(anywhere).always_before("put", failing("unwritable"), "journal/"), layers(1))
    assert (outcome.status, anywhere.verify().ok) == ("published", True)


def test_labels_come_in_one_write_or_not_at_all(anywhere):
    faulty = injected(anywhere).before("put_if_unchanged", failing("unwritable"), "labels.json")
    with refused("unwritable", "m@1 is stored, but not labelled"):
        add(faulty, layers(1), labels=PROD)
    assert (anywhere.open("m").aliases, anywhere.open("m").tags) == ([], {})
    assert add(faulty, layers(1), labels=PROD).status == "unchanged"
    assert [(entry.action, entry.actor) for entry in anywhere.log("m")[1:]] == [
        ("tag", "tester"),
        ("alias", "tester"),
    ]


def test_a_version_that_is_removed_before_it_is_healed_is_followed_by_a_new_one(registry):
    add(registry, layers(1))
    (file := registry.path / "models/m/1").write_bytes(file.read_bytes()[:-9])
    racing = injected(registry).before("put_if_unchanged", lambda: registry.remove("m@1"), "models/m/1")
    assert add(racing, layers(1)).manifest.ref == "m@2"
    assert sources(registry) == {"m@2": layers(1).SerializeToString()}
