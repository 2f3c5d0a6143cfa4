"""Copies arrays into a store: from another store, or by decoding this store's own deltas."""

from collections.abc import Collection
from contextlib import suppress

from ingest.errors import IngestError
from ingest.registry.repository import WritableRepository
from ingest.tensor_store.arrays import DELTAS, Store


def transfer(origin: Store, repository: WritableRepository, digests: Collection[str], lease: str) -> int:
    """Have these arrays of `origin` in the repository's store, checked and claimed. Returns the new bytes."""
    from ingest.tensor_store.tensor_writer import TensorWriter  # which loads NumPy

    with TensorWriter(repository.store, lease) as writer:
        for digest in digests:
            writer.add_array(digest, origin)
        writer.claim()
        return writer.enter()


def warm(repository: WritableRepository, holds: Collection[str]) -> None:
    """Give a version that has just become hot its plain arrays back. If that fails, it is still readable.

    A store that is read through the cache gains nothing, since every array is plain there.
    """
    store = repository.store
    if store.reads_in_place and repository.storage.names(DELTAS):
        with suppress(IngestError), repository.lease() as lease:
            repository.storage.leases.claim(lease.id, holds)
            transfer(store, repository, [digest for digest in holds if not store.holds(digest)], lease.id)
