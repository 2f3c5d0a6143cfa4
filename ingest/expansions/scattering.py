from ingest import ops
from ingest.expansions.indexing import long_indices
from ingest.expansions.steps import Table

TABLE: Table = {ops.ScatterND: long_indices}
