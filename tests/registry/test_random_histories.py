"""Random histories in which one object is harmed: each read gives the right version's bytes, or `damaged`."""

import itertools
import os
import random
import re
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

import ingest
from ingest.errors import tolerating
from ingest.registry.format.labels import NewLabels
from tests.support.buckets import new_url, s3_variables
from tests.support.models import model
from tests.support.registries import add, original

pytestmark = pytest.mark.slow

NAMES, ALIASES, STEPS = ("a", "b"), ("prod", "staging"), 20
SIDE, BIASES = 260, 9
DAMAGED = ingest.Code.DAMAGED
KINDS = {
    "chunk": r"values/.*\d",
    "metadata": r"values/.*json",
    "delta": r"deltas/.*",
    "version": r"models/.*/\d+",
    "labels": r"models/.*json",
    "other": r"(?!values|deltas|models).*",
}
HARMS = [*itertools.product(KINDS, ["flipped", "emptied", "lost"])]


@cache
def weights_of(tune):
    """One shared matrix, one that makes a small delta, and enough vectors for a pack."""
    base, own = np.random.default_rng(0), np.random.default_rng(tune + 1)
    shared, tuned = base.standard_normal((2, SIDE, SIDE), np.float32)
    biases = {f"b{i}": own.standard_normal(SIDE, np.float32) for i in range(BIASES)}
    return {"shared": shared, "tuned": tuned + (own.random(tuned.shape) < 0.01).astype(np.float32), **biases}


@cache
def proto_of(tune):
    sums = " ".join(f"s{i + 1} = Add(s{i}, b{i})" for i in range(BIASES))
    nodes = f"h = MatMul(x, shared) s0 = MatMul(h, tuned) {sums}"
    return model(f"g (float[1, {SIDE}] x) => (float[1, {SIDE}] s{BIASES}) {{ {nodes} }}", **weights_of(tune))


def by_original(opened, tune):
    assert opened.files["model.onnx"].read_bytes() == proto_of(tune).SerializeToString()


def by_range(opened, tune):
    assert opened.files["model.onnx"].read(1000, 500_000) == proto_of(tune).SerializeToString()[1000:501_000]


def by_numpy(opened, tune):
    for name, expected in weights_of(tune).items():
        assert np.array_equal(opened.tensors[name].numpy(), expected)


def by_zarr(opened, tune):
    group = opened.zarr()
    for name in ("shared", "tuned", "b0"):
        assert np.array_equal(group[name][:], weights_of(tune)[name])


def by_session(opened, tune):
    shared, tuned, *biases = weights_of(tune).values()
    [y] = opened.session().run(None, {"x": (x := np.ones((1, SIDE), np.float32))})
    np.testing.assert_allclose(y, x @ shared @ tuned + sum(biases), atol=2e-3, rtol=1e-5)


READERS = by_original, by_range, by_numpy, by_zarr, by_session


