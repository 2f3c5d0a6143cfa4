"""What a worker does for one model. Importing this loads all that the work needs."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ingest.errors import Code, IngestError
from ingest.ingestion.job import prepare_model
from ingest.ir import Graph
from ingest.pipeline import receipts
from ingest.pipeline.events import Result
from ingest.pipeline.orders import Order, Tried, Unpublished
from ingest.processes.conversation import Conversation
from ingest.registry.manifest import Outcome
from ingest.registry.publishing import Pending
from ingest.sources.handover import load_graph
from ingest.sources.inputs import Input
from ingest.wire.external import DataFiles
from ingest.wire.sources import FileSource, Source
from ingest.wire.stamp import Stamp

_LOT_SECONDS = 0.25  # what a lot has not reached by then is better shared out among the workers


class StampedFiles(DataFiles):
    """Refuses files that changed while the model was waiting for a worker."""

    def __init__(self, model: FileSource, roots: Sequence[str], stamps: frozenset[Stamp] | None) -> None:
        super().__init__(model, roots)
        self._stamps = stamps
        check_stamp(model, stamps)

    def find(self, location: str) -> Source:
        check_stamp(found := super().find(location), self._stamps)
        return found


def check_stamp(file: Source, stamps: frozenset[Stamp] | None) -> None:
    if stamps is not None and isinstance(file, FileSource) and file.stamp not in stamps:
        raise IngestError(Code.SOURCE_CHANGED, f"{file.path} changed before it was read")


def _opened(where: Input) -> FileSource | Graph:
    if where.form == "graph":
        return load_graph(Path(where.path))
    source = FileSource(Path(where.path), mapped=True)
    if where.form == "lone-file":
        source.folders = ()
    return source


def ingest_model(order: Order, lease: str, talk: Conversation) -> Result | Unpublished:
    """The pipeline holds the `lease`, which an earlier job may have used."""
    order.registry.catalog.storage.leases.clear(lease)
    return _ingest(order, lease, talk)


def ingest_lot(orders: Sequence[Order], lease: str, _: Conversation) -> list[Tried]:
    """Try these small files, all under one `lease`."""
    deadline, lot = time.monotonic() + _LOT_SECONDS, [Tried() for _ in orders]
    orders[0].registry.catalog.storage.leases.clear(lease)
    for order, tried in zip(orders, lot, strict=True):
        with suppress(Exception):  # it comes again when the model runs alone
            tried.result = _ingest(order, lease, tried)
        if time.monotonic() > deadline:
            break
    return lot


def _ingest(order: Order, lease: str, talk: Conversation | Tried) -> Result | Unpublished:
    started_ns, listener = time.time_ns(), talk if order.progress else None
    if listener:
        listener.on_phase("scan")
    source, files = _opened(order.input), None
    if isinstance(source, FileSource) and order.input.stamps is not None:
        files = StampedFiles(source, order.options.data_roots, order.input.stamps)
    elif isinstance(source, FileSource) and isinstance(talk, Tried):
        source.folders = ()  # a data file may be of any size, so a model that has one runs alone
    outcome, pending = prepare_model(
        order.registry,
        source,
        order.name,
        order.options,
        origin=order.origin,
        job=lease,
        compress=order.compress,
        helpers=talk if isinstance(talk, Conversation) else None,
        on_phase=listener.on_phase if listener else None,
        on_bytes=listener.on_bytes if listener else None,
        files=files,
        actor=order.actor,
        policy=order.policy,
    )
    return concluded(order, outcome, pending, started_ns)


def concluded(
    order: Order, outcome: Outcome, pending: Pending | None, started_ns: int
) -> Result | Unpublished:
    receipt = receipts.receipt_for(order, outcome, started_ns)
    if pending is not None:
        return Unpublished(pending, _result(order, outcome), receipt)
    receipts.keep(order.registry, receipt, order.name, outcome.manifest.version)
    return _result(order, outcome)


def _result(order: Order, outcome: Outcome) -> Result:
    return Result.of(order.source, outcome, order.lasting(outcome.files))
