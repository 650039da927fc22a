"""Defines the block ops, each with what makes it valid. `blocks` says how they work together."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from fxmlir.dialects.core import attributes, expr, multiplies, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, F32, I16, I32, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import traits
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import BlockAxes, Dot, For, Grid, Placement

_AXIS = re.compile(r"[a-z][0-9]*")
_BLOCK_OPS = (*blocks.HELD, blocks.YIELD, blocks.CONTINUE_IF, blocks.BIND, blocks.LOOK_UP)
_ADDRESSED = ("kernel.load", "kernel.store", "kernel.index", "kernel.when", "kernel.check")
_MOST_ACCUMULATORS = 64
_MOST_STAGES = 8


def _grid_around(op: ir.Operation) -> Grid:
    grid = blocks.enclosing_grid(op)
    require(grid is not None, "must be in a kernel.grid")
    assert grid is not None
    return grid


def _symbols(grid: Grid) -> Collection[str]:
    return list(grid.function.symbols)


def _require_in_scope(found: Iterable[Size], *scopes: Collection[str]) -> None:
    unknown = expr.symbols_of(found).difference(*scopes)
    require(not unknown, f"names {min(unknown, default='')!r:.80}, which is not in scope")


def _require_block_axes(op: ir.Operation, axes: Collection[str]) -> None:
    """Their extents must be known where the op stands, each from the axes before it."""
    grid = _grid_around(op)
    known = grid.block_axes
    require(len(set(axes)) == len(axes), "names an axis twice")
    outside = set(blocks.names_in_scope(op)).difference(known).union(_symbols(grid))
    for axis in axes:
        require(axis in known, f"names {axis!r:.80}, which is not a block axis of its grid")
        _require_in_scope([known[axis].extent], outside)
        outside.add(axis)


def _is_power_of_two(count: int) -> bool:
    return count > 0 and count.bit_count() == 1


def _verify_grid(op: ir.Operation) -> None:
    """Runs for each point of `axes`, on blocks whose `block_axes` have `block_extents`.

    No extent of a block exceeds its entry in `block_sizes`.
    """
    require(op.parent.name == "func.func", "must stand directly in a function")
    grid = Grid(op)
    require(len(grid.axis_names) == len(grid.axis_extents), "needs an extent for each axis")
    counts = set(map(len, (grid.block_names, grid.block_extents, grid.block_sizes)))
    require(len(counts) == 1, "needs an extent and a size for each block axis")
    require(grid.phase >= 0, "needs a phase of 0 or more")
    require(0 < grid.stages <= _MOST_STAGES, f"needs from 1 to {_MOST_STAGES} stages")
    loops = [For(child).axis for child in grid.body if child.name == blocks.FOR]
    names = [*grid.axis_names, *grid.block_names, *loops]
    names += (blocks.Bind(child).name for child in blocks.named(grid.body, blocks.BIND))
    require(all(map(_AXIS.fullmatch, names)), "needs axes with names like i0")
    names += _symbols(grid)
    require(len(set(names)) == len(names), "gives one name to two axes or sizes")
    _require_in_scope(grid.extents.values(), _symbols(grid))
    require(_is_power_of_two(grid.lanes * grid.warps), "needs powers of two of lanes and warps")
    ranges = grid.ranges
    for axis in grid.block_axes.values():
        fits = axis.size > 0 and ranges.nonnegative(axis.size - axis.extent)
        require(fits, f"has an extent along {axis.name} that may exceed its size")
    for name in dict.fromkeys(child.name for child in grid.body):
        is_arithmetic = name.startswith(("arith.", "math.")) and name in traits.TABLE
        require(is_arithmetic or name in (*_ADDRESSED, *_BLOCK_OPS), f"cannot hold '{name}'")


def verify_axes(grid: Grid) -> None:
    """Each op must be given all the axes along which its operands vary."""
    varies = BlockAxes(grid)

    def require_within(op: ir.Operation, value: ir.Value | None, axes: Iterable[str]) -> None:
        extra = set(varies[value] if value is not None else ()).difference(axes)
        require(not extra, f"has a '{op.name}' whose operand varies along {min(extra, default='')}")

    for op in grid.body:
        if op.name == blocks.STAGE:
            require_within(op, op.operands[0], blocks.Sweep(op).axes)
        elif op.name in (blocks.CONTINUE_IF, blocks.BIND):
            require_within(op, op.operands[0], ())
        elif op.name == blocks.FOR:
            loop = For(op)
            for values in (op.operands, loop.yielded):
                for value, axes in zip(values, loop.carries, strict=True):
                    require_within(op, value, axes)
        elif op.name == blocks.DOT:
            dot = Dot(op)
            require_within(op, dot.left, (dot.rows, *dot.groups, *dot.left_depth))
            require_within(op, dot.right, (dot.columns, *dot.groups, *dot.depth))
            require_within(op, dot.total, (dot.rows, dot.columns))
            for value in dot.per_group:
                require_within(op, value, (dot.rows, dot.columns, *dot.groups))


def _verify_for(op: ir.Operation) -> None:
    """Runs for each point of `axis` in order, and carries blocks from one step to the next."""
    grid = _grid_around(op)
    loop = For(op)
    body = ops.children(op)
    require(body and body[-1].name == blocks.YIELD, "must end in a kernel.yield")
    require(len(loop.carries) == len(op.operands), "needs axes for each block")
    wanted = [value.type for value in op.operands]
    for values in (loop.arguments, loop.yielded, op.results):
        require([value.type for value in values] == wanted, "must keep the types that it carries")
    outside = set(blocks.names_in_scope(op)).difference(grid.block_axes)
    _require_in_scope([loop.extent], outside, _symbols(grid))
    for axes in loop.carries:
        _require_block_axes(op, axes)


def _verify_yield(op: ir.Operation) -> None:
    """Ends a step of a `kernel.for`, with the blocks for the next."""
    require(op.parent.name == blocks.FOR, "must be in a kernel.for")
    require(ops.children(op.parent)[-1] == op, "must be the last op of its loop")


def _verify_continue_if(op: ir.Operation) -> None:
    """Where its operand is true, goes on to the loop's next step with the same blocks."""
    require(op.parent.name == blocks.FOR, "must be in a kernel.for")
    require(attributes.dtype_of(op.operands[0].type) is BOOL, "needs a condition")


