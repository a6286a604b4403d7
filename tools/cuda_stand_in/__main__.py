"""`python tools/cuda_stand_in COMMAND...` runs a command and its children on the stand-in."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from warmpipe.system.toolchain import cuda_header_folders

HERE = Path(__file__).absolute().parent
KERNELS = HERE.parents[1] / "build/stand-in-kernels"  # Kept, so that a later run can load a graph.


def prepare(folder: Path) -> dict[str, str]:
    """Builds the library in `folder`, and returns the environment that uses it."""
    library = folder / "libcuda.so.1"
    includes = [f"-I{headers}" for headers in cuda_header_folders()]
    flags = ["-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-Wl,-z,lazy"]
    subprocess.run(["gcc", *flags, *includes, HERE / "driver.c", "-o", library], check=True)
    KERNELS.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(KERNELS)
    # torch calls each entry point of this group when it is imported.
    metadata = folder / "cuda_stand_in-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: cuda_stand_in\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ncuda = cuda_stand_in:install\n")
    (folder / HERE.name).symlink_to(HERE)
    return {
        "CUDA_STAND_IN": str(folder),
        "CUDA_STAND_IN_LEDGER": str(folder / "ledger"),
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_MANAGER": "cuda_stand_in.triton_cache:KeepingIR",
        "OMP_NUM_THREADS": "1",
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="cuda-stand-in-") as work:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | prepare(Path(work))))
