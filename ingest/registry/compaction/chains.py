"""Which tensors rest on which, and which may."""

from collections import defaultdict
from collections.abc import Iterator

from ingest.tensor_store.deltas import ALONE, LONGEST_CHAIN, Sizes


class Chains:
    """The bases on which compacted tensors rest.

    Each compacted tensor has one base. No chain is longer than `LONGEST_CHAIN`, or a circle.
    """

    def __init__(self, deltas: Sizes) -> None:
        self.bases: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        self.dependants: dict[str, set[str]] = defaultdict(set)
        for digest, found in deltas.items():
            for base, size in found.items():
                self.link(digest, base, size)

    def link(self, digest: str, base: str, size: int) -> None:
        self.unlink(digest)
        self.bases[digest], self.sizes[digest] = base, size
        self.dependants[base].add(digest)

    def unlink(self, digest: str) -> None:
        if base := self.bases.pop(digest, None):
            self.dependants[base].discard(digest)
            del self.sizes[digest]

    def chain(self, digest: str) -> Iterator[str]:
        """The tensor, its base, and so on."""
        for _ in range(LONGEST_CHAIN + 2):
            if digest == ALONE:
                return
            yield digest
            digest = self.bases.get(digest, ALONE)

    def length(self, base: str) -> int:
        """How many bases would lie behind a tensor that had this one."""
        return sum(1 for _ in self.chain(base))

    def height(self, digest: str, limit: int = LONGEST_CHAIN + 1) -> int:
        """The length of the longest chain that ends at this tensor."""
        above = self.dependants.get(digest, ()) if limit else ()
        return max((1 + self.height(each, limit - 1) for each in above), default=0)

    def in_the_way(self, digest: str, base: str) -> list[str] | None:
        """The dependants whose chains would grow too long if the tensor had this base. None if it cannot."""
        if digest in self.chain(base) or (room := LONGEST_CHAIN - self.length(base)) < 0:
            return None
        return sorted(each for each in self.dependants.get(digest, ()) if self.height(each) >= room)

    def allows(self, digest: str, base: str) -> bool:
        return self.in_the_way(digest, base) == []
