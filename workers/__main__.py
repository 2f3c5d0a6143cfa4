"""The script `onnx-ingest`. It imports little, so that a worker can load beside the command line."""

import gc
import os
import sys


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or its idle threads spin when NumPy is imported
    if sys.argv[1:2] == ["add"]:
        gc.disable()  # imports make no garbage, and `add` turns it on again
        from ingest.pipeline.head_start import start_workers_ahead

        start_workers_ahead(1)
    from workers import cli

    cli.main()


if __name__ == "__main__":
    main()
