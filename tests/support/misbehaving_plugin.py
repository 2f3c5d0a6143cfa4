"""For `--plugin`."""

from ingest.ops import register
from tests.support.misbehaving import Misbehave

register(Misbehave)
