"""A Hypothesis strategy for random programs of arithmetic, views, reductions and mutation.

A program is run in eager while it is drawn. A step is kept only if eager accepts it and, on these
very values, docs/numerics.md promises its bits: a sum, say, must be exact in any order. Steps that
are only promised to be close are returned, and never used again.
"""

import contextlib
import dataclasses
import math
import re
import string
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.bool, torch.uint8, torch.int8, torch.int16]
_SIZES = [3, 4, 2, 1, 5, 6, 8, 12, 17, 32, 33, 64, 70, 128, 257, 1030, 0]
_LONG = [40_001, 16_385, 32_768, 32_769, 20_000, 65_537, 131_100, 4097, 2049, 1100, 300, 129, 65]
_EDGES = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40, 6e-8, 65504.0, 3e38]
_SCALARS = [2, 0.5, 1, 0, -1, 3, 0.1, -0.0, -2.5, 300, 1e-3, 70000.0, True, "torch.inf"]
_MOST_ELEMENTS = 40_000


def after_no_grad(x, write):
    """`x`, after a block that has no result."""
    with torch.no_grad():
        write()
    return x.view_as(x)


def places(y, most):
    return (y.flatten()[:5] > 0) * most


def apart(x, dim):
    return torch.arange(x.shape[dim] - 1, -1, -2, device=x.device)


def filters(y, *shape):
    """A weight of this shape, made of the elements of `y`."""
    count = math.prod(shape)
    return y.flatten()[torch.arange(count, device=y.device) % y.numel()].view(shape)


def conv1d_gradients(x, weight, stride, groups):
    """Of the input and the weight, for a gradient of signs."""
    grad = F.conv1d(x, weight, None, stride, 1, 1, groups).sign()
    options = None, [stride], [1], [1], False, [0], groups, [True, True, False]
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(grad, x, weight, *options)
    return torch.cat([of_x.flatten(), of_weight.flatten()])


NAMES = {"torch": torch, "F": F, "after_no_grad": after_no_grad, "places": places, "apart": apart}
NAMES |= {"filters": filters, "conv1d_gradients": conv1d_gradients}


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: str  # `small` integers, those with `edges` among them, or `any`
    order: tuple[int, ...]  # of the dimensions in memory
    layout: str

    def make(self, seed):
        generator = torch.Generator().manual_seed(seed)
        shape = [self.shape[dim] for dim in self.order]
        held = [2 * n + 1 for n in shape[:1]] + shape[1:] if self.layout == "gaps" else shape
        held = [n + 1 for n in shape] if self.layout == "offset" else held
        x = torch.randint(-4, 5, held, generator=generator)
        if self.values == "any" and self.dtype.is_floating_point:
            x = torch.randn(held, dtype=torch.float64, generator=generator) * 10
        elif self.values == "any" and self.dtype != torch.bool:
            x = torch.randint(-(2**63), 2**63 - 1, held, generator=generator)
        if self.values != "small" and self.dtype.is_floating_point:
            picks = torch.randint(0, 8 * len(_EDGES), held, generator=generator)
            edges = torch.tensor(_EDGES, dtype=torch.float64)[picks % len(_EDGES)]
            x = torch.where(picks < len(_EDGES), edges, x)
        x = (x > 0 if self.dtype == torch.bool else x).to(self.dtype)
        if shape and self.layout != "dense":
            views = {"gaps": x[1::2], "offset": x[(slice(1, None),) * len(shape)]}
            x = x[:1].expand(shape) if self.layout == "expanded" else views[self.layout]
        return x.permute([self.order.index(dim) for dim in range(len(shape))])


# What must hold of the operands `x` and `y` for a step's result to be promised.


def always(x, y):
    return True


def finite_part(x):
    return x.double().nan_to_num(0, 0, 0)


def sums_exactly(x, y):
    quarters = finite_part(x) * 4
    room = 2**8 if x.element_size() == 2 else 2**22  # eager may round its partial sums
    exact = torch.equal(quarters, quarters.round()) and quarters.abs().sum() < room
    return exact or not x.is_floating_point()


