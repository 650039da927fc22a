"""Machine code as text. Neither wheel has a disassembler for CPUs, so this takes the system's."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

# What the JIT adds so that Python can call a function, and our own way in.
_GLUE = re.compile(r"<(_mlir_\w+|address)>:")


def _run(command: list[str], binary: bytes) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel").write_bytes(binary)
        done = subprocess.run([*command, path], capture_output=True, text=True, check=False)
    return None if done.returncode else done.stdout


def of_object(binary: bytes) -> str | None:
    """None if there is no `objdump` that can read it."""
    tool = shutil.which("objdump") or shutil.which("llvm-objdump")
    text = tool and _run([tool, "--disassemble", "--reloc", "--no-show-raw-insn"], binary)
    if not text:
        return None
    functions = re.findall(r"^[0-9a-f]+ <.*>:\n(?:.+\n)+", text, re.MULTILINE)
    return "\n".join(function for function in functions if not _GLUE.search(function))


def resources(cubin: bytes) -> dict[str, int]:
    """Those of a thread, by the names that `cuobjdump` has for them: `REG`, `STACK` and so on."""
    import triton

    text = _run([triton.knobs.nvidia.cuobjdump.path, "-res-usage"], cubin) or ""
    return {name: int(count) for name, count in re.findall(r"([A-Z]+):(\d+)", text)}


def of_cubin(binary: bytes) -> str | None:
    """SASS, by the `nvdisasm` that comes with Triton."""
    import triton

    return _run([triton.knobs.nvidia.nvdisasm.path, "--print-code"], binary)
