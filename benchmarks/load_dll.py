"""Makes the load times of docs/performance.md: a DLL of the real size, against hashing it."""

import logging
import sys
import tempfile
from pathlib import Path

import relume
from relume.bench import best_seconds
from relume.models.importers.container import file_sha256

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from conformance import synthetic
from containers import frame_records, make_dll

DLL_BYTES = 165_840_496  # build 310.8.0.0
ROUNDS = 7


def main() -> None:
    logging.getLogger("relume").setLevel(logging.ERROR)  # stand-in weights have an unknown hash
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "nvngx_dlssnr.dll"
        image = make_dll({"WEIGHTS_HT": frame_records(synthetic.records(1))})
        path.write_bytes(image.ljust(DLL_BYTES, b"\1"))
        works = {
            "SHA-256 of the file": lambda: file_sha256(path),
            "load_model": lambda: relume.load_model(path),
            "load_model and create_engine": lambda: relume.create_engine(path),
        }
        # They take turns, so that a busy spell on the machine slows each alike.
        rounds = [[best_seconds(work, 1) for work in works.values()] for _ in range(ROUNDS)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    for name, seconds in zip(works, best, strict=True):
        print(f"{name}: {seconds:.2f} s, {seconds / best[0]:.1f} times the hash")


if __name__ == "__main__":
    main()
