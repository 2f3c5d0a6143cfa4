"""Finds the copies, the variants and the fine-tunes of a version, and the models with its graph."""

from collections import defaultdict
from functools import partial
from typing import Literal, TypedDict, get_args

from ingest.registry.catalogue.catalogue import Catalogue, ListedVersion, attempt
from ingest.registry.catalogue.fingerprints import Fingerprints
from ingest.registry.catalogue.kinship import Weights, equal_or_tuned_weights, equal_weights, is_most
from ingest.registry.contents import Contents
from ingest.registry.model import Model

Relation = Literal["copy", "variant", "fine-tune", "same-graph"]

_MOST_TIMES_LARGER = 20


class Relative(TypedDict):
    """A version that is related to the one that was asked about."""

    name: str
    version: int
    relation: Relation
    share: float
    """The part of the weights' bytes that it has too, as they are or tuned."""


def related(catalogue: Catalogue, version: Contents) -> list[Relative]:
    """Among all versions of all models, the closest first."""
    entries, manifest = catalogue.every_version(), version.record.manifest
    own = next(
        (e for e in entries if (e.summary.name, e.summary.version) == (manifest.name, manifest.version)), None
    )
    if own is None:  # it has just been removed, or its damage has been reported
        version.history.check_live(manifest.version)
        return []
    family, others = _family(manifest.digest, entries), [entry for entry in entries if entry is not own]
    alike = [entry for entry in others if entry.summary.operators == own.summary.operators]
    judge = _Judge(version, own, family, _fingerprints(catalogue, [own, *alike] if alike else []))
    candidates = catalogue.records([entry for entry in others if judge.may_be_related(entry)])
    versions = ((entry, catalogue.contents(entry, record)) for entry, record in candidates)
    outcomes = catalogue.repository.storage.map(partial(attempt, judge.relative), versions)
    rows = [row for outcome in outcomes if (row := catalogue.reported(outcome))]
    return sorted(rows, key=lambda row: (get_args(Relation).index(row["relation"]), -row["share"]))


def _family(digest: str, entries: list[ListedVersion]) -> set[str]:
    """The digests that a chain of `derive`, in either direction, joins to this one."""
    links = defaultdict[str, set[str]](set)
    for summary in (entry.summary for entry in entries):
        if summary.parent_digest:
            links[summary.digest].add(summary.parent_digest)
            links[summary.parent_digest].add(summary.digest)
    family, waiting = {digest}, [digest]
    while waiting:
        waiting += (new := links[waiting.pop()] - family)
        family |= new
    return family


def _fingerprints(catalogue: Catalogue, entries: list[ListedVersion]) -> dict[ListedVersion, Fingerprints]:
    def work_out(entry: ListedVersion) -> Fingerprints:
        return Fingerprints.of(Model(catalogue.opened(entry)))

    found = catalogue.known("fingerprints", Fingerprints, [e.slot for e in entries], entries, work_out)
    return {
        entry: each
        for entry, outcome in zip(entries, found, strict=True)
        if (each := catalogue.reported(outcome))
    }


class _Judge:
    """Tells how other versions are related to one."""

    def __init__(
        self,
        version: Contents,
        entry: ListedVersion,
        family: set[str],
        fingerprints: dict[ListedVersion, Fingerprints],
    ) -> None:
        self._version, self._summary = version, entry.summary
        self._family = family
        self._fingerprints, self._own = fingerprints, fingerprints.get(entry)
        self._weights = Weights(version, entry.summary.weight_bytes)

    def may_be_related(self, entry: ListedVersion) -> bool:
        """By its summary, which saves opening most versions."""
        less, more = sorted((self._summary.weight_bytes, entry.summary.weight_bytes))
        return (
            entry.summary.digest in self._family
            or more <= _MOST_TIMES_LARGER * less
            or entry in self._fingerprints
        )

    def relative(self, version: tuple[ListedVersion, Contents]) -> Relative | None:
        if (found := self._relation(*version)) is None:
            return None
        summary, (relation, share) = version[0].summary, found
        return Relative(name=summary.name, version=summary.version, relation=relation, share=round(share, 3))

    def _relation(self, entry: ListedVersion, other: Contents) -> tuple[Relation, float] | None:
        own, theirs = self._own, self._fingerprints.get(entry)
        both = self._weights, Weights(other, entry.summary.weight_bytes)
        if entry.summary.digest == self._summary.digest:
            return "copy", 1.0
        if entry.summary.digest in self._family:
            return "variant", self._weights.share(equal_weights(*both))
        own_files, other_files = _files(self._version), _files(other)
        if (own and own == theirs) or (own_files and own_files <= other_files):
            return "copy", 1.0
        if other_files and other_files <= own_files:  # it is a part of this bundle
            return "copy", self._weights.share(equal_weights(*both))
        is_same_graph = bool(own and theirs and own.graph == theirs.graph)
        common = equal_or_tuned_weights(*both, is_same_graph=is_same_graph)
        if not is_most(common, *both):
            return ("same-graph", self._weights.share(common)) if is_same_graph else None
        # Equal counts of parameters show that no small tensor, such as a new head, has been added.
        is_untouched = both[0].each == both[1].each and entry.summary.parameters == self._summary.parameters
        return "variant" if is_untouched and not is_same_graph else "fine-tune", self._weights.share(common)


def _files(version: Contents) -> set[str]:
    return {file.digest for file in version.record.manifest.files}
