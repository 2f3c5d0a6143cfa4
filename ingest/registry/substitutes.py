"""Keeps a new version off the arrays that a late delete may yet hit. docs/formats.md specifies it.

A substitute has the same bytes under another shape, and so another key. The version reads it as a pack.
"""

import msgspec

from ingest.errors import Code, IngestError
from ingest.registry.contents import Contents
from ingest.registry.format.documents import digest_of
from ingest.registry.format.records import Record, VersionObject
from ingest.registry.repository import WritableRepository


def with_substitutes(
    repository: WritableRepository, content: VersionObject, lease: str, fenced: set[str]
) -> VersionObject:
    """The same version, holding none of the `fenced` arrays. Its substitutes are claimed under `lease`."""
    record = content.record
    if not (unsafe := fenced.intersection(record.holds)):
        return content
    from ingest.tensor_store.packs import Member, Pack  # which loads NumPy
    from ingest.tensor_store.stored_data import StoredData
    from ingest.tensor_store.tensor_writer import write_substitute

    try:
        layouts = {digest: StoredData.open(repository.store, digest).layout for digest in sorted(unsafe)}
        moved = {digest: write_substitute(repository.store, digest, lease) for digest in layouts}
    except IngestError as error:
        if error.code is not Code.DAMAGED:
            raise
        problem = "a late delete of `gc` or `compact` has just taken one of its tensors: run it again"
        raise IngestError(Code.UNAVAILABLE, problem) from None
    packs = [
        msgspec.structs.replace(pack, array=moved.get(pack.array, pack.array))
        for pack in Contents(
            repository.store, repository.history(record.manifest.name), record, content
        ).packs()
    ]
    for digest in sorted(unsafe.intersection(record.manifest.arrays)):
        layout = layouts[digest]
        member = Member(digest, 0, layout.nbytes, layout.dtype, layout.shape)
        packs.append(Pack(moved[digest], layout.nbytes, [member]))
    listed = msgspec.json.encode(packs)
    documents = [text for digest, text in content.by_digest().items() if digest not in record.packs]
    changed = Record(
        record.manifest,
        holds=sorted({moved.get(array, array) for array in record.holds}),
        packs=[digest_of(listed)],
        blobs={
            key: moved.get(array, array) for key, array in record.blobs.items() if key not in record.packs
        },
    )
    return VersionObject.of(changed, [*documents, listed])
