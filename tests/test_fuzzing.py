"""A quick, seeded run. `FUZZ_EXAMPLES=500000 pytest tests/test_fuzzing.py` makes it a long one."""

import os

from hypothesis import HealthCheck, Phase, given, settings

from tests.support.fuzzing import check_ingestion, check_scanner, damaged_bytes, damaged_structures

fuzzed = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "1500")),
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)


@fuzzed
@given(damaged_bytes)
def test_the_scanner_agrees_with_protobuf(content):
    check_scanner(content)


@fuzzed
@given(damaged_bytes | damaged_structures)
def test_a_damaged_model_is_ingested_or_refused_for_a_reason(content):
    check_ingestion(content)
