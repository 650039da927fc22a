"""The kernel benchmark: each pattern at each size and dtype."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fxmlir
from fxmlir import torch_internals
from fxmlir.diagnosis import examples
from fxmlir.runtime.kernel import memory
from fxmlir.tools.bench import more_patterns, patterns, timing
from fxmlir.tools.bench.results import Result
from fxmlir.torch_internals import compilers

PATTERNS = patterns.PATTERNS | more_patterns.PATTERNS
_MAX_INPUT_SETS = 10


def _without_pool(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Any:
    capacity, memory.pool.capacity = memory.pool.capacity, 0
    try:
        fast = fxmlir.compile(function, inputs, strict=True)
        fast(*inputs)  # the first call chooses the allocators
    finally:
        memory.pool.capacity = capacity
    return fast


def _rivals(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
    def inductor(options: dict[str, Any]) -> Any:
        return compilers.inductor_without_guards(make_fx(function)(*inputs), inputs, options)

    torch.compiler.reset()
    found = {
        "inductor": inductor({}),
        "fxmlir_fast": fxmlir.compile(function, inputs, strict=True, numerics="fast"),
    }
    if inputs[0].is_cpu:  # under a CUDA graph, guards cost nothing and there is no pool
        found["torch_compile"] = torch.compile(function, dynamic=False)
        found["fxmlir_no_pool"] = _without_pool(function, inputs)
    else:
        found["inductor_pdl"] = inductor(timing.DEPENDENT_LAUNCH)
    return found


@torch.no_grad()
def measure(
    name: str, rows: int, dtype: torch.dtype, device: str, *, against_inductor: bool = True
) -> Result:
    torch.manual_seed(0)
    with torch.device(device):
        function, inputs = PATTERNS[name](rows, dtype)
    racers: dict[str, Any] = {
        "eager": function,
        "fxmlir": fxmlir.compile(function, inputs, strict=True),
    }
    racers |= _rivals(function, inputs) if against_inductor else {}
    written = examples.duplicate(inputs)
    expected = function(*written)
    for label, racer in racers.items():
        # Those that skip bfloat16's intermediate roundings are further from eager.
        limit = 1e-3 if dtype is torch.float32 or label in ("fxmlir", "fxmlir_no_pool") else 5e-2
        actual = racer(*(own := examples.duplicate(inputs)))
        timing.require_agreement(f"{label} on {name}", (actual, own), (expected, written), limit)
    moved = sum(tensor.nbytes for tensor in torch_internals.tree_leaves((inputs, expected)))
    del expected, written, actual, own

    def copy() -> timing.Call:
        source = torch.randn(moved // 8, device=device)
        return functools.partial(torch.empty_like(source).copy_, source)

    calls = {label: functools.partial(racer, *inputs) for label, racer in racers.items()}
    if device == "cpu":
        seconds = timing.race({**calls, "copy": copy()})
    else:
        cache = torch.cuda.get_device_properties(device).L2_cache_size
        count = min(math.ceil(4 * cache / moved), _MAX_INPUT_SETS)
        sets = [[tensor.clone() for tensor in inputs] for _ in range(count)]
        cycles = {label: [functools.partial(r, *s) for s in sets] for label, r in racers.items()}
        seconds = timing.race_graphs({**cycles, "copy": [copy() for _ in sets]})
        if rows == 1:  # the GPU keeps up, so this is the cost of a call in Python
            seconds |= {f"{label}_call": t for label, t in timing.race(calls, rounds=5).items()}
    group = f"{rows} row{'s' * (rows != 1)}" + ", more patterns" * (name in more_patterns.PATTERNS)
    return Result(name, group, str(dtype).removeprefix("torch."), seconds, moved)
