"""A registry, and all that can be asked of it."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ingest.errors import Code, IngestError
from ingest.options import Options, Policy
from ingest.registry import journal
from ingest.registry.accounts import account_of
from ingest.registry.catalog import Catalog
from ingest.registry.collection import Collection, collect
from ingest.registry.copying import copy_stored
from ingest.registry.exchanging import warm
from ingest.registry.history import History
from ingest.registry.labels import Labels, labelling_new
from ingest.registry.listing import listed
from ingest.registry.locations import open_catalog
from ingest.registry.log import LogEntry, whole_log
from ingest.registry.manifest import Manifest, Outcome
from ingest.registry.mirroring import MirrorStep, mirror
from ingest.registry.model import Model
from ingest.registry.names import check_alias, check_name, check_tag, parse_ref
from ingest.registry.policy import admit_stored, checked_policy
from ingest.registry.publishing import latest_if_sound
from ingest.registry.refs import candidates_of, contents_of, resolve, unknown
from ingest.registry.retention import Pruning
from ingest.registry.usage import Usage
from ingest.registry.verification import Verification, verify
from ingest.storage.leases import Staging
from ingest.storage.places import SERVICE_SCHEMES, scheme_of

if TYPE_CHECKING:
    from ingest.registry.compaction import Compaction
    from ingest.registry.difference import Change
    from ingest.registry.served import Served


class Registry:
    """Versioned models in a folder, a bucket or a service, which any number of processes may use at once.

    A `ref` is `name` for the latest version, `name@3` or `name@alias`. Reading never creates anything.
    Tensors that are not in a folder are read through a cache of at most `cache_bytes` in `cache_dir`.
    A service gets `token`, which is by default that of ONNX_INGEST_TOKEN.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        token: str | None = None,
    ) -> None:
        opened = open_catalog(path, cache_dir, cache_bytes, token)
        self._cache_dir, self._cache_bytes = opened.cache_dir, opened.cache_bytes
        self.catalog = opened.catalog
        self.scratch = opened.scratch
        """A local folder: the registry itself, or its place in the cache's folder."""
        self.url = self.catalog.storage.url
        self._token = token
        self.served = _served(self.catalog)
        """The way to change the registry, if it is a service's."""
        self._is_swept = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker opens a registry once for all its jobs."""
        return _reopened, (type(self), self.url, self._cache_dir, self._cache_bytes, self._token)

    @property
    def path(self) -> Path:
        """The registry's folder."""
        if (path := self.catalog.storage.path) is None:
            raise IngestError(Code.INVALID_URL, f"the registry {self.url} is no local folder")
        return path

    def create(self) -> None:
        """Make a missing or empty folder a registry. The first call also deletes what dead jobs left."""
        if self.served:
            self.check()
        else:
            self.catalog.prepare()
        if not self._is_swept:
            self.catalog.storage.leases.sweep()
            self._is_swept = True

    def check(self) -> None:
        """Raise unless this release can read the registry. An empty folder is one with no models."""
        self.catalog.check()

    def check_direct(self, what: str) -> None:
        """Raise if the registry is a service, which does not let a client do `what`."""
        if self.served:
            problem = f"{what} needs a folder or a bucket, and {self.url} is a service"
            raise IngestError(Code.INVALID_OPTION, f"{problem}: give it the registry that the service uses")

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        """A lease for one job, with a local folder for its files."""
        self.create()
        with self.catalog.storage.leases.take() as staging:
            yield staging

    def open(self, ref: str) -> Model:
        """The version that `ref` names now. Only its manifest is read."""
        return Model(contents_of(self.catalog, ref))

    def versions(self, name: str) -> builtins.list[Manifest]:
        """Every version of a model, oldest first."""
        history, _ = resolve(self.catalog, name)
        return [*filter(None, history.storage.map(history.manifest, history.numbers()))]

    def list(
        self,
        pattern: str | None = None,
        *,
        tags: Mapping[str, str | None] | None = None,
        operators: Iterable[str] = (),
        all_versions: bool = False,
        after: str = "",
        on_error: Callable[[IngestError], None] | None = None,
    ) -> Iterator[Manifest]:
        """The latest version of each model, by name, read only as the caller goes on.

        It must match the shell-style `pattern`, have all `tags` (None stands for any value), use all
        `operators`, and have a name that sorts `after` that one. With `on_error`, what cannot be
        read is reported there and passed over.
        """
        self.check()
        wanted = {operators} if isinstance(operators, str) else set(operators)
        for found in listed(self.catalog, pattern, after, tags or {}, all_versions=all_versions):
            if isinstance(found, Manifest):
                if wanted <= found.operators.keys():
                    yield found
            elif on_error is None:
                raise found
            else:
                on_error(found)

    def usage(self, pattern: str | None = None) -> Usage:
        """What sharing and compression save among the models that match. It reads all their manifests."""
        self.check()
        return Usage(self.catalog, pattern)

    def labels(self, name: str) -> Labels:
        """A model's aliases and tags, and how they came to be."""
        check_name(name)
        self.check()
        return self.catalog.history(name).labels()

    def aliases(self, name: str) -> dict[str, int]:
        """The version that each alias of a model stands for."""
        return dict(sorted(resolve(self.catalog, name)[0].labels().aliases.items()))

    def log(
        self, name: str, *, on_error: Callable[[IngestError], None] | None = None
    ) -> builtins.list[LogEntry]:
        """Every change of a model, oldest first. With `on_error`, damage is reported and passed over."""
        name, _ = parse_ref(name)
        self.check()
        if not (numbers := (history := self.catalog.history(name)).numbers()):
            raise unknown(self.catalog, name)
        return whole_log(history, numbers, on_error)

    def alias(self, ref: str, alias: str, *, expect: int | None = None, actor: str | None = None) -> Manifest:
        """Make `name@alias` stand for this version.

        With `expect`, the alias must be at that version, or with 0 not exist, or be at this one already.
        """

        def change(labels: Labels, number: int) -> None:
            if labels.aliases.get(alias) != number:
                labels.check_at(manifest.name, alias, expect)
            labels.set_alias(alias, number, actor)

        check_alias(alias)
        manifest = (record := contents_of(self.catalog, ref).record).manifest
        if self.served:
            self.served.alias(manifest.ref, alias, expect)
        else:
            self._label(manifest.ref, change)
            warm(self.catalog, record.holds)
        return manifest

    def unalias(self, name: str, alias: str, *, expect: int | None = None, actor: str | None = None) -> None:
        """Delete an alias. With `expect`, it must be at that version."""

        def change(labels: Labels) -> None:
            if alias not in labels.aliases:
                raise unknown(self.catalog, f"{name}@{alias}")
            labels.check_at(name, alias, expect)
            labels.delete_alias(alias, actor)

        check_alias(alias)
        change(self.labels(name))
        if self.served:
            self.served.unalias(name, alias, expect)
        else:
            self.catalog.prepare()
            self.catalog.history(name).relabel(change)

    def tag(self, ref: str, tags: Mapping[str, str | None], *, actor: str | None = None) -> dict[str, str]:
        """Set tags of a version, and delete those given as None. Returns all that it now has."""
        for key, value in tags.items():
            check_tag(key, "" if value is None else value)
        if self.served:
            return self.served.tag(self.open(ref).manifest.ref, tags)
        labels, number = self._label(ref, lambda labels, number: labels.set_tags(number, dict(tags), actor))
        return labels.tags.get(number, {})

    def _label(self, ref: str, change: Callable[[Labels, int], None]) -> tuple[Labels, int]:
        def checked_change(labels: Labels) -> None:
            history.check_labelled(number, labels)
            change(labels, number)

        history, number = resolve(self.catalog, ref)
        self.catalog.prepare()
        return history.relabel(checked_change), number

    def remove(
        self, ref: str, *, all_versions: bool = False, force: bool = False, actor: str | None = None
    ) -> builtins.list[str]:
        """Remove a version, or all of its model's, for good, and return their refs. `gc` frees the tensors.

        If any has an alias, none is removed, unless `force` has the aliases go too. Removing a version that
        is missing accepts its loss.
        """
        if all_versions and "@" in ref:
            raise IngestError(Code.INVALID_OPTION, f"{ref} is one version: to remove all, give only the name")
        history, candidates = candidates_of(self.catalog, ref)
        live = filter(history.is_live, reversed(candidates))
        numbers = sorted(live if all_versions else islice(live, 1))
        if all_versions or (not numbers and "@" in ref):
            witnessed = journal.read(history.storage)[1].get(history.name, journal.Extent())
            missing = account_of(history, witnessed).missing
            numbers = sorted(numbers + [number for number in missing if all_versions or number in candidates])
        if not numbers:
            raise unknown(self.catalog, ref)
        refs = [f"{history.name}@{number}" for number in numbers]
        if self.served:
            return self.served.remove(refs, all_versions=all_versions, force=force)
        self.catalog.prepare()
        history.remove(numbers, force=force, actor=actor)
        return refs

    def prune(
        self,
        pattern: str | None = None,
        *,
        keep: int,
        older_than: float | None = None,
        dry_run: bool = False,
        actor: str | None = None,
        on_removed: Callable[[str], None] | None = None,
        on_error: Callable[[IngestError], None] | None = None,
    ) -> builtins.list[str]:
        """Remove all but each model's `keep` newest versions, and return their refs.

        The latest one stays, as do those with an alias and those not `older_than` so many days.
        With `on_error`, a damaged model is reported there and left as it is.
        """

        def remove(history: History, numbers: builtins.list[int]) -> None:
            if self.served:
                self.served.remove([f"{history.name}@{numbers[0]}"], all_versions=False, force=False)
            else:
                self.catalog.prepare()
                history.remove(numbers, force=False, actor=actor)

        if pattern and "@" in pattern:
            raise IngestError(Code.INVALID_OPTION, f"{pattern} is one version: give a name or a pattern")
        self.check()
        _, witnessed = journal.read(self.catalog.storage)
        pruning = Pruning(keep, older_than, None if dry_run else remove, bool(self.served), witnessed)
        return pruning.run(self.catalog.histories(pattern), on_removed, on_error)

    def gc(self, *, dry_run: bool = False) -> Collection:
        """Delete the tensors that no version needs, and what dead jobs left. Safe while others ingest."""
        self.check_direct("`gc`")
        self.check()
        return collect(self.catalog, dry_run=dry_run)

    def compact(
        self,
        pattern: str | None = None,
        *,
        base: str | None = None,
        undo: bool = False,
        dry_run: bool = False,
    ) -> Compaction:
        """Store what only cold versions of the matching models use as deltas. Safe while others use them.

        A version is cold if it is neither the latest nor has an alias. Its deltas are against a newer
        version, or against the version `base`. `undo` restores plain arrays.
        """
        from ingest.registry.compaction import compact

        self.check_direct("`compact`")
        self.check()
        given = None if base is None else contents_of(self.catalog, base)
        return compact(self.catalog, pattern, given, undo=undo, dry_run=dry_run)

    def verify(self) -> Verification:
        """Hash everything again. A damaged tensor is noted, so that adding its source again heals it."""
        self.check_direct("`verify`")
        self.check()
        return verify(self.catalog)

    def diff(self, first: str, second: str, *, part: str | None = None) -> builtins.list[Change]:
        """What differs between two versions. It is empty if they have the same content and options."""
        from ingest.registry.difference import changes

        return [*changes(self.open(first), self.open(second), part)]

    def rebuild(
        self,
        ref: str,
        options: Options | None = None,
        *,
        compress: bool = False,
        policy: Policy | None = None,
    ) -> Outcome:
        """Ingest a version's source again from the registry alone, by default with the same options."""
        from ingest.ingestion.rebuilding import rebuild

        self.check_direct("`rebuild`")
        model = self.open(ref)
        return rebuild(
            self, model, options or model.options, compress=compress, policy=checked_policy(policy)
        )

    def copy(
        self,
        ref: str,
        to: Registry | str | os.PathLike[str],
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        actor: str | None = None,
        policy: Policy | None = None,
    ) -> Outcome:
        """Publish a version in another registry, with its tags, unless the latest there is the same."""
        target, aliases = self._other(to), [aliases] if isinstance(aliases, str) else [*aliases]
        for alias in aliases:
            check_alias(alias)
        model = self.open(ref)
        name, tags = model.name if name is None else name, model.tags
        check_name(name)
        policy = checked_policy(policy)
        target.create()
        try:
            before = latest_if_sound(target.catalog.history(name)) if policy.keep_signature else None
            admit_stored(policy, model, before.manifest if before else None)
            if target.served:
                outcome = target.served.receive(model, name)
            else:
                outcome = copy_stored(
                    self.catalog,
                    model.manifest,
                    target.catalog,
                    name,
                    actor,
                    keep_signature=policy.keep_signature,
                )
        except IngestError as error:
            history = self.catalog.history(model.name)
            raise error if history.is_live(model.version) else history.removed(model.version) from None
        with labelling_new(copied := outcome.manifest.ref):
            if tags:
                target.tag(copied, tags, actor=actor)
            for alias in aliases:
                target.alias(copied, alias, actor=actor)
        return outcome

    def mirror(
        self, to: Registry | str | os.PathLike[str], *, on_step: Callable[[MirrorStep], None] | None = None
    ) -> builtins.list[MirrorStep]:
        """Bring a whole copy up to date: numbers, labels and removals too. Returns what was done.

        What is damaged here is passed over. Without `on_step` to tell, the call raises in the end.
        """
        (target := self._other(to)).check_direct("the target of `mirror`")
        steps = []
        for step in mirror(self.catalog, target.catalog, target.create):
            steps.append(step)
            if on_step is not None:
                on_step(step)
        if on_step is None and (error := next(filter(None, (step.error for step in steps)), None)):
            raise error
        return steps

    def _other(self, to: Registry | str | os.PathLike[str]) -> Registry:
        if isinstance(to, Registry):
            return to
        return Registry(to, cache_dir=self._cache_dir, cache_bytes=self._cache_bytes)

    def __repr__(self) -> str:
        return f"Registry({self.url!r})"


def _served(catalog: Catalog) -> Served | None:
    if scheme_of(catalog.storage.url) not in SERVICE_SCHEMES:
        return None
    from ingest.registry.served import Served

    return Served(catalog)


@lru_cache(8)
def _reopened(
    kind: type[Registry], url: str, cache_dir: Path | None, cache_bytes: int | None, token: str | None
) -> Registry:
    return kind(url, cache_dir=cache_dir, cache_bytes=cache_bytes, token=token)
