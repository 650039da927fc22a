"""The training benchmark: a forward pass, a backward pass and a step of AdamW, all compiled."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fxmlir.tools.bench import serving, timing, zoo
from fxmlir.tools.bench.results import Comparison, Result

MODELS = ("llama_sdpa", "resnet")


def _stepper(name: str, device: str, backend: str | None) -> Callable[[], torch.Tensor]:
    """For a model of its own. Each call gives the loss."""
    module, given = zoo.MODELS[name]()
    module, inputs = module.to(device).train().requires_grad_(), [x.to(device) for x in given]
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-5)

    def loss(*inputs: torch.Tensor) -> torch.Tensor:
        result = module(*inputs)
        if inputs[0].is_floating_point():
            return F.mse_loss(result, torch.ones_like(result))
        return F.cross_entropy(result.flatten(0, 1), inputs[0].roll(-1, 1).flatten())

    parts: list[Any] = [loss, optimizer.step]
    forward, update = (
        torch.compile(part, backend=backend, dynamic=False) if backend else part for part in parts
    )

    def step() -> torch.Tensor:
        found: torch.Tensor = forward(*inputs)
        torch.autograd.backward(found)
        update()
        optimizer.zero_grad()
        if found.is_cuda:
            torch.cuda.synchronize()
        return found.detach()

    return step


def _racers(name: str, device: str) -> dict[str, timing.Call]:
    torch.compiler.reset()
    racers: dict[str, timing.Call] = {b: _stepper(name, device, b) for b in ("fxmlir", "inductor")}
    racers["eager"] = _stepper(name, device, None)
    with timing.without_tf32():
        losses = {label: [step() for _ in range(3)] for label, step in racers.items()}
    for label, found in losses.items():
        timing.require_agreement(f"{label} on {name}", found, losses["eager"], 1e-3)
    return racers


def step_time(name: str, device: str) -> Result:
    seconds = timing.race(_racers(name, device), turn=0.1)
    return Result(name, "training", "float32", seconds)


def step_memory(name: str) -> Comparison:
    """From here on, this process gives freed blocks back at once, which makes it slower."""
    ctypes.CDLL(None).mallopt(serving.M_MMAP_THRESHOLD, 1 << 14)
    peaks = {label: serving.peak_megabytes(step) for label, step in _racers(name, "cpu").items()}
    return Comparison(f"{name}: peak MiB of a step", peaks)