class Story:
    """A registry and its backup, beside a plain account of what the registry should hold."""

    def __init__(self, seed, places, caches):
        self.rng, self.places, self.caches = random.Random(seed), places, caches
        self.tunes = defaultdict(dict)
        """By name and number, removed versions too."""
        self.live, self.aliases = defaultdict(set), defaultdict(dict)
        self.harmed = None

    def fresh(self, place="registry"):
        """A handle with an empty cache, which could otherwise hide the harm."""
        return ingest.Registry(self.places[place], cache_dir=self.caches / f"{self.rng.getrandbits(64):x}")

    def some_version(self):
        name = self.rng.choice([name for name in NAMES if self.live[name]])
        return name, self.rng.choice(sorted(self.live[name]))

    def published(self, name, tune, outcome, aliases):
        number = outcome.manifest.version
        if outcome.status == "unchanged":
            assert (number, self.tunes[name][number]) == (max(self.live[name]), tune)
        else:
            assert number == len(self.tunes[name]) + 1
        self.tunes[name][number] = tune
        self.live[name].add(number)
        self.aliases[name] |= dict.fromkeys(aliases, number)
        assert original(self.fresh(), f"{name}@{number}") == proto_of(tune).SerializeToString()

    def removed(self, ref):
        name, number = ref.split("@")
        self.live[name].remove(int(number))
        self.aliases[name] = {alias: at for alias, at in self.aliases[name].items() if at != int(number)}

    def add(self):
        name, tune, aliases = self.rng.choice(NAMES), self.rng.randrange(5), ALIASES[: self.rng.randrange(2)]
        labels, compress = NewLabels(aliases), self.rng.random() < 0.3
        outcome = add(self.fresh(), proto_of(tune), name, labels=labels, compress=compress)
        self.must_work(self.published, name, tune, outcome, aliases)

    def copy(self):
        (source, number), name = self.some_version(), self.rng.choice(NAMES)
        outcome = self.fresh().copy(f"{source}@{number}", self.fresh(), name=name)
        self.must_work(self.published, name, self.tunes[source][number], outcome, ())

    def alias(self):
        (name, number), alias = self.some_version(), self.rng.choice(ALIASES)
        self.fresh().alias(f"{name}@{number}", alias)
        self.aliases[name][alias] = number

    def rm(self):
        name, number = self.some_version()
        if sum(map(len, self.live.values())) > 1 and number not in self.aliases[name].values():
            self.removed(*self.fresh().remove(f"{name}@{number}"))

    def prune(self):
        name, _ = self.some_version()
        expected = sorted(self.live[name] - {max(self.live[name]), *self.aliases[name].values()})
        assert self.fresh().prune(name, keep=1, on_removed=self.removed) == [f"{name}@{n}" for n in expected]

    def compact(self):
        self.fresh(self.rng.choice(self.existing())).compact()

    def gc(self):
        self.fresh(self.rng.choice(self.existing())).gc()

    def mirror(self):
        """The backup is never left without a sound version of a model that still has one."""
        had = [name for name in NAMES if self.live[name] and self.has_sound_backup(name)]
        steps = self.fresh().mirror(self.fresh("backup"), on_step=lambda step: None)
        assert {step.error.code for step in steps if step.error} <= ({DAMAGED} if self.harmed else set())
        assert all(map(self.has_sound_backup, had))
        if not any(step.error for step in steps):
            self.read_all("backup")

    def has_sound_backup(self, name):
        for number in self.tunes[name] if "backup" in self.existing() else ():
            with tolerating(DAMAGED, ingest.Code.UNKNOWN_MODEL):
                by_original(self.fresh("backup").open(f"{name}@{number}"), self.tunes[name][number])
                return True
        return False

    def existing(self):
        return [place for place in self.places if not self.fresh(place).repository.storage.is_unused()]

    def must_work(self, action, *arguments):
        try:
            action(*arguments)
        except ingest.IngestError as error:
            pytest.fail(f"{error.code}: {error.message} after {self.harmed}")

    def may_find_damage(self, action, *arguments):
        try:
            action(*arguments)
        except ingest.IngestError as error:
            assert (error.code, bool(self.harmed)) == (DAMAGED, True), (error.message, self.harmed)

    def harm(self, kind, how):
        """Mostly an object of a latest version, since that is what the next steps rely on."""
        registry = self.fresh(self.rng.choice([*["registry"] * 3, *self.existing()]))
        storage = registry.repository.storage
        if "deltas" in kind:
            registry.compact()
        keys = sorted(key for key, size in storage.walk("") if size)
        keys = [key for key in keys if re.fullmatch(kind, key)] or keys
        latest = [registry.repository.history(each.name).latest() for each in registry.list()]
        wanted = [part for each in latest for part in (*each.holds, each.manifest.ref.replace("@", "/"))]
        key = self.rng.choice(keys + 9 * [key for key in keys if any(part in key for part in wanted)])
        content = bytearray(storage.get(key))
        content[self.rng.randrange(len(content))] ^= 0x40
        storage.delete(key) if how == "lost" else storage.put(key, bytes(content) * (how == "flipped"))
        self.harmed = storage.url, key, how

    def read(self, place, ref, name, number, reader):
        opened = self.fresh(place).open(ref)
        assert opened.version == number, (ref, self.harmed)
        reader(opened, self.tunes[name][number])

    def read_listing(self, place):
        listed = [(each.name, each.version) for each in self.fresh(place).list()]
        assert listed == [(name, max(self.live[name])) for name in NAMES if self.live[name]], self.harmed

    def read_aliases(self, place, name):
        assert self.fresh(place).aliases(name) == self.aliases[name], self.harmed

    def read_all(self, place="registry", *, every_way=False):
        self.may_find_damage(self.read_listing, place)
        for name in (name for name in NAMES if self.live[name]):
            self.may_find_damage(self.read_aliases, place, name)
            numbers = {**{number: number for number in self.live[name]}, **self.aliases[name]}
            refs = {name: max(self.live[name])} | {f"{name}@{key}": at for key, at in numbers.items()}
            for ref, number in refs.items():
                for reader in READERS if every_way and ref == name else [self.rng.choice(READERS)]:
                    self.may_find_damage(self.read, place, ref, name, number, reader)

    def recover(self):
        """With the manual's remedies: restore, and accept the loss of what the backup lacks."""
        url, key, _ = self.harmed
        if key == "registry.json":
            ingest.Registry(url).repository.storage.put(key, b'{"format": 2}')
        steps = []
        if "backup" in self.existing():
            steps = self.fresh().restore(self.fresh("backup"), on_step=lambda step: None)
        for name in NAMES:
            with tolerating(ingest.Code.INVALID_OPTION, ingest.Code.UNKNOWN_MODEL):  # nothing is lost
                self.fresh().reset_labels(name)
                self.aliases[name] = self.fresh().labels(name).aliases
        for ref in {ref for problem in self.fresh().verify().problems for ref in problem.versions}:
            name, number = ref.split("@")
            for alias in self.fresh().labels(name).aliases_of(int(number)):
                self.fresh().unalias(name, alias)
            self.live[name].add(int(number))  # a lost tombstone is a lost version too
            with tolerating(ingest.Code.UNKNOWN_MODEL):
                self.fresh().remove(ref)
            self.removed(ref)
        for step in steps:  # a removal that the backup had not seen is undone with its lost tombstone
            if step.status in ("copied", "healed"):
                self.live[step.name].add(step.version)
        self.fresh().mirror(self.fresh("backup"))
        self.fresh("backup").restore(self.fresh())
        self.harmed = None