def multiplies_exactly(x, y):
    """Sums of their products are exact in float32, and so are the same in any order."""
    both = torch.cat([x.flatten().double(), y.flatten().double()])
    is_whole = torch.equal(both, both.round()) and bool(both.isfinite().all())
    return is_whole and both.square().sum() < (2**7 if x.element_size() < 4 else 2**21)


def convolves_exactly(x, y):
    """Likewise, where a few elements meet in each sum. Eager may round a 16-bit partial sum."""
    both = torch.cat([x.flatten().double(), y.flatten().double()])
    is_small = torch.equal(both, both.round()) and bool((both.abs() <= 8).all())
    return is_small and x.dtype in (torch.float32, torch.float64)


def is_moderate(x, y):
    return x.is_floating_point() and bool((finite_part(x).abs() <= 16).all())


def is_tame(x, y):
    return is_moderate(x, y) and sums_exactly(x.float(), y) and bool(x.isfinite().all())


def fits_a_byte(x, y):
    return not x.is_floating_point() or bool(((x >= 0) & (x < 127)).all())


def has_no_nan(x, y):
    return not (x.isnan().any() or y.isnan().any())


def divides_integers(x, y):
    """Eager traps on the least integer divided by -1."""
    return not (x.is_floating_point() or y.is_floating_point() or (y.to(torch.int8) == -1).any())


def is_writable(x, y):
    return (
        x.numel()
        == torch.arange(x.untyped_storage().nbytes())
        .as_strided(x.shape, x.stride())
        .unique()
        .numel()
    )


def are_writable(x, y):
    return is_writable(x, y) and is_writable(y, x) and torch.bool not in (x.dtype, y.dtype)


def is_writable_from_y(x, y):
    apart = x.untyped_storage().data_ptr() != y.untyped_storage().data_ptr()
    return apart and is_writable(x, y) and (x.is_floating_point() or not y.is_floating_point())


@dataclass(frozen=True)
class Step:
    text: str
    holds: Callable = always
    exact: bool = True


def steps(*texts, holds=always, exact=True):
    return [Step(text, holds, exact) for text in texts]


