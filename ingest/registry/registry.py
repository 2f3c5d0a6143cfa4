"""A registry, and all that can be asked of it.

Every command and every worker imports this module, so a method imports what only it needs.
"""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ingest.cancellation import pause
from ingest.errors import Code, IngestError
from ingest.net.urls import BUCKET_SCHEMES, needs_extra, registry_scheme
from ingest.options import NO_POLICY, Opset, Options, Policy, checked_opset, strings
from ingest.registry.async_form import AsyncForm, blocking_form
from ingest.registry.backend import Backend
from ingest.registry.contents import Contents
from ingest.registry.following import INTERVAL, Follower
from ingest.registry.format.labels import Labels, NewLabels
from ingest.registry.format.manifest import Manifest
from ingest.registry.format.names import check_alias, check_name, check_tag, parse_ref
from ingest.registry.locations import (
    cache_and_scratch,
    cache_path,
    catalogue_file,
    checked_timeout,
    open_bucket,
    open_folder,
)
from ingest.registry.model import Model
from ingest.registry.outcome import Outcome, logged
from ingest.registry.policy import admit_stored, checked_policy
from ingest.registry.refs import (
    alias_before,
    check_alias_is_at,
    check_one_version,
    contents_of,
    outlasting_removal,
    resolve,
    unknown,
)
from ingest.registry.repository import Repository, WritableRepository
from ingest.storage.folder_leases import FolderLeases

if TYPE_CHECKING:
    from ingest.export.dialects import Operators
    from ingest.registry.catalogue.cache import CatalogueCache
    from ingest.registry.catalogue.catalogue import Catalogue, OnError
    from ingest.registry.catalogue.fits import Fit
    from ingest.registry.catalogue.related import Relative
    from ingest.registry.catalogue.usage import Usage
    from ingest.registry.compaction.compact import Compaction
    from ingest.registry.difference import Change
    from ingest.registry.log import LogEntry
    from ingest.registry.upkeep.gc import Collection
    from ingest.registry.upkeep.replicas import MirrorStep
    from ingest.registry.upkeep.verify import Verification


