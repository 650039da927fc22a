"""The model benchmark: the zoo, and SmolLM2's prefill and decode."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from tqdm import tqdm

import fxmlir
from fxmlir.tools.bench import timing, zoo
from fxmlir.tools.bench.results import Result

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _CACHE = 128, 256  # tokens


def measure(
    name: str, group: str, module: torch.nn.Module, inputs: Sequence[torch.Tensor]
) -> Result:
    torch.compiler.reset()
    exported = torch.export.export(module, tuple(inputs)).module()
    racers: dict[str, Any] = {
        "eager": module,
        "inductor": torch.compile(exported, dynamic=False),
        "fxmlir": fxmlir.compile(module, inputs, strict=True),
    }
    expected = module(*inputs)
    for label, racer in racers.items():
        timing.require_agreement(f"{label} on {name}", racer(*inputs), expected, 1e-4)

    def call(racer: Any) -> None:
        racer(*inputs)
        if inputs[0].is_cuda:
            torch.cuda.synchronize()

    calls = {label: functools.partial(call, racer) for label, racer in racers.items()}
    return Result(name, group, "float32", timing.race(calls, rounds=15, turn=0.03))


class DecodeStep(torch.nn.Module):
    """One token against a static cache, whose tensors are this module's buffers."""

    def __init__(self, model: Any, prompt: torch.Tensor) -> None:
        super().__init__()
        self.model = model
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=_CACHE)
        model(prompt, past_key_values=self.cache, use_cache=True)
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{number}", getattr(layer, name), persistent=False)

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> Any:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position[0])
        return self.model(token, past_key_values=self.cache, use_cache=True).logits


def _smollm2(device: str) -> list[Result]:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model = model.to(device).eval().requires_grad_(False)
    prompt = torch.randint(model.config.vocab_size, (1, _PROMPT), device=device)
    prefill = zoo.Positional(model, ("input_ids",), use_cache=False, logits_to_keep=1)
    step = (prompt[:, :1].clone(), torch.tensor([_PROMPT], device=device))
    return [
        measure("prefill", "SmolLM2", prefill, (prompt,)),
        measure("decode", "SmolLM2", DecodeStep(model, prompt), step),
    ]


def run(names: Sequence[str], device: str) -> list[Result]:
    results = []
    with torch.no_grad():
        for name in tqdm(names or [*zoo.MODELS, "smollm2"], disable=None):
            if name == "smollm2":
                results += _smollm2(device)
            elif name in zoo.MODELS:
                module, inputs = zoo.MODELS[name]()
                results.append(
                    measure(name, "zoo", module.to(device), [x.to(device) for x in inputs])
                )
            else:
                raise ValueError(
                    f"no model {name!r}; there are {', '.join(zoo.MODELS)} and smollm2"
                )
    return results
