"""Compile time: from an exported Llama to its first result, in a new process with empty caches."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import torch

import fxmlir
from fxmlir.tools.bench import zoo
from fxmlir.tools.bench.results import CompileTime
from fxmlir.torch_internals import compilers

RUNS = (("inductor", 8), ("fxmlir", 8), ("fxmlir", 80))


def _measure(compiler: str, layers: int, device: str) -> dict[str, float]:
    module, inputs = zoo.lm("llama", {**zoo.GQA, "num_hidden_layers": layers})()
    module, inputs = module.to(device), tuple(x.to(device) for x in inputs)
    graph = torch.export.export(module, inputs).module(check_guards=False)
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    with torch.no_grad():
        if compiler == "fxmlir":
            fxmlir.Pipeline().run(graph)[0](*inputs).cpu()  # its imports are part of the time
        else:
            compilers.inductor_without_guards(graph, inputs)(*inputs).cpu()
    seconds, grown = (
        time.perf_counter() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak,
    )
    return {"seconds": seconds, "megabytes": grown / 1024}


def cold(compiler: str, layers: int, device: str) -> CompileTime:
    with tempfile.TemporaryDirectory() as empty:
        names = "FXMLIR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"
        caches = dict.fromkeys(names, empty)
        command = [sys.executable, "-m", __name__, compiler, str(layers), device]
        output = subprocess.check_output(command, env=os.environ | caches, text=True)
    return CompileTime(compiler, layers, **json.loads(output.splitlines()[-1]))


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], int(sys.argv[2]), sys.argv[3])))