class Registry:
    """Versioned models in a folder, a bucket or a service, which any number of processes may use at once.

    A `ref` is `name` for the latest version, `name@3`, `name@alias` or `name@blake3:HEX`.
    Reading never creates anything. Tensors that are not in a folder are read through a cache of at most
    `cache_bytes` in `cache_dir`. A service gets `token`, which is by default that of ONNX_INGEST_TOKEN.
    A call fails with `unavailable` once a bucket or a service has made no progress for `timeout` seconds.
    Without `verify`, a folder's tensors are mapped with no check of their digests.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        token: str | None = None,
        verify: bool = True,
        timeout: float | None = None,
    ) -> None:
        self._timeout = checked_timeout(timeout)
        self._verifies = verify
        self._folder: Path | None = None
        self._cache_dir, self._cache_bytes, self._token = cache_path(cache_dir), cache_bytes, token
        self.backend: Backend
        if scheme := registry_scheme(path):
            self.backend = self._remote_backend(scheme, os.fspath(path).strip().rstrip("/"))
        else:
            self._folder = Path(path).absolute()
            self.backend = open_folder(self._folder, verify=verify)
        self.url = self.repository.storage.url
        self._is_swept = False

    def _remote_backend(self, scheme: str, url: str) -> Backend:
        cache, scratch = cache_and_scratch(url, self._cache_dir, self._cache_bytes)
        try:
            if scheme in BUCKET_SCHEMES:
                return open_bucket(url, cache, scratch, self._timeout)
            from ingest.client.backend import ServiceBackend
        except ModuleNotFoundError as error:
            raise needs_extra(scheme, error) from None
        return ServiceBackend(url, self._token, cache, scratch, self._timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker opens a registry once for all its jobs."""
        return _reopened, (
            type(self),
            self.url,
            self._cache_dir,
            self._cache_bytes,
            self._token,
            self._verifies,
            self._timeout,
        )

    @property
    def repository(self) -> Repository:
        return self.backend.repository

    @property
    def path(self) -> Path:
        """The registry's folder."""
        if self._folder is None:
            raise IngestError(Code.INVALID_URL, f"the registry {self.url} is no local folder")
        return self._folder

    def create(self) -> None:
        """Make a missing or empty folder a registry. The first call also deletes what dead jobs left."""
        self.backend.create()
        if not self._is_swept:
            self.backend.sweep()
            self._is_swept = True

    def check(self) -> None:
        """Raise unless this release can read the registry. An empty folder is one with no models."""
        self.repository.check()

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        """A local folder for a source on its way in. If this process is killed, a later one deletes it."""
        self.create()
        with FolderLeases(self.backend.scratch).take_private() as lease:
            yield lease.folder

    def open(self, ref: str) -> Model:
        """The version that `ref` names now. Only its manifest is read."""
        return Model(contents_of(self.repository, ref))

    def follow(self, ref: str, *, interval: float = INTERVAL) -> Iterator[Model]:
        """The version that `ref` names, and then each other that it comes to name, without end.

        It looks every `interval` seconds, and logs and outlasts an outage.
        """
        follower = Follower(self.repository, ref, interval)
        while True:
            if version := follower.poll():
                yield Model(version)
            else:
                pause(follower.interval)

    def versions(self, name: str) -> builtins.list[Manifest]:
        """Every version of a model, oldest first."""
        history, _ = resolve(self.repository, name)
        return [*filter(None, history.storage.map(history.manifest, history.numbers()))]

    def list(
        self,
        pattern: str | None = None,
        *,
        tags: Mapping[str, str | None] | None = None,
        operators: Iterable[str] = (),
        where: Iterable[str] | None = None,
        all_versions: bool = False,
        after: str = "",
        on_error: OnError = None,
    ) -> Iterator[Manifest]:
        """The latest version of each model, by name.

        It must match the shell-style `pattern`, have all `tags` (None stands for any value), use all
        `operators`, meet the SQL conditions `where`, and have a name that sorts `after` that one. With
        `on_error`, what cannot be read is reported there and passed over.
        """
        from ingest.registry.catalogue.rows import Filters, Table

        filters = Filters.checked(tags, operators, where)
        catalogue = self.catalogue(pattern, on_error, after)
        entries = Table(catalogue, all_versions=all_versions).matching(filters)
        for _, record in catalogue.records(entries):
            yield record.manifest

    def rows(
        self,
        pattern: str | None = None,
        *,
        columns: Iterable[str] | None = None,
        tags: Mapping[str, str | None] | None = None,
        operators: Iterable[str] = (),
        where: Iterable[str] | None = None,
        all_versions: bool = False,
        on_error: OnError = None,
    ) -> builtins.list[dict[str, Any]]:
        """What `list` finds, as the command's rows, with these `columns` or all."""
        from ingest.registry.catalogue.rows import Filters, Table, checked_columns

        names, filters = checked_columns(columns), Filters.checked(tags, operators, where)
        table = Table(self.catalogue(pattern, on_error), all_versions=all_versions)
        return table.rows(table.matching(filters), names)

    def fits(
        self,
        pattern: str | None = None,
        *,
        opset: Opset = None,
        standard: bool = False,
        operators: Operators | None = None,
        on_error: OnError = None,
    ) -> builtins.list[Fit]:
        """Whether the latest version of each model would export with these arguments. It writes nothing."""
        from ingest.export.dialects import checked_dialect
        from ingest.registry.catalogue.fits import fits

        dialect = checked_dialect(checked_opset(opset), standard, operators)
        return fits(self.catalogue(pattern, on_error), dialect)

    def related(self, ref: str, *, on_error: OnError = None) -> builtins.list[Relative]:
        """The copies, variants and fine-tunes of a version, and the other versions with its graph."""
        from ingest.registry.catalogue.related import related

        return outlasting_removal(
            self.repository, ref, lambda version: related(self.catalogue(None, on_error), version)
        )

    def usage(self, pattern: str | None = None) -> Usage:
        """What sharing and compression save among all sound versions of the models that match."""
        from ingest.registry.catalogue.usage import Usage

        catalogue = self.catalogue(pattern, lambda error: None)
        return Usage(catalogue, catalogue.every_version())

    def catalogue(self, pattern: str | None, on_error: OnError, after: str = "") -> Catalogue:
        """The matching models as they are now. It is internal: the service builds its pages from it."""
        from ingest.registry.catalogue.catalogue import Catalogue

        return Catalogue(self.repository, self._catalogue_cache, pattern, after, on_error)

    @cached_property
    def _catalogue_cache(self) -> CatalogueCache:
        from ingest.registry.catalogue.cache import CatalogueCache

        return CatalogueCache(catalogue_file(self.repository.storage.identity, self._cache_dir))

    def labels(self, name: str) -> Labels:
        """A model's aliases and tags, and how they came to be."""
        check_name(name)
        self.check()
        return self.repository.history(name).labels()

    def aliases(self, name: str) -> dict[str, int]:
        """The version that each alias of a model stands for."""
        return dict(sorted(resolve(self.repository, name)[0].labels().aliases.items()))

    def log(self, name: str, *, on_error: OnError = None) -> builtins.list[LogEntry]:
        """Every change of a model, oldest first. With `on_error`, damage is reported and passed over."""
        from ingest.registry.log import whole_log

        name, _ = parse_ref(name)
        self.check()
        if not (numbers := (history := self.repository.history(name)).numbers()):
            raise unknown(self.repository, name)
        return whole_log(history, numbers, on_error)

    def alias(
        self,
        ref: str,
        alias: str,
        *,
        expect: int | None = None,
        actor: str | None = None,
        policy: Policy | None = None,
    ) -> Manifest:
        """Make `name@alias` stand for this version.

        With `expect`, the alias must be at that version, or with 0 not exist, or be at this one already.
        The `policy`'s `keep_signature` holds this version against the one that has the alias.
        """
        check_alias(alias)
        record = contents_of(self.repository, ref).record
        self.backend.set_alias(record, alias, expect, actor, policy or NO_POLICY)
        return record.manifest

    def rollback(
        self,
        name: str,
        alias: str,
        *,
        expect: int | None = None,
        actor: str | None = None,
        policy: Policy | None = None,
    ) -> Manifest:
        """Undo the last change of an alias. With `expect`, it must be at that version, or with 0 deleted."""
        check_alias(alias)
        (labels := self.labels(name)).check_at(name, alias, expect)
        ref = f"{name}@{alias_before(self.repository, labels, name, alias)}"
        return self.alias(ref, alias, expect=labels.aliases.get(alias, 0), actor=actor, policy=policy)

    def unalias(self, name: str, alias: str, *, expect: int | None = None, actor: str | None = None) -> None:
        """Delete an alias. With `expect`, it must be at that version."""
        check_alias(alias)
        check_alias_is_at(self.repository, self.labels(name), name, alias, expect)
        self.backend.delete_alias(name, alias, expect, actor)

    def tag(
        self,
        ref: str,
        tags: Mapping[str, str | None],
        *,
        expect: Mapping[str, str | None] | None = None,
        actor: str | None = None,
    ) -> dict[str, str]:
        """Set tags of a version, and delete those given as None. Returns all that it now has.

        `expect` has the values that some of `tags` must have now, with None for no such tag.
        """
        if others := set(expect or ()).difference(tags):
            raise IngestError(Code.INVALID_OPTION, f"`expect` has {min(others)!r}, which `tags` does not")
        for key, value in tags.items():
            check_tag(key, "" if value is None else value)
        manifest = self.open(ref).manifest
        return self.backend.set_tags(manifest.name, manifest.version, tags, expect or {}, actor)

    def remove(
        self,
        ref: str,
        *,
        all_versions: bool = False,
        force: bool | Iterable[str] = False,
        actor: str | None = None,
    ) -> builtins.list[str]:
        """Remove a version, or all of its model's, for good, and return their refs. `gc` frees the tensors.

        If any has an alias, none is removed, unless `force` is true or names that alias, which then goes too.
        Removing a lost version by its number accepts its loss.
        """
        if all_versions and "@" in ref:
            raise IngestError(Code.INVALID_OPTION, f"{ref} is one version: to remove all, give only the name")
        history, number = resolve(self.repository, ref)
        check_one_version(history, ref)
        numbers = [*filter(history.is_live, history.numbers())] if all_versions else [number]
        if not all_versions and "@" not in ref and number not in history.in_folder().numbers:
            history.head(number)  # the latest is lost, and the caller may mean the one before it
        forced = strings(force) if isinstance(force, Iterable) else bool(force)
        return self.backend.remove(
            history.name, numbers, is_whole_model=all_versions, force=forced, actor=actor
        )

    def reset_labels(self, name: str) -> None:
        """Accept the loss of a model's aliases and tags. Those of an old copy stay, and else it has none."""
        check_name(name)
        repository = self._for_upkeep("`rm --labels`")
        if not (history := repository.history(name)).numbers():
            raise unknown(repository, name)
        repository.prepare()
        if not history.accept_loss_of_labels():
            problem = f"the aliases and tags of {name} are neither damaged nor missing, so they stay"
            raise IngestError(Code.INVALID_OPTION, problem)

    def prune(
        self,
        pattern: str | None = None,
        *,
        keep: int,
        older_than: float | None = None,
        dry_run: bool = False,
        actor: str | None = None,
        on_removed: Callable[[str], None] | None = None,
        on_error: OnError = None,
    ) -> builtins.list[str]:
        """Remove all but each model's `keep` newest versions, and return their refs.

        The latest one stays, as do those with an alias and those not `older_than` so many days.
        With `on_error`, a damaged model is reported there and left as it is.
        """
        from ingest.registry.upkeep.prune import Pruning

        if pattern and "@" in pattern:
            raise IngestError(Code.INVALID_OPTION, f"{pattern} is one version: give a name or a pattern")
        self.check()
        remove = partial(self.backend.remove, is_whole_model=False, force=False, actor=actor)
        one_by_one = not self.backend.removes_several
        pruning = Pruning(
            keep, older_than, None if dry_run else remove, one_by_one, self.repository.store.suspects()
        )
        return pruning.run(self.repository.histories(pattern), on_removed, on_error)

    def gc(self, *, dry_run: bool = False) -> Collection:
        """Delete the tensors that no version needs, and what dead jobs left. Safe while others ingest."""
        from ingest.registry.upkeep.gc import collect

        return collect(self._for_upkeep("`gc`"), dry_run=dry_run)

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
        from ingest.registry.compaction.compact import compact

        repository = self._for_upkeep("`compact`")
        given = None if base is None else contents_of(self.repository, base)
        return compact(repository, pattern, given, undo=undo, dry_run=dry_run)

    def verify(self) -> Verification:
        """Hash everything again. A damaged tensor is noted, so that adding its source again heals it."""
        from ingest.registry.upkeep.verify import verify

        return verify(self._for_upkeep("`verify`"))

    def _for_upkeep(self, command: str) -> WritableRepository:
        repository = self.backend.writable_repository(command)
        repository.check()
        return repository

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
        from ingest.job.rebuild import rebuild_job, run_here

        self.backend.writable_repository("`rebuild`")
        job = rebuild_job(self, self.open(ref), options, compress, policy)
        return logged(ref, job.name, partial(run_here, job))

    def copy(
        self,
        ref: str,
        to: Location,
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        actor: str | None = None,
        policy: Policy | None = None,
    ) -> Outcome:
        """Publish a version in another registry, with its tags, unless the latest there is the same."""
        name = ref.partition("@")[0] if name is None else name
        copy = partial(self._copy, self._other(to), name, strings(aliases), actor, policy)
        return logged(ref, name, partial(outlasting_removal, self.repository, ref, copy))

    def _copy(
        self,
        target: Registry,
        name: str,
        aliases: Iterable[str],
        actor: str | None,
        policy: Policy | None,
        version: Contents,
    ) -> Outcome:
        model = Model(version)
        labels, policy = NewLabels.checked(aliases, model.tags, actor), checked_policy(policy)
        check_name(name)
        target.create()
        try:
            admit_stored(policy, model, target.repository.history(name), labels.aliases)
            return target.backend.receive(version, name, labels, policy, actor)
        except IngestError:
            version.history.check_live(model.version)
            raise

    def mirror(
        self, to: Location, *, on_step: Callable[[MirrorStep], None] | None = None
    ) -> builtins.list[MirrorStep]:
        """Bring a whole copy up to date: numbers, labels and removals too. Returns what was done.

        What is damaged here is passed over. Without `on_step` to tell, the call raises in the end.
        """
        from ingest.registry.upkeep.mirror import mirror
        from ingest.registry.upkeep.replicas import take_steps

        target = self._other(to)
        repository = target.backend.writable_repository("the target of `mirror`")
        return take_steps(mirror(self.repository, repository, target.create), on_step)

    def restore(
        self,
        backup: Location,
        *,
        on_step: Callable[[MirrorStep], None] | None = None,
    ) -> builtins.list[MirrorStep]:
        """Repair all that `verify` finds from a mirror of this registry. It reports as `mirror` does."""
        from ingest.registry.upkeep.replicas import take_steps
        from ingest.registry.upkeep.restore import restore

        return take_steps(restore(self._for_upkeep("`restore`"), self._other(backup).repository), on_step)

    def _other(self, to: Location) -> Registry:
        if isinstance(to, Registry | AsyncForm):
            return blocking_form(to)
        return Registry(to, cache_dir=self._cache_dir, cache_bytes=self._cache_bytes, timeout=self._timeout)

    def __repr__(self) -> str:
        return f"Registry({self.url!r})"


Location: TypeAlias = Registry | AsyncForm[Registry] | str | os.PathLike[str]
"""A registry, or its path or URL."""


@lru_cache(8)
def _reopened(
    kind: type[Registry],
    url: str,
    cache_dir: Path | None,
    cache_bytes: int | None,
    token: str | None,
    verify: bool,
    timeout: float,
) -> Registry:
    return kind(
        url, cache_dir=cache_dir, cache_bytes=cache_bytes, token=token, verify=verify, timeout=timeout
    )
