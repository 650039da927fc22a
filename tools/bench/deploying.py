"""How an archive starts: the first answer of a new process, and stalls after `warm=True`.

python -m fxmlir.tools.bench.deploying [workload]
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import fxmlir

_PROCESSES = 5
_SIZES = 500
_MOST_TOKENS = 2048  # in a batch, so that the noise of a long call is not taken for a stall
# It imports nothing that a service would not.
_FIRST_ANSWER = """
import json, re, sys, time, torch

def resident():
    return int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6

before = resident()
start = time.perf_counter()
import fxmlir
model = fxmlir.load(sys.argv[1])
loaded = time.perf_counter()
with torch.no_grad():
    model(*[torch.ones(1, 12, dtype=torch.long) for _ in range(2)])
print(json.dumps({
    "seconds to load": loaded - start,
    "seconds to the first answer": time.perf_counter() - start,
    "MB resident besides torch's": resident() - before,
    "imports Dynamo or sympy": "torch._dynamo" in sys.modules or "sympy" in sys.modules,
}))
"""


@torch.no_grad()
def write_archive(name: str, path: Path) -> float:
    """Of an encoder of token ids and a mask. Returns the megabytes of its weights."""
    from fxmlir.tools.bench import workloads

    module, inputs = workloads.WORKLOADS[name]("cpu")
    shapes = workloads.DYNAMIC[name]
    fast = fxmlir.compile(module, inputs, dynamic_shapes=shapes, freeze=True, strict=True)
    fxmlir.save(fast, path)
    return sum(weight.nbytes for weight in module.parameters()) / 1e6


def _in_new_process(arguments: list[str], cache: str) -> dict[str, Any]:
    environment = os.environ | {"FXMLIR_CACHE_DIR": cache}
    output = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
    found: dict[str, Any] = json.loads(output.splitlines()[-1])
    return found


def first_answer(path: Path) -> dict[str, dict[str, float]]:
    """Medians, each process with an empty cache being followed by one with what that has left."""
    runs: dict[str, list[dict[str, Any]]] = {"empty cache": [], "filled cache": []}
    for _ in range(_PROCESSES):
        with tempfile.TemporaryDirectory() as cache:
            for found in runs.values():
                found.append(_in_new_process(["-c", _FIRST_ANSWER, str(path)], cache))
    return {
        label: {key: statistics.median(run[key] for run in found) for key in found[0]}
        for label, found in runs.items()
    }


@torch.no_grad()
def stalls(path: Path) -> dict[str, float]:
    """By how much a call at new sizes is slower than the same call again."""
    start = time.perf_counter()
    model = fxmlir.load(path, warm=True)
    warming = time.perf_counter() - start
    draw = random.Random(0)
    sizes = [(b, n) for b in range(1, 65) for n in range(1, 513) if b * n <= _MOST_TOKENS]
    small = [(1, 1), (1, 2), (1, 12), (2, 1)]
    excess = []
    for size in [*small, *draw.sample(sizes, _SIZES - len(small))]:
        inputs = torch.randint(1000, 2000, size), torch.ones(size, dtype=torch.long)
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            model(*inputs)
            seconds.append(time.perf_counter() - start)
        excess.append(1000 * (seconds[0] - seconds[1]))
    return {
        "seconds to load and warm": warming,
        "most ms over its repeat": max(excess),
        "median ms over its repeat": statistics.median(excess),
        "most ms under its repeat, which is noise": -min(excess),
    }


def main(name: str = "minilm_batch") -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.pt2"
        os.environ["FXMLIR_CACHE_DIR"] = str(Path(folder) / "cache")
        weights = write_archive(name, path)
        print(f"{name}: {weights:.1f} MB of weights, in a file of {path.stat().st_size / 1e6:.1f}")
        results = first_answer(path)
        command = ["-m", "fxmlir.tools.bench.deploying", "--stalls", str(path)]
        results[f"warm, {_SIZES} sizes"] = _in_new_process(command, str(Path(folder) / "empty"))
    for label, figures in results.items():
        print(f"{label}:", ", ".join(f"{x:.3g} {key}" for key, x in figures.items()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--stalls"]:
        print(json.dumps(stalls(Path(sys.argv[2]))))
    else:
        main(*sys.argv[1:])