# `+ 0` settles the sign of a zero from a minimum or a maximum.
ARITHMETIC = [
    *steps("x + y", "x - y", "x * y", "x / y", "x * y + x", "-x", "x.abs()", "x * x"),
    *steps("x + {s}", "{s} - x", "x * {s}", "x / {s}", "{s} / x", "x.floor()", "x.round()"),
    *steps("x < y", "x == y", "x >= {s}", "x != {s}", "x.isnan()", "x.sign()", "x.relu() + 0"),
    *steps("torch.where(x > y, x, y)", "torch.where(y > 0, x, {s})", "x.masked_fill(y < 1, {s})"),
    *steps("x.maximum(y) + 0", "x.minimum(y) + 0", "x.clamp(-2, {n}) + 0", "x.nan_to_num()"),
    *steps("x & y", "x | y", "x ^ y", "~x", "x << {n}", "x >> y", "x.logical_and(y)"),
    *steps("x.to({f})", "x.to({f})", "x.bool()", "x.to({f}).to({f2})", "x.float().ceil()"),
    *steps("x.to({t})", "x.long()", holds=fits_a_byte),
    *steps("x // y", "x % y", "x.fmod(y)", "x // -{n}0", "x % {n}", holds=divides_integers),
    *steps("x.copysign(y)", "x.signbit()", "x.view({t})", holds=has_no_nan),
    *steps("torch.full_like(x, {n}) * y", "x + torch.arange(x.shape[-1], device=x.device)"),
]
VIEWS = [
    *steps("x.transpose({a}, {b})", "x.permute({order})", "x.unsqueeze({a})", "x.squeeze({a})"),
    *steps("x.flatten({a})", "x.flatten(0, {a})", "x.unflatten({a}, (-1, {k}))", "x.reshape(-1)"),
    *steps("x.unflatten({a}, ({k}, -1))", "x.reshape(x.shape[::-1])", "x.expand({n}, *x.shape)"),
    *steps("x[{at}{i}:]", "x[{at}:{i}]", "x[{at}{i}::{k}]", "x[{at}{i}]", "x[{at}-{n}:]"),
    *steps("x.chunk({k}, {a})[-1]", "x.split({k}, {a})[0]", "x.diagonal({m}, {a}, {b})"),
    *steps("x.unfold({a}, {k}, {n})", "x.expand_as(y)", "x.movedim({a}, -1)"),
    *steps("x.squeeze()", "x.narrow({a}, -{n}, {n})", "x.tensor_split({k}, {a})[1]"),
    *steps("x[{at}:{k}]", "x[{at}{n}:-1]", "x.reshape(x.shape[0], -1)"),
    *steps("x.view({t})", holds=has_no_nan),
]
MOVES = [
    *steps("x.flip({dims})", "x.roll({m}, {a})", "x.roll({n})", "x.contiguous()", "x.clone()"),
    *steps("torch.cat([x, y], {a})", "torch.cat([x * 2, x[{at}:{i}], x], {a})", "x.tril({m})"),
    *steps("torch.stack([x, x * x], {a})", "torch.stack([x, y], -1)", "x.triu({m})"),
    *steps("F.pad(x, ({n}, {m}), value=1)", "F.pad(x, ({m}, 0, {n}, 1))", "x.repeat({counts})"),
    *steps("x.repeat_interleave({n}, {a})", "x.unsqueeze({a}) * x.unsqueeze({b})"),
    *steps("x.slice_scatter(x[{at}{i}:] * 2, {a}, {i})", "x.select_scatter(x[{at}0], {a}, {i})"),
    *steps("x.index_select({a}, (y.flatten()[:5] > 0) * {i})", "x.gather({a}, (x > 0) * {i})"),
    *steps("x[{at}(y.flatten()[:7] > 0) * {i} - 1]", "F.embedding((y > 1).long(), x)"),
    *steps("x.sort({a}).values + 0"),  # stays native, between kernels
]
# `places` has duplicates, and `apart` has none.
SCATTERS = [
    *steps("x.index_copy({a}, apart(x, {a}), x.narrow({a}, 0, apart(x, {a}).shape[0]) * 2)"),
    *steps("x.index_fill({a}, places(y, {i}) - 1, {n})", "x.scatter({a}, (x > 0) * {i}, {n})"),
    *steps("x.index_put((apart(x, 0),), x[:1] * 3)", "x.index_put((x > 0,), x.new_ones(()))"),
    *steps("x.scatter_reduce({a}, (x > 0) * {i}, x.flip({a}), 'amax', include_self={keep}) + 0"),
    *steps(
        "x.index_add({a}, places(y, {i}), x.index_select({a}, places(y, 0)))", holds=sums_exactly
    ),
    *steps("x.scatter_add({a}, (x > 0) * {i}, x) + 0", holds=sums_exactly),
    *steps("x.index_put((places(y, 1),), x[-1:], accumulate=True)", holds=sums_exactly),
    *steps(
        "x.index_copy_({a}, apart(x, {a}), x.narrow({a}, 0, apart(x, {a}).shape[0]) * 2)",
        holds=is_writable,
    ),
    *steps(
        "x.scatter_({a}, (x > 0) * {i}, {n})",
        "x.index_fill_({a}, places(y, {i}), 1)",
        holds=is_writable,
    ),
]
SCANS = [
    *steps("x.cumsum({a})", "x.cumsum({a}) - x.cumsum({a})[{at}-1:]", holds=sums_exactly),
    *steps(
        "x.flip({a}).cumsum({a}).flip({a})", "x.cumsum({a}).cummax({b}).indices", holds=sums_exactly
    ),
    *steps(
        "x.cummax({a}).values + 0",
        "x.cummin({a}).indices",
        "torch.where(x > 0, 1.0, -1.0).cumprod({a})",
    ),
    *steps(
        "x.topk({n}, {a}, largest={keep}).values + 0", "x.gather({a}, x.topk({n}, {a}).indices) + 0"
    ),
]
WINDOWS = [
    *steps("F.max_pool2d(x, ({k}, {n}), {n}, ({k} // 2, 0), ceil_mode={keep}) + 0"),
    *steps(
        "F.max_pool2d(x, {k}, {n}, return_indices=True)[1]",
        "F.max_pool1d(x, {k}, 1, 0, {n}).contiguous() + 0",
    ),
    *steps("F.adaptive_max_pool2d(x, ({k}, {n}), True)[1]", "F.interpolate(x, scale_factor={n})"),
    *steps("F.interpolate(x, size={k} + {n})", "x.unfold({a}, {k}, {n}).amax(-1) + 0"),
    *steps(
        "F.avg_pool2d(x, {k}, {n}, {k} // 2, {keep}, divisor_override=4) + 0", holds=sums_exactly
    ),
    *steps(
        "torch.view_as_real(torch.complex(x, y).conj().flip({a}) * torch.complex(y, x)) + 0",
        holds=multiplies_exactly,
    ),
    *steps("x.to(torch.uint16).view(torch.int16)", "x.to(torch.uint32).to({f})", holds=fits_a_byte),
    *steps("x.to(torch.float8_e8m0fnu).float()"),
]
LISTS = [
    *steps("torch._foreach_add([x, y], [x, y], alpha=2)[{keep}]", "torch._foreach_neg([y, x])[1]"),
    *steps(
        "after_no_grad(x, lambda x=x, y=y: torch._foreach_mul_([x, y, x], 2))", holds=are_writable
    ),
]
# Only with products="fused".
PRODUCTS = steps(
    "x @ y.mT + 0",
    "x.mT @ y + 0",
    "F.linear(x, y, y[:, 0]) + 0",
    "(x * 2) @ x.mT - 1",
    holds=multiplies_exactly,
)
CONVOLUTIONS = steps(
    "F.conv1d(x, y[..., :{k}], None, {n}, {k} // 2) + 0",
    "F.conv1d(x.mT, y.mT[..., :2], padding='same', dilation={n}) + 0",
    "F.conv2d(x, y[..., :{n}, :{k}], None, ({k} - 1, 1), ({n}, 0)) + 0",
    "F.conv1d(x, filters(y, x.shape[-2], 1, {k}), None, {n}, 1, groups=x.shape[-2]) + 0",
    "F.conv2d(x, filters(y, x.shape[-3], 1, {k}, 3), None, {n}, 1, groups=x.shape[-3]) + 0",
    "F.conv2d(F.conv2d(x, filters(y, 9, x.shape[-3], 1, 1)).sign(), filters(y, 5, 9, {n}, 1)) + 0",
    "F.conv_transpose1d(x, filters(y, x.shape[-2], 5, {k}), None, {n}, 1) + 0",
    "conv1d_gradients(x, filters(y, 9, x.shape[-2], {k}), {n}, 1) + 0",
    "conv1d_gradients(x, filters(y, x.shape[-2], 1, {k}), {n}, x.shape[-2]) + 0",
    holds=convolves_exactly,
)
REDUCTIONS = [
    *steps("x.sum({dims}, keepdim={keep})", "x.sum()", "x.sum({a})", holds=sums_exactly),
    *steps("x - x.sum({dims}, keepdim=True)", "y * x.sum({a}, keepdim=True)", holds=sums_exactly),
    *steps("x.amax({dims}, keepdim={keep}) + 0", "x.amin({dims}) + 0", "x.max() + 0"),
    *steps("x - (x.amax({dims}, keepdim=True) + 0)", "x / x.abs().amax({a}, keepdim=True)"),
    *steps("x.argmax({a}, keepdim={keep})", "x.argmin()", "x.min({a}).indices"),
    *steps("x.any({a}, keepdim={keep})", "(x > -4).all({dims})", "(x > y).sum({dims})"),
    *steps("torch.where(x > 0, 1.0, -1.0).prod({a})", "x.count_nonzero({a})"),
]
WRITES = [
    *steps(
        "x.add_({n})", "x.mul_({s})", "x.fill_({n})", "x.neg_()", "x.zero_()", holds=is_writable
    ),
    *steps("x.copy_(x.flip({a}))", "x.sub_(y * 1)", "x.add_(x)", holds=is_writable),
    *steps("x[{at}{i}:].mul_(2)", "x[{at}{i}].fill_(1)", "x.tril_({m})", holds=is_writable),
    *steps("x.masked_fill_(y > 0, {n})", "x.copy_(x.transpose({a}, {b}) * 1)", holds=is_writable),
    *steps("x.sub_(x.amax({dims}, keepdim=True) + 0)", holds=is_writable),
    *steps("x[{at}1:].copy_(x[{at}:-1] * 2)", holds=is_writable),
    *steps(
        "x.reshape(-1).add_({n})", "x.transpose({a}, {b}).contiguous().neg_()", holds=is_writable
    ),
    *steps("after_no_grad(x, lambda x=x: x.mul_({n}))", holds=is_writable),
    *steps("x.add_(y)", "x.mul_(y)", "x.copy_(y)", "x.div_(y)", holds=is_writable_from_y),
]
CLOSE = [
    *steps("x.exp()", "x.tanh()", "x.sigmoid()", "x.sin()", holds=is_moderate, exact=False),
    *steps("x.abs().log()", "x.erf()", "x.softmax({a})", holds=is_moderate, exact=False),
    *steps("x.mean({dims})", "x.var({dims}, correction=0)", holds=is_tame, exact=False),
    *steps("x.float().log_softmax({a})", "x.float().logsumexp({dims})", holds=is_tame, exact=False),
    *steps("F.layer_norm(x.float(), x.shape[{a}:], eps=1.0)", holds=is_tame, exact=False),
    *steps("torch.linalg.vector_norm(x, 2, {dims})", holds=is_tame, exact=False),
]
_FAMILIES = [ARITHMETIC, VIEWS, REDUCTIONS, MOVES, WRITES, ARITHMETIC, VIEWS, REDUCTIONS, CLOSE]
_FAMILIES += [SCATTERS, SCANS, WINDOWS + LISTS, PRODUCTS, CONVOLUTIONS]


