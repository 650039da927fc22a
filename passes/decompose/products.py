"""Rules for matrix products, which apply only under `products="fused"`.

Each comes down to one `fx.contract`, or to an `fx.attend` where its left operand is a softmax.
"""

import string
from collections.abc import Callable, Sequence
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import I8, I32, I64, U8, DType
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import native, products, values
from fxmlir.dialects.fx.values import Value
from fxmlir.passes.decompose import routes, softmaxes
from fxmlir.passes.decompose.rules import F, Rule, Site

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update({f"aten.{name}.default": function for name in names})
        return function

    return register


def rounds_shares(site: Site, mixed: Value) -> bool:
    """Whether a softmax that multiplies these values may have their type, as tensor cores need."""
    return site.device != "cpu" and mixed.dtype.is_narrow_float


def contract(site: Site, left: Value, right: Value, dtype: DType) -> Value:
    """Of `[b, m, k]` and `[b, n, k]`, computed in `dtype` and not yet rounded."""
    rows = left.shape[1]
    columns = right.shape[1]
    if (scores := softmaxes.scores_of(left)) is not None and scores.dtype is dtype:
        routes.require_ours(site, left, right)
        rounds = rounds_shares(site, right)
        return values.attend(scores, right.to(dtype), masked="nan", rounds_shares=rounds)
    is_thin = isinstance(columns, int) and columns <= products.FEW_COLUMNS
    if is_thin and not site.is_in_attention and site.ranges.nonnegative(rows - columns - 1):
        return contract(site, right, left, dtype).permute((0, 2, 1))
    routes.require_ours(site, left, right)
    return values.contract(left.to(dtype), right.to(dtype))


def _matmul(site: Site, a: Value, b: Value, dtype: DType | None = None) -> Value:
    """`torch.matmul`, not yet rounded."""
    if dtype is None:
        require(a.dtype is b.dtype, "matrix product: its operands have different dtypes")
        require(not a.dtype.is_quantised and a.dtype.is_float, f"matrix product of {a.dtype}")
    left = a if a.rank > 1 else a.reshape((1, *a.shape))
    right = b if b.rank > 1 else b.reshape((*b.shape, 1))
    right = right.permute((*range(right.rank - 2), right.rank - 1, right.rank - 2))
    stack = values.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*stack, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    if expr.product(right.shape[:-2]) == 1:  # the matrices of `a` are rows of one
        left = left.reshape((1, expr.product(left.shape[:-1]), left.shape[-1]))
        right = right.reshape((1, *right.shape[-2:]))
    else:
        left, right = (
            x.expand((*stack, *x.shape[-2:])).reshape((expr.product(stack), *x.shape[-2:]))
            for x in (left, right)
        )
    return contract(site, left, right, dtype or a.dtype.widened).reshape(shape)


@rule("matmul", "mm", "bmm", "mv")
def matmul(site: Site, a: Value, b: Value) -> Value:
    return _matmul(site, a, b).round_to(site.dtype)


@rule("linear")
def linear(site: Site, x: Value, weight: Value, bias: Value | None) -> Value:
    product = _matmul(site, x, weight.permute((1, 0)) if weight.rank == 2 else weight)
    return (product if bias is None else product + bias.widen()).round_to(site.dtype)


