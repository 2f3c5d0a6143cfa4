"""Immutable numbered versions of models. Importing this loads neither NumPy nor the IR."""

from ingest.registry.manifest import Manifest
from ingest.registry.mirroring import MirrorStep
from ingest.registry.model import Model
from ingest.registry.registry import Registry

__all__ = ["Manifest", "MirrorStep", "Model", "Registry"]
