"""How far a kernel may be from eager.

No count of ULPs suits every element: a sum that cancels, or a rounding of a sigmoid, turns one ULP
into millions. So the bound is measured. The eager ops run again, with every op that is not promised
to be exact nudged by a few ULPs, and each element may differ by a multiple of what that does to it
(stochastic arithmetic). Where all ops are exact, nothing is nudged, and the bound is zero.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Interpreter, Node

from fxmlir import torch_internals
from fxmlir.frontend import effects

_MOVES = (
    "clone copy contiguous cat stack flip roll repeat pad constant_pad_nd tril triu "
    "embedding gather index index_select where masked_fill fill zero "
    "eq ne lt le gt ge isnan isinf logical_and logical_or logical_not "
    "abs neg relu clamp clamp_min clamp_max minimum maximum amin amax min max argmin argmax "
    "floor ceil trunc sign full full_like zeros zeros_like ones ones_like scalar_tensor"
)
_NEVER_ROUND = frozenset(_MOVES.split())
_ROUND_AS_EAGER = frozenset({"add", "sub", "rsub", "mul", "div", "to", "_to_copy", "type_as"})
_NUDGE = 4  # ULPs of float32 or float64. A narrower type, which is rounded from those, gets one.
_MARGIN = 4
_TRIALS = 16  # at most; they stop once every element is accounted for


@dataclass(frozen=True)
class Difference:
    """Between one result of a kernel and eager's."""

    ulps: float  # the most, of an element or of a typical one, whichever is larger
    beyond: int = 0  # how many elements differ by more than rounding explains
    index: tuple[int, ...] = ()  # of the worst of those, and `ulps` is then in its own
    actual: float = 0
    expected: float = 0


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _typical(x: Tensor) -> Tensor:
    """The mean magnitude of the finite elements, leaving out the huge ones of a mask."""
    sizes = x.double().abs()
    return sizes[sizes < 1e30].mean().nan_to_num()


def _ulp(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        return torch.ones_like(magnitude)
    info = torch.finfo(dtype)
    return magnitude.nan_to_num().clamp(info.tiny, info.max).log2().floor().exp2() * info.eps


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """In float64. Two NaNs are 0 apart, and a NaN is infinitely far from a number."""
    if not a.is_floating_point():  # float64 cannot tell all integers apart
        return (a.double() - b.double()).abs().clamp(min=1) * (a != b)
    a, b = a.double(), b.double()
    gap = (a - b).abs().nan_to_num(math.inf, math.inf)
    return gap.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


class Nudged(Interpreter):
    """Runs a graph with rounding errors of its own."""

    def __init__(self, graph: Graph, *, fast: bool) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self.fast, self.generator = fast, torch.Generator().manual_seed(0)

    def is_exact(self, node: Node) -> bool:
        if not isinstance(op := node.target, torch_internals.OpOverload):
            return True
        name = effects.name_of(op).removesuffix("_")
        return not self.fast if name in _ROUND_AS_EAGER else op.is_view or name in _NEVER_ROUND

    def move(self, x: Tensor, step: Tensor) -> Tensor:
        signs = torch.randint(2, x.shape, generator=self.generator, device="cpu") * 2 - 1
        return torch.empty_like(x).copy_(x.double() + signs.to(x.device) * step)

    def operand(self, x: Any) -> Any:
        """Stands for the errors of a sum's partial results, which scale with its terms."""
        if not _is_float(x) or x.element_size() < 4:
            return x
        size = x.double().abs()
        # These end the domains of functions, and a step out of one would excuse anything.
        inside = (size != 0) & (size != 1) & (size < torch.finfo(x.dtype).max)
        return self.move(x, _NUDGE * _ulp(size, x.dtype) * inside)

    def result(self, x: Any) -> Any:
        if not _is_float(x):
            return x
        step = _ulp(x.double().abs(), x.dtype) * (_NUDGE if x.element_size() >= 4 else 1)
        computed_in = torch.float64 if x.dtype is torch.float64 else torch.float32
        cancelled = _typical(x) * torch.finfo(computed_in).eps  # as in `1 + erf(x)`
        return self.move(x, step + _NUDGE * cancelled)

    def run_node(self, node: Node) -> Any:
        if self.is_exact(node):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        found = self.call_function(node.target, tuple(map(self.operand, args)), kwargs)
        return torch_internals.tree_map(self.result, found)


def _summarize(actual: Tensor, expected: Tensor, gap: Tensor, room: Tensor) -> Difference:
    if not gap.any():
        return Difference(0)
    magnitude, beyond = expected.double().abs(), gap > room
    if not beyond.any():
        unit = _ulp(magnitude.maximum(_typical(expected)), expected.dtype)
        return Difference(float((gap / unit).max()))
    worst = gap.masked_fill(~beyond, 0).argmax()
    index = tuple(map(int, torch.unravel_index(worst, gap.shape)))
    ulps = float((gap / _ulp(magnitude, expected.dtype))[index])
    return Difference(ulps, int(beyond.sum()), index, actual[index].item(), expected[index].item())


def compare(
    actual: Sequence[Tensor], expected: Sequence[Tensor], nudged: Callable[[], Sequence[Tensor]]
) -> list[Difference]:
    """`nudged` computes `expected` again, each time with other rounding errors."""
    gaps = list(map(_distance, actual, expected))
    rooms = [torch.zeros_like(gap) for gap in gaps]
    for _ in range(_TRIALS):
        if all((gap <= room).all() for gap, room in zip(gaps, rooms, strict=True)):
            break
        moved = map(_distance, nudged(), expected)
        rooms = [room.maximum(_MARGIN * by) for room, by in zip(rooms, moved, strict=True)]
    return list(map(_summarize, actual, expected, gaps, rooms))
