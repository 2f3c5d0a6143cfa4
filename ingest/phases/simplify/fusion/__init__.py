"""The pass `fuse`: written-out layers become the standard operators. Results may round differently."""

from ingest.phases.simplify.fusion import activations, attention, normalizations, rotations

RULES = [rule for module in (normalizations, activations, rotations, attention) for rule in module.RULES]
