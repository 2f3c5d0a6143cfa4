"""Which data files a model names, for those who must know before the files are there."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from google.protobuf.message import DecodeError

from ingest.wire.proto import TensorProto
from ingest.wire.scanner import Payload
from ingest.wire.tensors import external_location


def data_locations(payloads: Iterable[Payload]) -> list[str]:
    """Each location once, in its plainest spelling. Nothing is checked: it may lead anywhere."""
    named: dict[str, None] = {}
    for payload in payloads:
        with suppress(DecodeError):  # reading the model reports it
            named[external_location(TensorProto.FromString(payload.header))] = None
    return list(dict.fromkeys(str(PurePosixPath(location)) for location in named if location))
