"""Compile time, in a new process with empty caches.

It is that from an exported Llama to its first result, and that of an optimizer's first step.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import fxmlir
from fxmlir.tools.bench import zoo
from fxmlir.tools.bench.results import CompileTime, OptimizerCompileTime
from fxmlir.torch_internals import compilers

RUNS = (("inductor", 8), ("fxmlir", 8), ("fxmlir", 80))
OPTIMIZER_RUNS = ((20, True), (200, True), (20, False), (200, False))  # tensors, and `foreach`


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


def _parameter(number: int, device: str) -> torch.nn.Parameter:
    """Matrices, biases and filters, hardly two of one shape."""
    width = 16 + 3 * number
    shape = [(width, 96), (width,), (64, width), (width,), (width, 8, 3, 3)][number % 5]
    parameter = torch.nn.Parameter(torch.randn(shape, device=device))
    parameter.grad = torch.randn_like(parameter)
    return parameter


def _measure_optimizer(tensors: int, device: str, foreach: bool) -> dict[str, float]:
    """Our time is that of compiling each traced graph, and of its first call."""
    from fxmlir.dynamo.caching import TracedGraph

    ours = 0.0

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal ours
            start = time.perf_counter()
            result = method(*args, **kwargs)
            ours += time.perf_counter() - start
            return result

        return call

    parameters = [_parameter(number, device) for number in range(tensors)]
    optimizer = torch.optim.AdamW(parameters, foreach=foreach)
    optimizer.step()
    compiling = mock.patch.object(TracedGraph, "__init__", timed(TracedGraph.__init__))
    calling = mock.patch.object(TracedGraph, "__call__", timed(TracedGraph.__call__))
    with compiling, calling:
        start = time.perf_counter()
        torch.compile(optimizer.step, backend="fxmlir")()
        parameters[0].cpu()
        return {"our_seconds": ours, "seconds": time.perf_counter() - start}


_MEASURES: dict[str, Callable[..., dict[str, float]]] = {
    "model": _measure,
    "optimizer": _measure_optimizer,
}


def _in_new_process(measure: str, *args: object) -> Any:
    with tempfile.TemporaryDirectory() as empty:
        names = "FXMLIR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"
        caches = dict.fromkeys(names, empty)
        command = [sys.executable, "-m", __name__, measure, json.dumps(args)]
        output = subprocess.check_output(command, env=os.environ | caches, text=True)
    return json.loads(output.splitlines()[-1])


def cold(compiler: str, layers: int, device: str) -> CompileTime:
    return CompileTime(compiler, layers, **_in_new_process("model", compiler, layers, device))


def cold_optimizer(tensors: int, device: str, *, foreach: bool) -> OptimizerCompileTime:
    times = _in_new_process("optimizer", tensors, device, foreach)
    return OptimizerCompileTime(tensors, foreach, **times)


if __name__ == "__main__":
    print(json.dumps(_MEASURES[sys.argv[1]](*json.loads(sys.argv[2]))))