@dataclass(frozen=True)
class Line:
    step: Step
    x: int
    y: int

    def run(self, values):
        """Its result, or None if eager refuses it or nothing is promised."""
        x, y = values[self.x], values[self.y]
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
            if self.step.holds(x, y):
                with warnings.catch_warnings(action="ignore"):
                    result = eval(self.step.text, {**NAMES, "x": x, "y": y})
                if self.step.text.startswith("x.view(torch.") and result.isnan().any():
                    return None  # a write through it would show a NaN's payload in the integers
                most = max(_MOST_ELEMENTS, 3 * values[0].numel())
                return result if result.numel() <= most and result.dim() <= 6 else None
        return None


@dataclass(frozen=True, repr=False)
class Program:
    inputs: tuple[Input, ...]
    seed: int
    lines: tuple[Line, ...]
    exact: tuple[int, ...]  # the values that it returns
    close: tuple[int, ...]

    def __repr__(self):
        return "\n".join([*map(repr, self.inputs), f"seed {self.seed}", self.source])

    @property
    def source(self):
        count = len(self.inputs)
        lines = [f"def f({', '.join(f'v{i}' for i in range(count))}):"]
        for i, line in enumerate(self.lines, count):
            lines.append(f"x, y = v{line.x}, v{line.y}; v{i} = {line.step.text}")
        lists = ([f"v{i}" for i in chosen] for chosen in (self.exact, self.close))
        return "\n    ".join([*lines, f"return {', '.join(map(str, lists))}".replace("'", "")])

    @property
    def function(self):
        names = dict(NAMES)
        exec(self.source, names)
        return names["f"]

    @property
    def options(self):
        return (
            {"products": "fused"} if re.search(r" @ |F\.linear|conv\w*[12]d", self.source) else {}
        )

    def arguments(self):
        return tuple(spec.make(self.seed + i) for i, spec in enumerate(self.inputs))

    def first_unpromised(self):
        """The number of the first value that eager refuses or whose bits are not promised."""
        values = list(self.arguments())
        for line in self.lines:
            values.append(line.run(values))
            if values[-1] is None:
                return len(values) - 1
        return None

    def needs(self, value):
        """Whether a result is computed from a value."""
        needed = {*self.exact, *self.close}
        for number, line in reversed(list(enumerate(self.lines, len(self.inputs)))):
            if number in needed:
                needed |= {line.x, line.y} if re.search(r"\by\b", line.step.text) else {line.x}
        return value in needed

    def up_to(self, value):
        """The program that ends with this value."""
        lines = self.lines[: max(value + 1 - len(self.inputs), 0)]
        return dataclasses.replace(self, lines=lines, exact=(value,), close=())

    def with_inputs(self, change):
        """With other values too. `change` gives the new fields of each input."""
        inputs = tuple(dataclasses.replace(x, **change(x)) for x in self.inputs)
        return dataclasses.replace(self, inputs=inputs, seed=self.seed + len(inputs))

    def resized(self, sizes):
        return self.with_inputs(lambda x: {"shape": tuple(sizes.get(n, n) for n in x.shape)})


