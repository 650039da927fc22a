"""Whole pretrained models, as they are served. Each function gives a module and its inputs.

The weights come from the Hugging Face hub. The quantised ones need torchao.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.export import Dim

from fxmlir.tools.bench.zoo import Positional

Workload = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_PROMPT = 128  # tokens
_CACHE = 256
CHAT_CACHE = 2048


class DecodeStep(torch.nn.Module):
    """One token a sequence against a static cache, whose tensors are this module's buffers."""

    def __init__(
        self, model: Any, prompt: torch.Tensor, weight_bytes: int, capacity: int = _CACHE
    ) -> None:
        super().__init__()
        self.model, self.weight_bytes = model, weight_bytes
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=capacity)
        model(prompt, past_key_values=self.cache, use_cache=True)
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{number}", getattr(layer, name), persistent=False)

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> Any:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position[0])
        return self.model(token, past_key_values=self.cache, use_cache=True).logits


class Chat(DecodeStep):
    """Any number of tokens from a position on: a prompt, or one step."""

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> Any:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position[0])
        options = {"use_cache": True, "logits_to_keep": 1}
        return self.model(token, past_key_values=self.cache, **options).logits


def _load(auto: Any, name: str, device: str, dtype: torch.dtype = torch.float32) -> Any:
    return auto.from_pretrained(name, dtype=dtype).to(device).eval().requires_grad_(False)


def _tokens(device: str, *shape: int) -> torch.Tensor:
    return torch.randint(1000, 20_000, shape, generator=torch.Generator().manual_seed(0)).to(device)


def _quantise(model: torch.nn.Module, bits: int) -> None:
    from torchao import quantization

    int4 = torch.int4  # type: ignore[attr-defined]
    in_groups = quantization.IntxWeightOnlyConfig(int4, quantization.PerGroup(32))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig() if bits == 8 else in_groups)


def _language_model(device: str, dtype: torch.dtype, bits: int | None) -> tuple[Any, int]:
    """With the bytes of its linear layers' weights, without any scales."""
    model = _load(transformers.AutoModelForCausalLM, SMOLLM2, device, dtype)
    count = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    if bits:
        _quantise(model, bits)
    return model, count * (bits or 8 * dtype.itemsize) // 8


@torch.no_grad()
def decode(device: str, dtype: torch.dtype, batch: int = 1, bits: int | None = None) -> Workload:
    model, weight_bytes = _language_model(device, dtype, bits)
    prompt = _tokens(device, batch, _PROMPT)
    step = DecodeStep(model, prompt, weight_bytes)
    return step, (prompt[:, :1].clone(), torch.tensor([_PROMPT], device=device))


@torch.no_grad()
def chat(device: str, bits: int | None = None) -> Workload:
    model, weight_bytes = _language_model(device, torch.bfloat16, bits)
    module = Chat(model, _tokens(device, 1, 2), weight_bytes, CHAT_CACHE)
    return module, (_tokens(device, 1, _PROMPT), torch.tensor([0], device=device))


def prefill(device: str, length: int = _PROMPT) -> Workload:
    model = _load(transformers.AutoModelForCausalLM, SMOLLM2, device)
    module = Positional(model, ("input_ids",), use_cache=False, logits_to_keep=1)
    return module.eval(), (_tokens(device, 1, length),)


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


@torch.no_grad()
def mobilenet(device: str) -> Workload:
    """Random weights, with batch norms that have seen one batch, so values keep their scale."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.MobileNetV2Config())
    pixels = torch.randn(4, 3, 224, 224)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1
    model.requires_grad_(False).train()(pixels)
    module = Positional(model, ("pixel_values",)).to(device)
    return module.eval(), (pixels[:1].to(device, copy=True),)


def speech(device: str, name: str) -> Workload:
    module = Positional(_load(transformers.AutoModel, name, device).encoder, ("input_features",))
    return module.eval(), (torch.randn(1, 80, 3000, device=device),)


def with_int8_products(device: str, name: str) -> Workload:
    from torchao import quantization

    module, inputs = SERVING[name](device)
    quantization.quantize_(module, quantization.Int8DynamicActivationInt8WeightConfig())
    return module, inputs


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
    "prefill_1024": functools.partial(prefill, length=1024),
    "whisper_encoder": functools.partial(speech, name="openai/whisper-tiny"),
    "mobilenet_v2": mobilenet,
}
# The same float32 models, to be compiled and called under autocast.
BFLOAT16 = {f"{name}_bf16": make for name, make in SERVING.items()}
CHAT: dict[str, Callable[[str], Workload]] = {
    "chat_bf16": chat,
    "chat_int8": functools.partial(chat, bits=8),
    "chat_int4": functools.partial(chat, bits=4),
}
INT8: dict[str, Callable[[str], Workload]] = {
    "minilm_batch_int8": functools.partial(with_int8_products, name="minilm_batch")
}
GROUPS = {
    "decoding": DECODING,
    "serving": SERVING,
    "bfloat16": BFLOAT16,
    "chat": CHAT,
    "int8": INT8,
}
WORKLOADS = DECODING | SERVING | BFLOAT16 | CHAT | INT8

_BATCH = {0: Dim("batch", max=64)}
_TOKENS = {1: Dim("tokens", max=1024)}
_SENTENCES = _BATCH | {1: Dim("length", max=512)}
# The `dynamic_shapes` of those that are also served at other sizes.
DYNAMIC: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("prefill", "prefill_1024"), ((_TOKENS,),)),
    **dict.fromkeys(("minilm_query", "minilm_batch", *INT8), ((_SENTENCES, _SENTENCES),)),
    **dict.fromkeys(("resnet50", "dinov2", "whisper_encoder", "mobilenet_v2"), ((_BATCH,),)),
    **dict.fromkeys(CHAT, (_TOKENS, None)),
}
DYNAMIC |= {f"{name}_bf16": DYNAMIC[name] for name in SERVING}


def group_of(name: str) -> str:
    return next(group for group, members in GROUPS.items() if name in members)