def _verify_bind(op: ir.Operation) -> None:
    """Gives `name` to its operand, which is from 0 to `most`, for the expressions after it."""
    require(op.parent.name == blocks.GRID, "must stand directly in a kernel.grid")
    require(attributes.dtype_of(op.operands[0].type) is I64, "needs an index")
    _require_in_scope([blocks.Bind(op).most], _symbols(_grid_around(op)))


def _verify_stage(op: ir.Operation) -> None:
    """Yields its operand, which a CPU computes once, into an array over `axes`.

    With `transposes`, it does so in vectors along the first of them.
    """
    require(op.result.type == op.operands[0].type, "must keep its operand's type")
    require(attributes.dtype_of(op.result.type) is not BOOL, "cannot hold conditions")
    require(
        _is_power_of_two(blocks.Sweep(op).lanes(_grid_around(op))), "needs a power of two of lanes"
    )
    axes = blocks.Sweep(op).axes
    _require_block_axes(op, axes)
    merged = blocks.Sweep(op).merged
    require(0 < merged <= max(len(axes), 1), "cannot merge more axes than it has")
    for low in map(_grid_around(op).block_axes.__getitem__, axes[len(axes) - merged + 1 :]):
        is_short = low.extent == low.size and _is_power_of_two(low.size)
        require(is_short, "can merge only a last axis of a power of two")
    if blocks.Sweep(op).transposes:
        known = [_grid_around(op).block_axes[axis] for axis in axes]
        fits = op.name == blocks.STAGE and blocks.can_transpose(known, merged, _grid_around(op))
        require(fits, "can transpose only into whole vectors")


def _verify_reduce(op: ir.Operation) -> None:
    """Folds a block over `axes`, by `kind`. A maximum may pass over NaNs."""
    require(blocks.Sweep(op).kind in ("sum", "max"), "needs the kind 'sum' or 'max'")
    require(blocks.Sweep(op).axes, "needs an axis")
    _verify_stage(op)


def _verify_look_up(op: ir.Operation) -> None:
    """`kernel.look_up(table, index)` is the right operand of a CPU's dot of 16-bit integers.

    `table` is staged along one axis of 16, and `index` is within that.
    """
    table = ops.producer(op.operands[0], blocks.STAGE)
    axes = _grid_around(op).block_axes
    sizes = [axes[name].size for name in blocks.Sweep(table).axes] if table else []
    require(sizes == [blocks.TABLE_ENTRIES], f"needs a staged table of {blocks.TABLE_ENTRIES}")
    dtypes = {attributes.dtype_of(x.type) for x in (*op.operands, op.result)}
    require(dtypes == {I16}, "needs 16-bit integers")
    for use in op.result.uses:
        user = use.owner.operation
        is_right = user.name == blocks.DOT and use.operand_number == 1
        is_paired = is_right and Dot(user).instruction and Dot(user).lane_axis == Dot(user).columns
        require(is_paired, "must be the right operand of a dot with lanes along its columns")


