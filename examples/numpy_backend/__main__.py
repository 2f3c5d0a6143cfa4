"""python -m examples.numpy_backend REGISTRY REF > model.py"""

import sys

import ingest

from .generator import from_registry

if len(sys.argv) != 3:
    sys.exit(f"usage: {__doc__}")
try:
    print(from_registry(*sys.argv[1:]), end="")
except ingest.IngestError as error:
    sys.exit(error.message)
