"""Seeded cases that look for a shape or a layout in which a kernel loses to eager.

Each is one op, or a short chain from a real model, on a tensor of `[batch, channels, height,
width]`. Case 17 of seed 0 is the same on every machine.
"""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim

import fxmlir
from fxmlir.report import REPORT
from fxmlir.tools.bench import timing
from fxmlir.tools.bench.results import Cliff

SLOW = 0.9  # times eager's speed; a case under it is timed again, for longer
_AWKWARD = (2, 3, 10, 49, 197)
_CHANNELS = (*_AWKWARD, 32, 64, 320, 512)
_WIDTHS = (*_AWKWARD, 7, 32, 64, 128, 768, 4096, 50_257)
_ELEMENTS = (1 << 15, 1 << 22)


def _of_any(function: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _of_positive(function: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda p: function(p)


def _groups(x: Tensor) -> int:
    return math.gcd(x.shape[1], 32)


def _rms_norm(x: Tensor, w: Tensor) -> Tensor:
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _shuffle(x: Tensor) -> Any:
    groups = math.gcd(x.shape[1], 2)
    return x.unflatten(1, (groups, -1)).transpose(1, 2).contiguous().flatten(1, 2)


def _rope(x: Tensor, w: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * w + torch.cat((-x[..., half:], x[..., :half]), -1) * w


# Their arguments are named for what they get: `x` and `y` are alike, `p` is such a tensor that is
# positive, `c` has a number for each channel, and `w` one for each column.
OPS: dict[str, Callable[..., Any]] = {
    **{
        f.__name__: _of_any(f)
        for f in (
            *(torch.exp, torch.tanh, torch.sigmoid, torch.sinh, torch.erf, torch.erfc, torch.sin),
            *(torch.relu, F.gelu, F.silu, F.softplus, F.mish, F.elu, F.hardswish),
        )
    },
    **{f.__name__: _of_positive(f) for f in (torch.log, torch.log1p, torch.rsqrt)},
    "pow": lambda p: p**1.7,
    "add": lambda x, y: x + y,
    "divide": lambda x, p: x / p,
    "cast": lambda x: x.to(torch.bfloat16 if x.dtype is torch.float32 else torch.float32),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "cat channels": lambda x, y: torch.cat((x, y), 1),
    "cat columns": lambda x, y: torch.cat((x, y), -1),
    "transpose": lambda x: x.transpose(2, 3).clone(memory_format=torch.contiguous_format),
    "merge heads": lambda x: x.transpose(1, 2).clone(memory_format=torch.contiguous_format),
    "channel shuffle": lambda x: _shuffle(x).relu(),
    "pad": lambda x: F.pad(x, (1, 1, 1, 1)),
    "sum of rows": lambda x: x.sum(-1),
    "sum of channels": lambda x: x.sum(1),
    "bias gradient": lambda x: x.sum((0, 2, 3)),
    "amax": lambda x: x.amax(-1),
    "argmax": lambda x: x.argmax(-1),
    "variance": lambda x: x.var(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "softmax": lambda x: x.softmax(-1),
    "softmax of channels": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "masked softmax": lambda x, w: (x * 0.125 + w).softmax(-1),
    "layer norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "add, layer norm": lambda x, y, w: F.layer_norm(x + y, w.shape, w, w),
    "rms norm": _rms_norm,
    "group norm, silu": lambda x, c: F.silu(F.group_norm(x, _groups(x), c, c)),
    "batch norm, relu": lambda x, c: F.batch_norm(x, c, c * c + 1, c, c).relu(),
    "squeeze, excite": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "bias, gelu": lambda x, w: F.gelu(x + w),
    "swiglu": lambda x, y: F.silu(x) * y,
    "rope": _rope,
    "max pool": lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
    "average pool": lambda x: F.avg_pool2d(x, 2),
    "upsample": lambda x: F.interpolate(x, scale_factor=2.0),
}
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat((x, x), -1)[..., : x.shape[-1]],
}


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    layout: str
    dtype: torch.dtype
    is_dynamic: bool  # in its batch and its height

    @classmethod
    def draw(cls, seed: int, number: int) -> "Case":
        pick = random.Random(f"{seed} {number}")
        op, layout = pick.choice(list(OPS)), pick.choice(list(LAYOUTS))
        dtype, is_dynamic = pick.choice((torch.float32, torch.bfloat16)), pick.random() < 0.3
        while True:
            choices = (1, 2, 3, 8), _CHANNELS, (*_AWKWARD, 7, 32, 128), _WIDTHS
            if _ELEMENTS[0] <= math.prod(shape := tuple(map(pick.choice, choices))) <= _ELEMENTS[1]:
                return cls(op, shape, layout, dtype, is_dynamic)

    def __str__(self) -> str:
        parts = self.op, "x".join(map(str, self.shape)), self.layout, str(self.dtype)[6:]
        return "; ".join((*parts, *["dynamic"] * self.is_dynamic))

    @property
    def _roles(self) -> tuple[str, ...]:
        code = OPS[self.op].__code__
        return code.co_varnames[: code.co_argcount]

    def inputs(self, device: str) -> tuple[Tensor, ...]:
        def make(role: str) -> Tensor:
            shape = {"c": self.shape[1:2], "w": self.shape[3:]}.get(role, self.shape)
            x = torch.randn(shape, device=device)
            x = (x.abs() + 0.1 if role == "p" else x).to(self.dtype)
            return LAYOUTS[self.layout](x) if x.dim() > 1 else x

        torch.manual_seed(0)
        return tuple(map(make, self._roles))

    def compile(self, inputs: tuple[Tensor, ...], **options: Any) -> Any:
        dims = {0: Dim.AUTO, 2: Dim.AUTO}
        shapes = tuple(dims if x.dim() > 1 else None for x in inputs) if self.is_dynamic else None
        return fxmlir.compile(OPS[self.op], inputs, dynamic_shapes=shapes, strict=True, **options)


@torch.no_grad()
def measure(case: Case, device: str) -> Cliff:
    inputs = case.inputs(device)
    racers = {"eager": OPS[case.op], "fxmlir": case.compile(inputs)}
    limit = 1e-4 if case.dtype is torch.float32 else 2e-2
    timing.require_agreement("fxmlir", racers["fxmlir"](*inputs), racers["eager"](*inputs), limit)
    calls = {label: functools.partial(racer, *inputs) for label, racer in racers.items()}
    for rounds in (7, 31):
        if device == "cpu":
            seconds = timing.race(calls, rounds, turn=0.004)
        else:
            seconds = timing.race_graphs({label: [call] for label, call in calls.items()}, rounds)
        if seconds["eager"] >= SLOW * seconds["fxmlir"]:
            break
    kernels = len(racers["fxmlir"].meta[REPORT].calls)
    return Cliff(str(case), seconds["fxmlir"], seconds["eager"], kernels)
