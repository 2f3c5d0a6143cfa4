"""What the commands print of a variant's record."""

from ingest.derivation import Variant
from workers.cli.output import size


def variant_rows(variant: Variant, logical_bytes: int) -> list[tuple[str, str]]:
    """Each row is a label and a text. `logical_bytes` is the variant's own size."""
    parent, share = variant.parent, logical_bytes / max(variant.parent.logical_bytes, 1)
    rows = [
        ("parent", f"{parent.ref} {parent.digest}"),
        ("steps", str(variant.steps)),
        ("size", f"{size(parent.logical_bytes)} -> {size(logical_bytes)} ({share:.2f})"),
        ("error", variant.error_text),
        *(("kept", str(kept)) for kept in variant.kept),
    ]
    return [row for row in rows if row[1]]
