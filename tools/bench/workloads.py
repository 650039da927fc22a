"""Whole pretrained models, as they are served. Each function gives a module and its inputs.

The weights come from the Hugging Face hub. The quantised ones need torchao.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from fxmlir.tools.bench.zoo import Positional

Workload = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_PROMPT, _CACHE = 128, 256  # tokens


class DecodeStep(torch.nn.Module):
    """One token a sequence against a static cache, whose tensors are this module's buffers."""

    def __init__(self, model: Any, prompt: torch.Tensor, weight_bytes: int) -> None:
        super().__init__()
        self.model, self.weight_bytes = model, weight_bytes
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=_CACHE)
        model(prompt, past_key_values=self.cache, use_cache=True)
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{number}", getattr(layer, name), persistent=False)

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> Any:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position[0])
        return self.model(token, past_key_values=self.cache, use_cache=True).logits


def _load(auto: Any, name: str, device: str, dtype: torch.dtype = torch.float32) -> Any:
    return auto.from_pretrained(name, dtype=dtype).to(device).eval().requires_grad_(False)


def _tokens(device: str, *shape: int) -> torch.Tensor:
    return torch.randint(1000, 20_000, shape, generator=torch.Generator().manual_seed(0)).to(device)


def _quantise(model: torch.nn.Module, bits: int) -> None:
    from torchao import quantization

    int4 = torch.int4  # type: ignore[attr-defined]
    in_groups = quantization.IntxWeightOnlyConfig(int4, quantization.PerGroup(32))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig() if bits == 8 else in_groups)


@torch.no_grad()
def decode(device: str, dtype: torch.dtype, batch: int = 1, bits: int | None = None) -> Workload:
    """Its `weight_bytes` are those of its linear layers, without any scales."""
    model = _load(transformers.AutoModelForCausalLM, SMOLLM2, device, dtype)
    count = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    if bits:
        _quantise(model, bits)
    prompt = _tokens(device, batch, _PROMPT)
    step = DecodeStep(model, prompt, count * (bits or 8 * dtype.itemsize) // 8)
    return step, (prompt[:, :1].clone(), torch.tensor([_PROMPT], device=device))


def prefill(device: str) -> Workload:
    model = _load(transformers.AutoModelForCausalLM, SMOLLM2, device)
    module = Positional(model, ("input_ids",), use_cache=False, logits_to_keep=1)
    return module.eval(), (_tokens(device, 1, _PROMPT),)


def encoder(device: str, name: str, batch: int, length: int) -> Workload:
    mask = torch.ones(batch, length, dtype=torch.long, device=device)
    mask[1:, -3:] = 0
    module = Positional(
        _load(transformers.AutoModel, name, device), ("input_ids", "attention_mask")
    )
    return module.eval(), (_tokens(device, batch, length), mask)


def image(device: str, name: str) -> Workload:
    module = Positional(_load(transformers.AutoModel, name, device), ("pixel_values",))
    return module.eval(), (torch.randn(1, 3, 224, 224, device=device),)


DECODING: dict[str, Callable[[str], Workload]] = {
    "decode_f32": functools.partial(decode, dtype=torch.float32),
    "decode_bf16": functools.partial(decode, dtype=torch.bfloat16),
    "decode_bf16_batch4": functools.partial(decode, dtype=torch.bfloat16, batch=4),
    "decode_int8": functools.partial(decode, dtype=torch.bfloat16, bits=8),
    "decode_int4": functools.partial(decode, dtype=torch.bfloat16, bits=4),
}
SERVING: dict[str, Callable[[str], Workload]] = {
    "prefill": prefill,
    "minilm_query": functools.partial(encoder, name=_MINILM, batch=1, length=16),
    "minilm_batch": functools.partial(encoder, name=_MINILM, batch=8, length=128),
    "resnet50": functools.partial(image, name="microsoft/resnet-50"),
    "dinov2": functools.partial(image, name="facebook/dinov2-small"),
}
WORKLOADS = DECODING | SERVING