@rule("addmm", "baddbmm", "addmv")
def addmm(site: Site, c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    require(alpha != 0, "matrix product: it is scaled by 0")
    pairs = zip(reversed(c.shape), reversed(site.shape), strict=False)
    fits = c.rank <= len(site.shape) and all(have in (1, want) for have, want in pairs)
    # Eager looks at its shape even where it ignores its elements.
    require(beta != 0 or fits, "matrix product: its unused bias may not broadcast to its result")
    product: Value = _matmul(site, a, b) * alpha
    return (product if beta == 0 else product + c.widen() * beta).round_to(site.dtype)


@rule("_int_mm")
def int_mm(site: Site, a: Value, b: Value) -> Value:
    require(a.dtype in (I8, U8) and b.dtype is I8, "matrix product: it needs int8")
    return _matmul(site, a, b, I32)


@rule("_weight_int8pack_mm")
def weight_int8pack_mm(site: Site, x: Value, weight: Value, scales: Value) -> Value:
    product = _matmul(site, x, weight.permute((1, 0)), x.dtype.widened)
    return (product * scales.widen()).round_to(site.dtype)


@rule("_grouped_mm")
def grouped_mm(
    site: Site,
    a: Value,
    b: Value,
    ends: Value | None = None,
    bias: Value | None = None,
    out_dtype: DType | None = None,
) -> Value:
    """Rows after the last group are zeros, as in transformers' op. ATen leaves them undefined."""
    require(bias is None, "matrix product: a grouped one has a bias")
    if ends is None:
        return matmul(site, a, b)
    require((a.rank, b.rank) == (2, 3), "matrix product: its groups are not of rows")
    require(a.dtype is b.dtype, "matrix product: its operands have different dtypes")
    require(not a.dtype.is_quantised and a.dtype.is_float, f"matrix product of {a.dtype}")
    right = b.permute((0, 2, 1))
    groups = right.shape[0]
    routes.require_ours(site, a.reshape((1, *a.shape)), right, groups)
    ends = ends.to(I64)
    starts = values.concat([values.full((1,), 0, I64), ends.slice(0, 0, groups - 1)], 0)
    product = values.grouped_contract(
        a.widen(), right.widen(), values.checked(ends, starts <= ends, "index")
    )
    is_in_a_group = values.iota(product.shape, values.position(0)) < ends.slice(0, groups - 1, 1)
    return values.where(is_in_a_group, product, 0).round_to(site.dtype)


RULES.update(
    {key(name): grouped_mm for name in native.GROUPED_PRODUCTS for key in (str, native.torch_name)}
)


def _labels(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """A letter for each dimension of each operand, and of the result. Digits stand for `...`."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    counts = [
        x.rank - len(t) + 3 if "..." in t else 0 for t, x in zip(terms, operands, strict=True)
    ]
    require(max(counts) <= len(string.digits), "matrix product: it has too many dimensions")
    dots = string.digits[: max(counts)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    named = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, counts, strict=True)]
    return named, output.replace("...", dots)


@rule("einsum")
def einsum(site: Site, equation: str, operands: Sequence[Value], *, path: Any = None) -> Value:
    require(len(operands) == 2, "matrix product: only an einsum of two operands is fused")
    terms, output = _labels(equation, operands)
    require(all(len(set(t)) == len(t) for t in terms), "matrix product: it takes a diagonal")
    dtype, *others = {x.dtype for x in operands}
    require(not others and not dtype.is_quantised and dtype.is_float, f"matrix product of {dtype}")
    # A dimension of size 1 is broadcast, which is as if it were not there.
    a, b = (
        {label: size for label, size in zip(term, x.shape, strict=True) if size != 1}
        for term, x in zip(terms, operands, strict=True)
    )
    sizes = b | a

    def arranged(x: Value, own: dict[str, expr.Size], groups: Sequence[Sequence[str]]) -> Value:
        labels, wanted = list(own), [label for group in groups for label in group]
        x = x.reshape(tuple(own.values()))
        summed = [at for at, label in enumerate(labels) if label not in wanted]
        x = x.widen().reduce("sum", summed) if summed else x
        x = x.permute([*map(labels.index, wanted), *summed])
        return x.reshape([expr.product(own[label] for label in group) for group in groups])

    batch = [label for label in output if label in a and label in b]
    rows, columns = ([c for c in output if c in own and c not in batch] for own in (a, b))
    if site.settings.typical(expr.product(map(a.__getitem__, rows))) > site.settings.typical(
        expr.product(map(b.__getitem__, columns))
    ):  # neither operand of an einsum is the weight by its place
        a, b, rows, columns, operands = b, a, columns, rows, operands[::-1]
    depth = [label for label in b if label in a and label not in output]
    left = arranged(operands[0], a, (batch, rows, depth))
    right = arranged(operands[1], b, (batch, columns, depth))
    order = [*batch, *rows, *columns]
    product = contract(site, left, right, dtype.widened).reshape([sizes[c] for c in order])
    product = product.permute([order.index(label) for label in output if label in order])
    return product.reshape(site.shape).round_to(site.dtype)