def _verify_dot(op: ir.Operation) -> None:
    """`kernel.dot(left, right, total, scale, correction, offset)` adds a product to `total`.

    For each point of `groups` in turn, it sums `left * right` over `depth`, and adds
    `(sum + correction) * scale + offset`. Any of the last operands may be left out. No product is
    rounded. With a scale in float32, a CPU may sum integers.
    """
    require(len(op.operands) <= 6, "takes at most six operands")
    require(len(op.operands) <= 4 or Dot(op).instruction, "can have a correction only on a CPU")
    dot = Dot(op)
    require(dot.depth, "needs an axis to sum over")
    _require_block_axes(op, (dot.rows, dot.columns, *dot.groups, *dot.depth))
    if dot.flat_depth:
        _require_block_axes(op, (dot.rows, dot.flat_depth))
        require(_grid_around(op).function.processor == "gpu", "can have a flat depth only on a GPU")
    require(dot.left.type == dot.right.type, "needs operands of one type")
    sums = (dot.total, *dot.per_group)
    require(all(x.type == op.result.type for x in sums), "needs its result's type in its total")
    if dot.instruction:
        _verify_tile(dot, _grid_around(op).block_axes)


def _verify_tile(dot: Dot, axes: dict[str, blocks.Axis]) -> None:
    known = multiplies.BY_NAME
    require(dot.instruction in known, f"needs an instruction among {tuple(known)}")
    instruction = known[dot.instruction]
    total = attributes.dtype_of(dot.total.type)
    is_converted = total is F32 and dot.scale is not None and dot.lane_axis == dot.columns
    has_types = attributes.dtype_of(dot.left.type) is instruction.operand
    has_types &= total is instruction.accumulator or (
        is_converted and instruction.accumulator is I32
    )
    require(has_types, "lacks its instruction's types")
    is_once = len(dot.per_group) < 2 or dot.lane_axis == dot.columns
    require(is_once, "would add its correction to each lane of a sum")
    require(_is_power_of_two(dot.lanes), "needs a power of two of lanes")
    require(dot.lane_axis in (dot.columns, *dot.depth), "needs lanes along its columns or depth")
    rows, columns = dot.tile
    step = dot.lanes if dot.lane_axis == dot.columns else 1
    is_whole = rows > 0 and columns > 0 and columns % step == 0
    require(is_whole and rows * columns <= _MOST_ACCUMULATORS * step, "needs a tile of registers")
    divides = axes[dot.rows].size % rows == axes[dot.columns].size % columns == 0
    require(divides, "needs a tile that divides the sizes of its block")
    if dot.lane_axis != dot.columns:
        is_storable = dot.run == 1 or (not dot.run and _is_power_of_two(columns))
        require(is_storable and columns <= dot.lanes, "needs a row of its tile to fit a vector")
    elif dot.run:
        is_whole = dot.run > 0 and dot.run % step == columns % dot.run == 0
        require(is_whole and dot.placement is Placement.IN_PLACE, "needs runs that divide its tile")
    for axis in dot.unrolled:
        is_short = axis in axes and axes[axis].extent == axes[axis].size <= 16
        require(is_short and axis != dot.lane_axis, f"cannot unroll {axis!r:.80}")
    if dot.lane_axis == dot.columns and instruction.depth > 1:
        is_one_step = axes[dot.depth[-1]].extent == instruction.depth
        require(is_one_step, "needs a last axis of the depth that its instruction takes whole")
    if dot.placement is Placement.TRANSPOSED:
        is_plain = dot.lane_axis == dot.columns and instruction.depth == 1
        require(is_plain and not dot.unrolled, "can transpose only into single columns")


def define(dialect: Any) -> None:
    region = {"region": True, "traits": (ir.NoTerminatorTrait,)}
    effect = {"result": False, "traits": ()}
    rows: dict[str, tuple[int, Any, dict[str, Any]]] = {
        "grid": (0, _verify_grid, region | {"result": False}),
        "for": (0, _verify_for, region | {"variadic": True, "variadic_results": True}),
        "yield": (0, _verify_yield, effect | {"variadic": True}),
        "continue_if": (1, _verify_continue_if, effect),
        "bind": (1, _verify_bind, effect),
        "look_up": (2, _verify_look_up, {}),
        "stage": (1, _verify_stage, {}),
        "block_reduce": (1, _verify_reduce, {}),
        "dot": (3, _verify_dot, {"variadic": True}),
    }
    for name, (operands, verify, options) in rows.items():
        ops.define(dialect, name, operands, verify, **options)