def _fields(x, a):
    """A strategy for each name in the text of a step on `x`, whose main dimension is `a`."""
    rank = max(x.dim(), 1)
    dim, size = st.integers(0, rank - 1), x.shape[a] if x.dim() else 1
    return {
        "a": lambda: st.just(a),
        "at": lambda: st.just(":, " * a),
        "i": lambda: st.integers(0, max(size - 1, 0)),
        "b": lambda: dim,
        "dims": lambda: st.lists(dim, max_size=2).map(lambda more: sorted({a, *more})),
        "order": lambda: st.permutations(range(x.dim())),
        "counts": lambda: st.lists(st.integers(1, 2), min_size=rank, max_size=rank),
        "keep": st.booleans,
        "n": lambda: st.integers(1, 3),
        "m": lambda: st.integers(-2, 3),
        "k": lambda: st.integers(2, 4),
        "s": lambda: st.sampled_from(_SCALARS),
        "t": lambda: st.sampled_from(DTYPES),
        "f": lambda: st.sampled_from(FLOATS),
        "f2": lambda: st.sampled_from(FLOATS),
    }


@st.composite
def _inputs(draw, large):
    shape, room = [], 400_000 if large else 6000
    ranks = [2, 3, 2, 1, 4] if large else [2, 1, 3, 2, 3, 4, 0, 5, 6]
    for _ in range(draw(st.sampled_from(ranks))):
        sizes = [n for n in _LONG if large and n <= room] or [n for n in _SIZES if n <= room]
        shape.append(draw(st.sampled_from(sizes)))
        room //= max(shape[-1], 1)
    shape, usual, found = draw(st.permutations(shape)), draw(st.sampled_from(FLOATS + DTYPES)), []
    for i in range(draw(st.integers(1, 3))):
        own = shape
        if i and draw(st.booleans()):  # broadcast against the first
            own = [draw(st.sampled_from([n, 1])) for n in shape[draw(st.integers(0, len(shape))) :]]
        dims = range(len(own))
        found.append(
            Input(
                tuple(own),
                draw(st.just(usual) | st.sampled_from(DTYPES)),
                draw(st.sampled_from(["small", "edges", "any"])),
                tuple(draw(st.just(dims) | st.permutations(dims))),
                draw(st.sampled_from(["dense"] * 4 + ["gaps", "offset", "expanded"])),
            )
        )
    return tuple(found)


