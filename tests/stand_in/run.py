"""Runs a command with two stand-in GPUs, under torch's CUDA build. It needs a C compiler.

    python tests/stand_in/run.py pytest -m "cuda_host"
    python tests/stand_in/run.py fxmlir check --device cuda

`cuda.c` is the driver, `launches.py` hands our kernels to the PTX simulator, and `aten.py` gives
torch's own ops their values.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def _headers():
    """Torch's wheels have all of CUDA's but `crt/`, which Triton's has."""
    nvidia, triton = (
        Path(next(iter(importlib.util.find_spec(name).submodule_search_locations)))
        for name in ("nvidia", "triton")
    )
    runtime = [path.parent for path in nvidia.glob("*/include/driver_types.h")]
    return [*runtime, triton / "backends/nvidia/include"]


def why_not():
    """What it needs and this machine lacks, if anything."""
    if importlib.util.find_spec("nvidia") is None:
        return "the stand-in for a GPU needs torch's CUDA build"
    return None if shutil.which("cc") else "the stand-in for a GPU needs a C compiler"


def environment(folder):
    """Builds the library in a folder. Returns the variables with which a process uses it."""
    library = Path(folder) / "libcuda.so.1"
    includes = [f"-I{path}" for path in _headers()]
    flags = ["-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, *includes, HERE / "cuda.c", "-o", library], check=True)
    paths = [str(HERE / "site"), str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **os.environ,
        "LD_PRELOAD": str(library),
        "PYTHONPATH": os.pathsep.join(paths),
        "FXMLIR_CACHE_DIR": str(Path(folder) / "cache"),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(subprocess.run(sys.argv[1:], env=environment(folder), check=False).returncode)
