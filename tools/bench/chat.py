"""A chat's one module, with a dynamic number of tokens: its prompt, its steps and its memory."""

import copy
import functools
import tempfile
from pathlib import Path
from typing import Any

import torch

import fxmlir
from fxmlir.diagnosis import peak
from fxmlir.tools.bench import models, serving, timing, workloads
from fxmlir.tools.bench.results import Chatted

_MEGABYTE = 1 << 20


def _exact_weight(weight: Any) -> torch.Tensor:
    """In float64, from the codes and the scales if it is one of torchao's."""
    if not hasattr(weight, "qdata"):
        return weight.double()  # type: ignore[no-any-return]
    codes = weight.qdata.double().unflatten(1, (weight.scale.shape[1], -1))
    zero = 0 if weight.zero_point is None else weight.zero_point[..., None]
    exact: torch.Tensor = ((codes - zero) * weight.scale[..., None]).flatten(1)
    return exact


def _in_float64(model: torch.nn.Module) -> torch.nn.Module:
    wide = copy.deepcopy(model)
    for layer in wide.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(_exact_weight(layer.weight), requires_grad=False)
    return wide.double()


def _error(fast: Any, module: workloads.Chat, prompt: torch.Tensor) -> float:
    """Of the logits of the last 16 tokens, given one by one, as a multiple of eager's."""
    first = prompt.shape[1] - 16
    exact = _in_float64(module.model)(prompt, use_cache=False).logits[:, first:]
    errors = []
    for chat in (fast, module):
        chat(prompt[:, :first].clone(), torch.tensor([0], device=prompt.device))
        places = torch.arange(first, prompt.shape[1], device=prompt.device).split(1)
        logits = torch.cat([chat(prompt[:, at], at.clone()) for at in places], 1)
        errors.append(float((logits - exact).norm()))
    return errors[0] / errors[1]


def _prompt_operations(model: Any, tokens: int) -> int:
    """In the linear layers. The head sees only the last token."""
    layers = (x for x in model.model.modules() if isinstance(x, torch.nn.Linear))
    return int(2 * (tokens * sum(x.weight.numel() for x in layers) + model.lm_head.weight.numel()))


@torch.no_grad()
def measure(name: str, choices: models.Choices) -> Chatted:
    module, (prompt, start) = models.workload(name, choices.device)
    assert isinstance(module, workloads.Chat)
    options: dict[str, Any] = {"strict": True, "freeze": True}
    shapes = workloads.DYNAMIC[name]
    fast = fxmlir.compile(module, (prompt, start), dynamic_shapes=shapes, **options)
    token = prompt[:, :1].clone()
    after_prompt = start + prompt.shape[1]
    static = fxmlir.compile(module, (token, after_prompt), **options)
    with tempfile.TemporaryDirectory() as folder:
        fxmlir.save(fast, path := Path(folder) / "chat.pt2")
        path.chmod(0o444)  # so that it is not copied to the cache
        loaded = fxmlir.load(path)
    error = _error(fast, module, prompt) if "float64" in choices.contenders else None
    calls: dict[str, timing.Call] = {
        "prompt": functools.partial(fast, prompt, start),
        "step": functools.partial(fast, token, after_prompt),
        "loaded": functools.partial(loaded, token, after_prompt),
        "static": functools.partial(static, token, after_prompt),
        "full": functools.partial(fast, token, start + workloads.CHAT_CACHE - 1),
        "read": models.reader(module.weight_bytes, prompt.device),
    }
    seconds = timing.race(models.awaited(calls, prompt.device), choices.rounds, turn=0.05)
    operations = _prompt_operations(module.model, prompt.shape[1])
    is_on_cpu = choices.device == "cpu"
    return Chatted(
        name,
        "chat",
        seconds,
        models.native_products(fast),
        error,
        operations / peak.operations_a_second() if is_on_cpu else None,
        sum(x.nbytes for x in (*fast.parameters(), *fast.buffers())) / _MEGABYTE,
        serving.peak_megabytes(calls["prompt"]),
    )
