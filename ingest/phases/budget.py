"""What one model may spend on constants that its file does not hold, over all its graphs."""

from __future__ import annotations

import msgspec

from ingest.ir import TensorData
from ingest.options import Limits
from ingest.wire.sparse import DenseData

FOLDED_BYTES = 64 << 20
SCALED_BYTES = 1 << 30


class Budget(msgspec.Struct):
    """The bytes that a model may still spend on new constants.

    Subgraphs that are built together get their shares first, so no result depends on where or when.
    """

    limits: Limits
    folded: int = FOLDED_BYTES
    """What is left for the results of folding that are too large to stay inline."""
    scaled: int = SCALED_BYTES
    """What is left for the weights that `fold-into-conv` makes."""
    dense: int = 0
    """The size of the sparse constants so far, once they are dense."""

    def hold(self, data: TensorData) -> None:
        """Count a constant. A sparse one has not been made dense yet."""
        if isinstance(data, DenseData):
            self._add_dense(data.least_bytes)

    def share(self, parts: int) -> Budget:
        """The budget of one of so many subgraphs that may be built at the same time."""
        return Budget(self.limits, self.folded // parts, self.scaled // parts, self.dense)

    def charge(self, before: Budget, after: Budget) -> None:
        """Take off what a subgraph has spent of its share."""
        self.folded -= before.folded - after.folded
        self.scaled -= before.scaled - after.scaled
        self._add_dense(after.dense - before.dense)

    def restore(self, earlier: Budget) -> None:
        """Give back what was spent on a graph that is thrown away."""
        self.folded, self.scaled, self.dense = earlier.folded, earlier.scaled, earlier.dense

    def _add_dense(self, size: int) -> None:
        self.dense += size
        self.limits.check("sparse_bytes", self.dense, "the dense size of the model's sparse tensors")
