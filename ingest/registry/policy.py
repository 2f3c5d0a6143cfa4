"""Holds a version against a `Policy`. Each function gives the reasons to refuse it, in words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import msgspec

from ingest.errors import Code, IngestError
from ingest.options import Policy
from ingest.registry.format.history import History
from ingest.registry.format.labels import Labels
from ingest.registry.format.manifest import MODEL_PATH, Description, Manifest
from ingest.registry.format.records import Record
from ingest.wire.operators import DEFAULT_DOMAINS, comparable_name, source_operators

if TYPE_CHECKING:
    from ingest.check import Report
    from ingest.registry.model import Model
    from ingest.wire.proto import ModelProto

_MOST_NAMES = 20


def checked_policy(policy: Policy | None) -> Policy:
    """Python may pass any value. A policy that cannot be applied fails at once, not for each model."""
    try:
        policy = msgspec.convert(msgspec.to_builtins(policy or Policy()), Policy)
    except (msgspec.ValidationError, TypeError) as error:
        raise IngestError(Code.INVALID_OPTION, f"invalid policy: {error}") from None
    if policy.check and find_spec("onnxruntime") is None:
        raise IngestError(
            Code.INVALID_OPTION, "policy.check needs onnxruntime: pip install 'onnx-ingest[check]'"
        )
    return policy


def refuse_for(reasons: Iterable[str]) -> None:
    if distinct := list(dict.fromkeys(reasons)):
        raise IngestError(Code.POLICY, f"refused by the policy: {'; '.join(distinct)}")


def of_part(path: str, reasons: Iterable[str]) -> list[str]:
    """The reasons, each after the path of its part. A lone model has the empty path."""
    return [f"{path}: {reason}" if path else reason for reason in reasons]


def size_reasons(policy: Policy, size: int) -> Iterator[str]:
    if policy.max_bytes is not None and size > policy.max_bytes:
        yield f"it has {size} bytes, which is over {policy.max_bytes} (policy.max_bytes)"


def operator_reasons(policy: Policy, opset: int, operators: Iterable[str]) -> Iterator[str]:
    """`operators` have their domains in front, as in a manifest."""
    if policy.max_opset is not None and opset > policy.max_opset:
        yield f"its opset is {opset}, which is over {policy.max_opset} (policy.max_opset)"
    used = {name: name.rpartition(".")[::2] for name in operators}
    if policy.domains is not None:
        allowed = {*DEFAULT_DOMAINS, *policy.domains}
        if foreign := {domain for domain, _ in used.values()} - allowed:
            yield f"it uses operators of {_listed(foreign)} (policy.domains)"
    denied = {*map(comparable_name, policy.denied_operators)}
    found = [
        name
        for name, (domain, kind) in used.items()
        if kind.casefold() in denied or f"{domain or 'ai.onnx'}.{kind}".casefold() in denied
    ]
    if found:
        yield f"it uses {_listed(found)} (policy.denied_operators)"


def source_reasons(policy: Policy, model: ModelProto) -> Iterator[str]:
    """Violations by the operators of the source, not of the IR: `export --original` returns them all."""
    if policy.reads_source:
        imports = [*model.opset_import, *(one for each in model.functions for one in each.opset_import)]
        opset = max((one.version for one in imports if one.domain in DEFAULT_DOMAINS), default=1)
        yield from operator_reasons(policy, opset, source_operators(model))


def opaque_reasons(policy: Policy, part: Description) -> Iterator[str]:
    if part.opaque and not policy.allow_opaque:
        yield f"there is no typed form of {_listed(part.opaque)} (policy.allow_opaque)"


def signature_reasons(
    policy: Policy,
    history: History,
    aliases: Sequence[str],
    parts: Mapping[str, Description],
    *,
    are_all: bool = True,
) -> Iterator[str]:
    """How a new version would break the callers of its `aliases`, or if none exists, of the latest one.

    Unless the `parts` `are_all` that it has, a missing one is not gone.
    """
    if policy.keep_signature:
        holders = _holders(history, history.labels(), aliases) if aliases else []
        for record in holders or filter(None, [history.latest()]):
            yield from _breaches(record.manifest, parts, are_all)


def admit_aliases(
    policy: Policy, history: History, number: int, aliases: Sequence[str], labels: Labels
) -> None:
    """Raise unless these aliases may move from where `labels` have them to this version."""
    if policy.keep_signature and (new := history.manifest(number)):
        holders = _holders(history, labels, aliases)
        refuse_for(reason for old in holders for reason in _breaches(old.manifest, parts_of(new), True))


def _holders(history: History, labels: Labels, aliases: Iterable[str]) -> list[Record]:
    numbers = sorted({labels.aliases[alias] for alias in aliases if alias in labels.aliases})
    return [*filter(None, map(history.record, numbers))]


def _breaches(before: Manifest, parts: Mapping[str, Description], are_all: bool) -> Iterator[str]:
    """Parts are matched by their paths, unless each version has only one."""
    from ingest.registry.signatures import breaches

    for path, old in (earlier := parts_of(before)).items():
        is_only = are_all and len(parts) == len(earlier) == 1
        if (new := next(iter(parts.values())) if is_only else parts.get(path)) is not None:
            found = of_part(path if len(earlier) > 1 else "", breaches(old, new))
        else:
            found = [f"the part {path} is gone"] if are_all else []
        yield from (f"{breach} since {before.ref} (policy.keep_signature)" for breach in found)


def parts_of(manifest: Manifest) -> Mapping[str, Description]:
    return manifest.parts or {MODEL_PATH: manifest}


def check_reasons(model: Model) -> Iterator[str]:
    for path, part in model.parts.items():
        try:
            problem = _failure(part.check())
        except IngestError as error:
            if error.code not in (Code.CANNOT_CHECK, Code.NO_ORIGINAL):
                raise
            cause = "it has no source files" if error.code is Code.NO_ORIGINAL else error.message
            problem = f"it cannot be checked: {cause}"
        if problem:
            yield from of_part(path if model.manifest.is_bundle else "", [f"{problem} (policy.check)"])


def _failure(report: Report) -> str:
    if differing := [output.name for output in report.outputs if not output.agrees]:
        return f"the IR and the original differ in {_listed(differing)}"
    for run in report.runs:
        if cause := run.failure or run.default_failure:
            return f"the IR does not run: {cause}"
        for wrong in run.contradictions:
            return f"{wrong.name} is stated as {wrong.stated}, and has the shape {list(wrong.found)}"
    return "" if report.passed else "the IR does not agree with the original"


def admit_stored(policy: Policy, model: Model, target: History, aliases: Sequence[str]) -> None:
    """Raise unless a version of some registry may be copied to the model `target`, with these aliases."""
    manifest = model.manifest
    reasons = list(size_reasons(policy, manifest.logical_bytes))
    for path, part in model.parts.items():
        if policy.reads_source and model.files:
            found = source_reasons(policy, model.files[path].skeleton(model.options.limits))
        else:
            found = operator_reasons(
                policy, manifest.provenance.opsets.get("", 0), part.description.operators
            )
        opaque = opaque_reasons(policy, part.description)
        reasons += of_part(path if manifest.is_bundle else "", [*found, *opaque])
    reasons += signature_reasons(policy, target, aliases, parts_of(manifest))
    refuse_for(reasons)
    if policy.check:
        refuse_for(check_reasons(model))


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_NAMES
    return ", ".join(ordered[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
