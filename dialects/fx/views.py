"""ATen's views: which ops they are, and where the elements of each one's result lie.

`decompose` and the rewrites take the ops of each `Kind` from here, and `plan` takes their rules.

A rule works from the op's arguments and its operand's layout, never from the type that tracing
recorded for its result, which an edit of the graph may have left stale. It gives the very strides
that eager does, those of dimensions of size 1 included, since torch chooses kernels by them.

Where the answer depends on a symbolic size, a rule takes the case of the example inputs and records
that as a condition. `x[:, :n]` of a float32[4, 512] is a [4, n] with strides [512, 1] and offset 0,
provided that `n - 1 >= 0` and `512 - n >= 0`. No rule is for empty tensors.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Expr, Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.core.types import Shape, contiguous_strides

# These give a view of their first argument when they can, and a copy otherwise.
VIEW_OR_COPY = frozenset(
    {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "type_as", "sum_to_size"}
)
_TO_THE_END = 2**62  # tracing writes `x[1:]` with an end of at least this


class Kind(enum.Enum):
    IDENTITY = "gives its operand as it is"
    RESHAPE = "keeps the elements and their row-major order"
    EXPAND = "repeats elements along dimensions of size 1"
    SLICE = "keeps a range of one dimension"
    PERMUTE = "reorders dimensions"
    TRANSPOSE = "swaps two dimensions"
    SELECT = "drops a dimension"
    BITCAST = "reads the same bytes as another dtype"


@dataclass(frozen=True)
class Layout:
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Size = 0  # in elements, from the first of the tensor that it is a view of

    @property
    def rank(self) -> int:
        return len(self.shape)

    def taking(self, dims: Sequence[int]) -> Layout:
        shape, strides = (tuple(of[dim] for dim in dims) for of in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    @property
    def is_contiguous(self) -> bool:
        kept = self.taking([dim for dim, size in enumerate(self.shape) if size != 1])
        return kept.strides == contiguous_strides(kept.shape)


class Conditions:
    """What the sizes of a call must meet: each of `found` is at least 0."""

    def __init__(
        self, ranges: Ranges, example: Callable[[Size], int], found: Iterable[Size] = ()
    ) -> None:
        self.ranges, self.example = ranges, example
        self.found = dict.fromkeys(found)

    def decide(self, e: Size) -> bool:
        """Whether `e >= 0`. Unless that can be proved, it must be as in the example."""
        holds = self.example(e) >= 0
        if not self.ranges.nonnegative(condition := e if holds else -1 - e):
            self.found[condition] = None
        return holds

    def demand(self, e: Size, problem: str) -> None:
        require(self.decide(e), problem)

    def exclude_one(self, size: Size) -> None:
        """For a size that, were it 1, would have eager give other strides."""
        if isinstance(size, Expr):
            self.demand(size - 2, f"the size {size} is 1 in the example, and may not be later")


Rule = Callable[..., Layout]  # takes the conditions, the operand and then the op's other arguments
R = TypeVar("R", bound=Rule)


@dataclass(frozen=True)
class View:
    kind: Kind
    rule: Rule


VIEWS: dict[str, View] = {}  # by the name of an op in the IR


def packets(*kinds: Kind) -> frozenset[str]:
    """The views of these kinds, as `squeeze` for `aten.squeeze.dim`."""
    return frozenset(name.split(".")[1] for name, view in VIEWS.items() if view.kind in kinds)


def overloads(kind: Kind) -> list[str]:
    """The views of a kind, as `t` for `aten.t.default` and `select.int` for `aten.select.int`."""
    names = (name for name, view in VIEWS.items() if view.kind is kind)
    return [name.removeprefix("aten.").removesuffix(".default") for name in names]


def _view(kind: Kind, *overloads: str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        VIEWS.update({f"aten.{name}": View(kind, rule) for name in overloads})
        return rule

    return register


def _dim(dim: Any, rank: int) -> int:
    rank = max(rank, 1)
    require(type(dim) is int and -rank <= dim < rank, f"it has no dimension {dim}")
    return int(dim % rank)


def _sizes(sizes: Any) -> Shape:
    valid = isinstance(sizes, tuple) and all(type(size) in (int, Expr) for size in sizes)
    require(valid, "one of its sizes is not known to be an integer")
    return tuple(sizes)


def _spliced(items: Shape, start: int, stop: int, *new: Size) -> Shape:
    return (*items[:start], *new, *items[stop:])


@_view(Kind.IDENTITY, "alias.default")
def _alias(conditions: Conditions, x: Layout) -> Layout:
    return x


@_view(Kind.IDENTITY, "contiguous.default")
def _contiguous(conditions: Conditions, x: Layout, memory_format: Any = None) -> Layout:
    require(memory_format in (None, {"torch": "contiguous_format"}), "it names a memory format")
    require(x.is_contiguous, "it has to copy")
    return x


def _resolved(conditions: Conditions, sizes: Any, numel: Size) -> Shape:
    """Sizes that multiply to `numel`, with any -1 among them worked out."""
    shape = _sizes(sizes)
    given = [size for size in shape if size != -1]
    for size in given:
        conditions.demand(size - 1, "its result is empty")
    require(len(shape) - len(given) <= 1, "more than one of its sizes is -1")
    if len(given) < len(shape):
        known = expr.product(given)
        rest = expr.exact_quotient(numel, known)
        if rest is None:
            require(isinstance(known, int), f"{known} is not known to divide {numel}")
            rest = expr.floordiv(numel, known)
        shape = tuple(rest if size == -1 else size for size in shape)
    gap = expr.product(shape) - numel
    for side in (gap, -gap):
        conditions.demand(side, "it changes the number of elements")
    return shape


@_view(Kind.RESHAPE, "reshape.default")
def reshape(conditions: Conditions, x: Layout, shape: Any) -> Layout:
    """Cuts `x` into blocks of dimensions that step evenly, and shares each out among the new ones.

    A [2, 3, 8] with strides [72, 24, 1] has the blocks [2, 3] and [8]. As a [6, 2, 4] it has the
    strides [24, 4, 1]. As a [2, 24] it would need a dimension across two blocks, and so a copy.
    """
    shape = _resolved(conditions, shape, expr.product(x.shape))
    pending, strides = list(shape), list[Size]()  # both are used from the last dimension on
    step, block = x.strides[-1] if x.rank else 1, expr.product(())
    for dim in reversed(range(1, x.rank)):
        block *= x.shape[dim]
        if x.shape[dim - 1] != 1 and x.strides[dim - 1] != block * step:
            shared = expr.product(())
            while pending and (shared != block or pending[-1] == 1):
                strides.append(shared * step)
                shared *= pending.pop()
            require(shared == block, "it has to copy")
            for size in (x.shape[dim - 1], *pending[-1:]):  # one of size 1 would join this block
                conditions.exclude_one(size)
            step, block = x.strides[dim - 1], 1
    outer = (stride * step for stride in contiguous_strides(pending))
    return replace(x, shape=shape, strides=(*outer, *reversed(strides)))


@_view(Kind.RESHAPE, "view.default", "_unsafe_view.default")
def _view_as(conditions: Conditions, x: Layout, size: Any) -> Layout:
    return reshape(conditions, x, size)


@_view(Kind.RESHAPE, "flatten.using_ints")
def _flatten(conditions: Conditions, x: Layout, start_dim: Any = 0, end_dim: Any = -1) -> Layout:
    start, stop = _dim(start_dim, x.rank), _dim(end_dim, x.rank) + 1
    require(start < stop, "its dimensions are out of order")
    if x.rank and stop - start == 1:
        return x
    return reshape(conditions, x, _spliced(x.shape, start, stop, expr.product(x.shape[start:stop])))


@_view(Kind.RESHAPE, "unflatten.int")
def _unflatten(conditions: Conditions, x: Layout, dim: Any, sizes: Any) -> Layout:
    require(x.rank and sizes, "it has no dimension to split, or none to make")
    dim = _dim(dim, x.rank)
    parts = _resolved(conditions, sizes, x.shape[dim])
    return reshape(conditions, x, _spliced(x.shape, dim, dim + 1, *parts))


@_view(Kind.RESHAPE, "squeeze.default", "squeeze.dim", "squeeze.dims")
def _squeeze(conditions: Conditions, x: Layout, dim: Any = None) -> Layout:
    given = range(x.rank) if dim is None else dim if isinstance(dim, tuple) else (dim,)
    dims = {_dim(each, x.rank) for each in given}
    require(len(dims) == len(given), "it names a dimension twice")
    return x.taking(
        [d for d in range(x.rank) if d not in dims or conditions.decide(x.shape[d] - 2)]
    )


@_view(Kind.RESHAPE, "unsqueeze.default")
def _unsqueeze(conditions: Conditions, x: Layout, dim: Any) -> Layout:
    dim = _dim(dim, x.rank + 1)
    stride = x.shape[dim] * x.strides[dim] if dim < x.rank else 1
    shape, strides = _spliced(x.shape, dim, dim, 1), _spliced(x.strides, dim, dim, stride)
    return replace(x, shape=shape, strides=strides)


@_view(Kind.EXPAND, "expand.default")
def _expand(conditions: Conditions, x: Layout, size: Any, implicit: Any = False) -> Layout:
    wanted = _sizes(size)
    require(len(wanted) >= x.rank, "it has too few sizes")
    shape, strides = list[Size](), list[Size]()  # from the last dimension on
    for from_end, target in enumerate(reversed(wanted), start=1):
        if from_end <= x.rank:
            have, stride = x.shape[-from_end], x.strides[-from_end]
            target = have if target == -1 else target
        else:
            have, stride = 1, shape[-1] * strides[-1] if x.rank else 0
        if target != have:
            require(have == 1, f"it cannot stretch {have} to {target}")
            conditions.demand(target - 1, "its result is empty")
            if stride != 0:
                conditions.exclude_one(target)
            stride = 0
        shape.append(target)
        strides.append(stride)
    return replace(x, shape=tuple(reversed(shape)), strides=tuple(reversed(strides)))


def _bound(conditions: Conditions, index: Any, size: Size) -> Size:
    """An end of a slice, from 0 to `size`."""
    (index,) = _sizes((index,))
    if not conditions.decide(index):
        return index + size if conditions.decide(index + size) else 0
    is_past_any_size = isinstance(index, int) and index >= _TO_THE_END
    return size if is_past_any_size or not conditions.decide(size - index) else index


@_view(Kind.SLICE, "slice.Tensor")
def _slice(
    conditions: Conditions,
    x: Layout,
    dim: Any = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Layout:
    require(x.rank, "it has no dimension to slice")
    require(type(step) is int and 0 < step < 2**31, f"its step is {step}")
    dim = _dim(dim, x.rank)
    size, stride = x.shape[dim], x.strides[dim]
    first = 0 if start is None else _bound(conditions, start, size)
    last = size if end is None else _bound(conditions, end, size)
    conditions.demand(last - first - 1, "its result is empty")
    shape = _spliced(x.shape, dim, dim + 1, expr.ceildiv(last - first, step))
    strides = _spliced(x.strides, dim, dim + 1, stride * step)
    return Layout(x.dtype, shape, strides, x.offset + first * stride)


@_view(Kind.SELECT, "select.int")
def _select(conditions: Conditions, x: Layout, dim: Any, index: Any) -> Layout:
    require(x.rank, "it has no dimension to select from")
    dim, (index,) = _dim(dim, x.rank), _sizes((index,))
    if not conditions.decide(index):
        index += x.shape[dim]
    for room in (index, x.shape[dim] - 1 - index):
        conditions.demand(room, "its index is out of range")
    kept = x.taking([d for d in range(x.rank) if d != dim])
    return replace(kept, offset=x.offset + index * x.strides[dim])


@_view(Kind.PERMUTE, "permute.default")
def _permute(conditions: Conditions, x: Layout, dims: Any) -> Layout:
    order = [_dim(dim, x.rank) for dim in _sizes(dims)]
    require(sorted(order) == list(range(x.rank)), "it does not name each dimension once")
    return x.taking(order)


@_view(Kind.TRANSPOSE, "transpose.int")
def _transpose(conditions: Conditions, x: Layout, dim0: Any, dim1: Any) -> Layout:
    a, b = _dim(dim0, x.rank), _dim(dim1, x.rank)
    return x.taking([{a: b, b: a}.get(dim, dim) for dim in range(x.rank)])


@_view(Kind.TRANSPOSE, "t.default")
def _t(conditions: Conditions, x: Layout) -> Layout:
    require(x.rank <= 2, "it has more than two dimensions")
    return x.taking(range(x.rank)[::-1])


@_view(Kind.BITCAST, "view.dtype")
def _bitcast(conditions: Conditions, x: Layout, dtype: Any) -> Layout:
    """To another width, it would depend on where in its storage `x` starts, which no type says."""
    require(isinstance(dtype, DType) and x.dtype.has_width_of(dtype), "it changes the element size")
    return replace(x, dtype=dtype)


def apply(name: str, conditions: Conditions, x: Layout, *args: Any, **kwargs: Any) -> Layout:
    """The result of a view. Raises `Unsupported`, with the reason, if only running it can tell."""
    try:
        return VIEWS[name].rule(conditions, x, *args, **kwargs)
    except TypeError:
        raise Unsupported("its arguments do not fit its schema") from None
