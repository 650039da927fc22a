"""Packs the frozen weights of a CPU's products in panels: one layout for any number of rows.

    linear(x, w)                       ->  linear(x, unpack_panels(pack_panels(w)))
    linear(x, codes.float() * scales)  ->  the same, for each of `codes` and `scales`

`fold-constants` then computes `pack_panels`, and `decompose` makes views of `unpack_panels`. A
weight that anything else reads is left as it is, since it would be held twice. A lookup of rows
does not count: an embedding that is tied to the output head is packed, and is read from the panels.
"""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass, field, replace

from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import ALL, BF16, BOOL, I8, I32, U8
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.dialects.fx.products import FEW_COLUMNS, PANEL
from fxmlir.passes import decompose
from fxmlir.passes.decompose import convolutions
from fxmlir.passes.rewrite import building, constants
from fxmlir.passes.rewrite.building import Rewriter
from fxmlir.passes.rewrite.matching import Convolution

# For each product: the position of its weight, and whether that has the columns first or last.
_WEIGHTS = {
    "linear": (1, True),
    "_weight_int8pack_mm": (1, True),
    "mm": (1, False),
    "matmul": (1, False),
    "_int_mm": (1, False),
    "addmm": (2, False),
}
_TRANSPOSES = ("t", "transpose", "permute", "numpy_T", "mT")
_LOOKUPS = ("embedding", "index", "index_select")
_SHARED_BY = 8  # of a weight's elements, at least: such a tensor holds scales, and not codes


Use = tuple[ir.Value, ir.Value]  # a value, and its user's result


@dataclass
class _Weight:
    order: list[int]  # the dimensions of the columns, and then those of the depth
    columns: int
    per_word: int
    products: set[ir.Value] = field(default_factory=set)


def _is_transpose(op: ir.Operation) -> bool:
    """Whether it is a view that puts another dimension last."""
    both = (
        building.tensors(op.operands[0], op.result) if building.packet(op) in _TRANSPOSES else None
    )
    return both is not None and both[0].strides[-1:] != both[1].strides[-1:]


@dataclass(frozen=True)
class _Path:
    """From a product back towards its weight."""

    product: ir.Operation
    columns: int  # in all its matrices
    elements: int
    has_columns_first: bool
    is_filter: bool = False
    is_stack: bool = False  # whether the first dimension counts matrices
    is_direct: bool = True  # whether only views have been passed

    def order(self, rank: int) -> list[int]:
        if self.is_filter:
            return [0, *range(2, rank), 1][:rank]
        first = 1 if self.is_stack else 0
        if self.has_columns_first or rank <= first:
            return list(range(rank))
        return [*range(first), rank - 1, *range(first, rank - 1)]

    def per_word(self, type_: Tensor, run: int) -> int:
        """`run` is the length of the innermost dimension of the depth."""
        is_codes = type_.dtype in (I8, U8) and not self.is_shared(type_)
        if is_codes and types.tensor_of(self.product.result).dtype.is_float:
            return 4 if run % 4 == 0 else 1
        return 2 if self.is_direct and type_.dtype is BF16 and run % 2 == 0 else 1

    def is_shared(self, type_: Tensor) -> bool:
        return isinstance(type_.numel, int) and type_.numel * _SHARED_BY <= self.elements

    def layout(self, type_: Tensor) -> _Weight | None:
        """Of a tensor that has some elements of its own for each column."""
        if type_.symbols or not type_.is_dense or type_.dtype not in ALL or type_.dtype is BOOL:
            return None
        order = self.order(len(type_.shape))
        shape = [expr.evaluate(type_.shape[dim], {}) for dim in order]
        leading = list(itertools.accumulate(shape, operator.mul))
        is_flat = bool(shape) and shape[0] % self.columns == 0
        if self.columns not in leading and not is_flat:
            return None
        depth = leading[-1] // self.columns
        run = min(shape[-1], depth)
        return _Weight(order, self.columns, self.per_word(type_, run)) if depth > 1 else None


