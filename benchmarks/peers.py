"""What a user would pick instead, as a whole process: `python -m benchmarks.peers PEER SOURCE TARGET`.

A folder is converted by one warm process per core, largest model first.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import


def stock(source: str, target: str) -> None:
    """onnx's own load, check, infer and save."""
    import onnx

    model = onnx.load(source)
    onnx.checker.check_model(source)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    onnx.save(model, target, save_as_external_data=True, location=f"{Path(target).name}.data")


def symbolic(source: str, target: str) -> None:
    """onnx-ir with onnx-shape-inference."""
    import onnx_ir
    from onnx_shape_inference import infer_symbolic_shapes

    onnx_ir.save(
        infer_symbolic_shapes(onnx_ir.load(source)), target, external_data=f"{Path(target).name}.data"
    )


def onnxslim(source: str, target: str) -> None:
    import onnx
    from onnxslim import slim

    onnx.save(slim(source), target)


def onnxsim(source: str, target: str) -> None:
    import onnx
    from onnxsim import simplify

    onnx.save(simplify(source)[0], target)


PEERS = {peer.__name__: peer for peer in (stock, symbolic, onnxslim, onnxsim)}


def main(peer: str, source: Path, target: Path) -> None:
    target.mkdir(parents=True)
    if not source.is_dir():
        PEERS[peer](str(source), str(target / source.name))
        return
    models = sorted(source.rglob("*.onnx"), key=lambda path: -path.stat().st_size)
    with ProcessPoolExecutor() as pool:
        jobs = [
            pool.submit(PEERS[peer], str(path), str(target / f"{n}.onnx")) for n, path in enumerate(models)
        ]
    if failed := sum(job.exception() is not None for job in jobs):
        print(f"{peer} failed on {failed} of {len(jobs)} models", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
