"""onnxruntime, which `check` and `Model.session` run models in. It is an optional dependency."""

from __future__ import annotations

import os
import threading
from typing import Any

from ingest.errors import Code, IngestError

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
"""The session option that says where a model that is given as bytes has its data files."""
FATAL_ONLY = 4
"""A level of its log."""

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"  # read once, on import
_importing = threading.Lock()


def import_onnxruntime(alternative: str = "") -> Any:
    """The module, with its telemetry off unless the environment says otherwise.

    If it is missing, the error offers the `alternative` too.
    """
    with _importing:
        is_ours = _NO_TELEMETRY not in os.environ
        os.environ.setdefault(_NO_TELEMETRY, "1")
        try:
            import onnxruntime
        except ImportError:
            message = "running a model needs onnxruntime: pip install 'onnx-ingest[check]'"
            raise IngestError(Code.UNSUPPORTED, f"{message}, {alternative}".removesuffix(", ")) from None
        finally:
            if is_ours:
                del os.environ[_NO_TELEMETRY]
    return onnxruntime