def _path_from(op: ir.Operation, settings: program.Settings) -> tuple[ir.Value, _Path] | None:
    """For a product whose weight could lie in panels: that operand."""
    convolution = Convolution.match(op, settings)
    is_stack = op.name in native.GROUPED_PRODUCTS
    place = (1, False) if is_stack else _WEIGHTS.get(building.packet(op) or "")
    place = (1, True) if convolution else place
    if place is None or not building.tensors(*op.operands):
        return None
    position, has_columns_first = place
    weight = op.operands[position]
    type_ = types.tensor_of(weight)
    if type_.symbols or not (convolution or len(type_.shape) == (3 if is_stack else 2)):
        return None
    shape = [expr.evaluate(size, {}) for size in type_.shape]
    columns = shape[0 if has_columns_first else -1]
    if convolution:
        groups = convolution.options["groups"]
        is_aligned = groups == 1 or columns % (groups * PANEL) == 0
        if convolutions.is_depthwise(type_.shape, groups) or not is_aligned:
            return None
    if columns <= FEW_COLUMNS or (is_stack and columns % PANEL) or 0 in shape:
        return None
    columns *= shape[0] if is_stack else 1
    is_filter = convolution is not None
    return weight, _Path(op, columns, math.prod(shape), has_columns_first, is_filter, is_stack)


class _Finder:
    def __init__(self, function: ir.Operation, settings: program.Settings) -> None:
        self.settings = settings
        self.fixed = constants.fixed(function)
        self.constant = constants.of_weights(function)
        self.weights: dict[ir.Value, _Weight] = {}
        self.unpacking: set[Use] = set()  # the uses by which a kernel can read panels

    def visit(self, op: ir.Operation) -> None:
        found = _path_from(op, self.settings)
        is_lookup = building.packet(op) in _LOOKUPS and op.operands[0] in self.constant
        if found is None and not is_lookup:
            return
        weight, path = found or (op.operands[0], None)
        is_for_cpu = self.settings.target_of(types.tensor_of(weight).device).arithmetic == "cpu"
        is_held = weight in self.constant and op.result not in self.constant
        if is_for_cpu and is_held and decompose.accepts(op, self.settings):
            self.unpacking.add((weight, op.result))
            self.follow(weight, path)

    def is_held(self, value: ir.Value, path: _Path | None) -> bool:
        """Scales that are made of several tensors, as by a second quantisation, are held whole."""
        op = value.owner.operation
        if native.is_view(op) and op.name != native.INNER_TENSOR:
            return False
        type_ = types.type_of(value)
        is_scale = path is not None and isinstance(type_, Tensor) and path.is_shared(type_)
        return value in self.fixed or (is_scale and len(self.constant[value]) > 1)

    def follow(self, value: ir.Value, path: _Path | None) -> None:
        """Back through views and dequantisation, to the tensors that will be held."""
        op = value.owner.operation
        if not self.is_held(value, path):
            if path is not None:
                is_direct = path.is_direct and native.is_view(op)
                is_first = path.has_columns_first ^ _is_transpose(op)
                path = replace(path, has_columns_first=is_first, is_direct=is_direct)
            for operand in (x for x in op.operands if x in self.constant):
                self.unpacking.add((operand, value))
                self.follow(operand, path)
        elif path is not None and (layout := path.layout(types.tensor_of(value))):
            self.weights.setdefault(value, layout).products.add(path.product.result)

    def has_other_readers(self, value: ir.Value) -> bool:
        """Of it, or of what is computed from it on the way to a product."""
        for user in ops.users(value):
            if building.packet(user) == "_assert_tensor_metadata":
                continue
            if len(user.results) != 1 or (value, user.result) not in self.unpacking:
                return True
            if user.result in self.constant and self.has_other_readers(user.result):
                return True
        return False


def _pack(rewriter: Rewriter, value: ir.Value, weight: _Weight) -> None:
    type_ = types.tensor_of(value)
    words = expr.floordiv(type_.numel, weight.columns * weight.per_word)
    dtype = I32 if weight.per_word > 1 else type_.dtype
    packed_type = Tensor((-(-weight.columns // PANEL), words, PANEL), dtype, device=type_.device)
    least = -128 if type_.dtype is I8 and weight.per_word > 1 else 0
    how = {"order": weight.order, "columns": weight.columns, "per_word": weight.per_word}
    undo = {"size": type_.shape, "stride": type_.strides, "least": least, "dtype": type_.dtype}
    uses = list(value.uses)
    source = value.owner.operation
    with rewriter.in_place_of(source), ir.InsertionPoint.after(source):
        packed = rewriter.call(native.PACK_PANELS, "panels", packed_type, [value], **how)
        whole = rewriter.call(native.UNPACK_PANELS, "unpacked", type_, [packed], **how, **undo)
    for use in uses:
        use.owner.operands[use.operand_number] = whole
    for product in weight.products:
        rewriter.record_change(product.owner.operation)


def pack(rewriter: Rewriter, function: ir.Operation, settings: program.Settings) -> None:
    finder = _Finder(function, settings)
    for op in ops.children(function):
        finder.visit(op)
    packable = [(x, how) for x, how in finder.weights.items() if not finder.has_other_readers(x)]
    for value, weight in packable:
        _pack(rewriter, value, weight)
