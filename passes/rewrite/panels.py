"""Packs the frozen weights of a CPU's products in panels: one layout for any number of rows.

    linear(x, w)                       ->  linear(x, unpack_panels(pack_panels(w)))
    linear(x, codes.float() * scales)  ->  the same, for each of `codes` and `scales`

`fold-constants` then computes `pack_panels`, and `decompose` makes views of `unpack_panels`. A
weight that anything else reads is left as it is, since it would be held twice. An embedding does
not count: a table that is tied to the output head is packed, and its rows are read from the panels.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import ALL, BF16, BOOL, I32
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
_READ_ANY_LAYOUT = ("embedding", "_assert_tensor_metadata")


@dataclass
class _Weight:
    order: list[int]  # the dimension of the columns, and then those of the depth
    is_direct: bool  # whether only views lie between it and its product
    uses: set[tuple[ir.Value, ir.Value]] = field(default_factory=set)  # a value, and its user's
    products: set[ir.Value] = field(default_factory=set)


def _is_transpose(op: ir.Operation) -> bool:
    both = (
        building.tensors(op.operands[0], op.result) if building.packet(op) in _TRANSPOSES else None
    )
    return both is not None and len(both[0].shape) == 2 and both[0].strides != both[1].strides


@dataclass(frozen=True)
class _Path:
    """From a product back towards its weight."""

    product: ir.Value
    uses: frozenset[tuple[ir.Value, ir.Value]]
    has_columns_first: bool
    is_filter: bool
    is_direct: bool = True


def _path_from(op: ir.Operation, settings: program.Settings) -> tuple[ir.Value, _Path] | None:
    """For a product whose weight could lie in panels: that operand."""
    if convolution := Convolution.match(op, settings):
        shape = types.tensor_of(convolution.weight).shape
        groups = convolution.options["groups"]
        is_aligned = groups == 1 or expr.mod(shape[0], groups * PANEL) == 0
        if convolutions.is_depthwise(shape, groups) or not is_aligned:
            return None
        weight = convolution.weight
        has_columns_first = True
    elif (name := building.packet(op)) in _WEIGHTS and building.tensors(*op.operands):
        position, has_columns_first = _WEIGHTS[name]
        weight = op.operands[position]
        if len(types.tensor_of(weight).shape) != 2:
            return None
    else:
        return None
    uses = frozenset({(weight, op.result)})
    return weight, _Path(op.result, uses, has_columns_first, is_filter=convolution is not None)


class _Finder:
    def __init__(self, function: ir.Operation, settings: program.Settings) -> None:
        self.settings = settings
        self.fixed = constants.fixed(function)
        self.constant = constants.of_weights(function)
        self.weights: dict[ir.Value, _Weight] = {}

    def visit(self, op: ir.Operation) -> None:
        if (found := _path_from(op, self.settings)) is None:
            return
        weight, path = found
        is_for_cpu = self.settings.target_of(types.tensor_of(weight).device).arithmetic == "cpu"
        is_held = weight in self.constant and op.result not in self.constant
        if is_for_cpu and is_held and decompose.accepts(op, self.settings):
            self.follow(weight, path)

    def follow(self, value: ir.Value, path: _Path) -> None:
        """Back through views and dequantisation, to the tensors that will be held."""
        op = value.owner.operation
        is_view = native.is_view(op) and op.name != native.INNER_TENSOR
        if value not in self.fixed or is_view:
            for operand in (x for x in op.operands if x in self.constant):
                further = replace(
                    path,
                    uses=path.uses | {(operand, value)},
                    has_columns_first=path.has_columns_first ^ _is_transpose(op),
                    is_direct=path.is_direct and is_view,
                )
                self.follow(operand, further)
        elif (rank := len(types.tensor_of(value).shape)) > 1:
            order = list(range(rank)) if path.has_columns_first else [rank - 1, *range(rank - 1)]
            if path.is_filter:
                order = [0, *range(2, rank), 1]
            weight = self.weights.setdefault(value, _Weight(order, path.is_direct))
            weight.uses |= path.uses
            weight.products.add(path.product)


def _has_no_other_reader(weight: _Weight) -> bool:
    for value in {value for value, _ in weight.uses}:
        for user in ops.users(value):
            is_known = len(user.results) == 1 and (value, user.result) in weight.uses
            if not is_known and building.packet(user) not in _READ_ANY_LAYOUT:
                return False
    return True


def _pack(rewriter: Rewriter, value: ir.Value, weight: _Weight) -> None:
    type_ = types.tensor_of(value)
    columns, *rest = (type_.shape[dim] for dim in weight.order)
    depth = expr.product(rest)
    if not (isinstance(columns, int) and isinstance(depth, int) and type_.is_dense):
        return
    if columns <= FEW_COLUMNS or depth < 2 or type_.dtype not in ALL or type_.dtype is BOOL:
        return
    is_paired = weight.is_direct and type_.dtype is BF16 and expr.mod(rest[-1], 2) == 0
    shape = -(-columns // PANEL), depth // 2 if is_paired else depth, PANEL
    packed_type = Tensor(shape, I32 if is_paired else type_.dtype, device=type_.device)
    uses = list(value.uses)
    source = value.owner.operation
    with rewriter.in_place_of(source), ir.InsertionPoint.after(source):
        how = {"order": weight.order, "is_paired": is_paired}
        packed = rewriter.call(native.PACK_PANELS, "panels", packed_type, [value], **how)
        layout = {"size": type_.shape, "stride": type_.strides}
        whole = rewriter.call(native.UNPACK_PANELS, "unpacked", type_, [packed], **layout, **how)
    for use in uses:
        use.owner.operands[use.operand_number] = whole
    for product in weight.products:
        rewriter.record_change(product.owner.operation)


def pack(rewriter: Rewriter, function: ir.Operation, settings: program.Settings) -> None:
    finder = _Finder(function, settings)
    for op in ops.children(function):
        finder.visit(op)
    packable = [(x, weight) for x, weight in finder.weights.items() if _has_no_other_reader(weight)]
    for value, weight in packable:
        _pack(rewriter, value, weight)