@st.composite
def programs(draw, large=False):
    """Large ones mostly reduce, along sizes at which schedules split, loop and leave a tail."""
    families, most_steps = (
        ([REDUCTIONS, CLOSE] * 3 + [SCANS] + _FAMILIES, 6) if large else (_FAMILIES, 12)
    )
    inputs, seed = draw(_inputs(large)), draw(st.integers(0, 999))
    values = list(Program(inputs, seed, (), (), ()).arguments())
    lines, usable, close = [], list(range(len(values))), []
    for _ in range(draw(st.integers(2, most_steps))):
        step = draw(st.sampled_from(draw(st.sampled_from(families))))
        x = draw(st.just(usable[-1]) | st.sampled_from(usable[::-1]))
        y = draw(st.sampled_from(usable))
        fields = _fields(values[x], draw(st.integers(0, max(values[x].dim() - 1, 0))))
        names = dict.fromkeys(name for _, name, *_ in string.Formatter().parse(step.text) if name)
        text = step.text.format(**{name: draw(fields[name]()) for name in names})
        line = Line(Step(text, step.holds), x, y)
        if (result := line.run(values)) is not None:
            (usable if step.exact else close).append(len(values))
            lines.append(line)
            values.append(result)
    # The last step computes, so that every program has a kernel.
    lines.append(Line(Step("x * y" if draw(st.booleans()) else "x.clone()"), *usable[-1:] * 2))
    exact = {len(values), *draw(st.lists(st.sampled_from(usable[::-1]), max_size=3))}
    return Program(inputs, seed, tuple(lines), tuple(sorted(exact)), tuple(close))