def tell(seed, kind, how, places, caches):
    story = Story(f"{seed} {kind} {how}", places, caches)
    kinds = [*[story.add] * 4, story.copy, story.alias, story.rm, story.prune, story.compact, story.gc]
    harm_at = story.rng.randrange(STEPS // 3, STEPS - 4)
    story.add()
    for step in range(STEPS):
        if step == harm_at - 3:
            story.mirror()
        if step == harm_at:
            story.harm(KINDS[kind], how)
            story.read_all(every_way=True)
            if story.rng.random() < 0.7:  # the order in which a backup could lose its last sound version
                story.may_find_damage(story.prune)
                story.may_find_damage(story.mirror)
        story.may_find_damage(story.rng.choice([*kinds, story.mirror, story.mirror]))
    story.read_all()
    story.recover()
    for place in places:
        story.fresh(place).gc()
        assert story.fresh(place).verify().problems == []
        story.read_all(place)


SEEDS = range(int(os.environ.get("HISTORY_SEEDS", "1")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("kind", "how"), HARMS)
def test_in_a_folder(seed, kind, how, tmp_path):
    tell(seed, kind, how, {place: tmp_path / place for place in ("registry", "backup")}, tmp_path)


@pytest.mark.parametrize(
    ("seed", "kind", "how"), [(seed, *harm) for seed in SEEDS for harm in HARMS[seed % 2 :: 2]]
)
def test_in_a_bucket(seed, kind, how, tmp_path, s3_server, monkeypatch):
    for name, value in s3_variables(s3_server).items():
        monkeypatch.setenv(name, value)
    tell(seed, kind, how, {"registry": new_url(), "backup": new_url()}, tmp_path)
