"""The `kernel` dialect: the only form that a back end sees.

A scheduled kernel is a function on buffers whose body is a list of `kernel.nest` ops and, for
products and attention, `kernel.grid` ops. Those of one `phase` are independent, and phases run in
order. A nest names its axes, of which the first `parallel` are spread over threads. Its body is
straight-line scalar code in `arith` and `math`. Each value there varies along the axes that its
loads mention, less those that a `kernel.reduce` has folded. A grid's body is such code too, over
the axes of one block of the result.

An expression in an attribute may name its nest's axes, its function's symbols, and its own op's
index operands `g0`, `g1`, ... No name may be two of those. Each entry of a `when` list is an
expression that must be at least 0.

`schedule` writes its choices as attributes, so that a back end has nothing to choose.
`dialects/kernel/views.py` declares them all, with their types. The main ones are:

- `vectors`, on a CPU's nest: the lanes of each vector loop, how it handles the elements after the
  last whole vector, and the *strip* of the last parallel axis that a thread takes at a time.
- `tile`, on a GPU's nest: how much of each axis one program takes.
- `by_row`, on a CPU's nests of consecutive phases: a thread may take one row through them all.
- `cascade_every = n`, on a sum: it moves its total to a second accumulator after `n` terms.
- `kernel.cached_by = n`, on a value: loop `n` over its row stores it, and later loops load it.
- `kernel.hoisted`, on a value: it is computed once for a strip, before loops that it is fixed in.
- `prefetch = n`, on an access: it prefetches `n` bytes ahead.
- `next_row = n`, on a load: the passes over a row share the prefetching of the one `n` bytes on.
- `traffic = n`, on a store: it is non-temporal if `n` bytes would not fit in the caches.

A nest with a `table` runs once for each of its rows, with that row's buffers and size. One that
loads and stores a buffer at an index from data is *sequential*: it takes its inner axes in order.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ext, ir
from fxmlir.dialects.core.dtypes import F32, DType
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.core.target import PROCESSORS
from fxmlir.dialects.fx import traits
from fxmlir.dialects.kernel import block_verifiers, blocks, sum_exp
from fxmlir.dialects.kernel.tables import ROW_SIZE
from fxmlir.dialects.kernel.views import (
    ROLE_NAMES,
    AddressedOp,
    CheckOp,
    FunctionOp,
    NestOp,
    ReduceOp,
    ScanOp,
    Style,
)
from fxmlir.dialects.kernel.views import SCHEDULED as SCHEDULED

# The numbering of `arith.cmpf` and `arith.cmpi`. On floats, only `ne` holds for a NaN.
FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13}
INT_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5}

_BEFORE_INDICES = {"kernel.load": 1, "kernel.store": 2, "kernel.index": 0, "kernel.when": 0}
_AXIS = re.compile(r"[a-z][0-9]*")

Decide = Callable[[ir.Operation], list[Size] | None]  # gives an op's `open_conditions`


class Dialect(ext.Dialect, name="kernel"):  # type: ignore[misc, call-arg]
    pass


def offset(op: ir.Operation) -> Size:
    """The expression of a load, a store or a `kernel.index`."""
    return AddressedOp(op).at


def conditions(op: ir.Operation) -> list[Size]:
    return list(AddressedOp(op).when)


def open_conditions(found: Sequence[Size], ranges: Ranges) -> list[Size] | None:
    """Those that the ranges do not prove, or None if one is sure to fail."""
    if any(ranges.nonnegative(-1 - condition) for condition in found):
        return None
    return [condition for condition in found if not ranges.nonnegative(condition)]


def index_operands(op: ir.Operation) -> dict[str, ir.Value]:
    fixed = _BEFORE_INDICES.get(op.name)
    return {} if fixed is None else {f"g{i}": v for i, v in enumerate(list(op.operands)[fixed:])}


def expressions(op: ir.Operation) -> list[Size]:
    name = op.name
    if name not in _BEFORE_INDICES:
        return []
    return conditions(op) if name == "kernel.when" else [offset(op), *conditions(op)]


def reduced_axes(op: ir.Operation) -> tuple[str, ...]:
    """Of any op. Only a reduction has some."""
    return ReduceOp(op).axes if op.name == "kernel.reduce" else ()


def scalar_operands(op: ir.Operation) -> list[ir.Value]:
    return list(op.operands)[op.name in ("kernel.load", "kernel.store") :]


def dtype_moved(op: ir.Operation) -> DType:
    """Of what an op stores, or else of its result."""
    value = op.operands[1] if op.name == "kernel.store" else op.result
    return attributes.dtype_of(value.type)


def _symbols_around(nest: ir.Operation) -> Collection[str]:
    symbols: Collection[str] = FunctionOp(nest.parent).symbols
    return (*symbols, ROW_SIZE) if "table" in nest.attributes else symbols


def _nest_around(op: ir.Operation) -> ir.Operation:
    require(op.parent.name == "kernel.nest", "must be in a kernel.nest")
    return op.parent


def _require_in_scope(found: Iterable[Size], *scopes: Collection[str]) -> None:
    if unknown := expr.symbols_of(found).difference(*scopes):
        raise Unsupported(f"names {min(unknown)!r:.80}, which is no axis, size or operand in scope")


def _verify_scope(op: ir.Operation) -> None:
    operands = index_operands(op)
    axes: Collection[str]
    if grid := blocks.enclosing_grid(op):
        axes, symbols = blocks.names_in_scope(op), _symbols_around(grid.op)
    else:
        nest = _nest_around(op)
        axes, symbols = NestOp(nest).axis_names, _symbols_around(nest)
    for name in operands:
        require(name not in axes and name not in symbols, f"has an operand that hides {name}")
    _require_in_scope([*expressions(op), AddressedOp(op).prefetch], axes, symbols, operands)
    _require_in_scope([AddressedOp(op).traffic, AddressedOp(op).next_row], symbols)


def _verify_nest(op: ir.Operation) -> None:
    """Loops over `axes` of `extents`, the first `parallel` of them on many threads."""
    nest = NestOp(op)
    names = list(nest.axis_names)
    require(len(names) == len(nest.axis_extents), "needs an extent for each axis")
    require(all(map(_AXIS.fullmatch, names)), "needs axes with names like i0")
    require(0 <= nest.parallel_count <= len(names), "has more parallel axes than axes")
    in_strips = nest.across is not None
    require(nest.phase >= 0, "needs a phase of 0 or more")
    if nest.by_row is not None:
        require(0 < nest.by_row[1] <= nest.parallel_count, "needs parallel axes for its rows")
    extents = nest.extents
    require(len(extents) == len(names), "names an axis twice")
    symbols = _symbols_around(op)
    _require_in_scope((extents[axis] for axis in nest.parallel), symbols)
    _require_in_scope((extents[axis] for axis in nest.inner), symbols, nest.parallel)
    for axis in nest.unroll:
        require(isinstance(extents.get(axis), int), "can unroll only its axes of fixed extent")
    if table := nest.table:
        table.verify(list(map(types.tensor_of, nest.function.arguments)))
        _require_in_scope(table.sizes, set(symbols) - {ROW_SIZE})
    if nest.has_vectors:
        uses_mask = bool(nest.inner) or any(x.name == "kernel.check" for x in ops.children(op))
        nest.vectors.verify(extents, in_strips=in_strips, only_stores=not uses_mask)
        _require_in_scope(nest.vectors.bounds, symbols, nest.parallel)
    if nest.has_tile:
        tile = nest.tile
        tile.verify(nest.parallel, nest.inner)
        names += [dim.name for dim in tile.grid]
    for name in names:
        require(name not in symbols, f"has an axis {name}, which is also the name of a size")
    for name in dict.fromkeys(child.operation.name for child in ops.body(op).operations):
        is_scalar = traits.of(name).kind is not traits.Kind.STRUCTURE and not name.startswith("fx.")
        require(is_scalar, f"cannot hold '{name}'")


def _verify_addressed(op: ir.Operation) -> None:
    """Loads, stores or yields the index `at`. Where `when` fails, no memory is touched."""
    require("at" in op.attributes, "needs the attribute 'at'")
    ahead = AddressedOp(op).prefetch
    require(not isinstance(ahead, int) or ahead >= 0, "cannot prefetch behind itself")
    _verify_scope(op)


def _verify_reduce(op: ir.Operation) -> None:
    """Folds its operand over `axes`, by `kind`.

    The kind `sum_exp` gives the sum of `exp(x - max(x))`, where that maximum is finite.
    """
    reduction = ReduceOp(op)
    kinds = (*fx.REDUCTIONS, sum_exp.KIND)
    require(reduction.kind in kinds, f"needs a kind among {kinds}")
    require(reduction.axes, "needs an axis")
    require(op.result.type == op.operands[0].type, "must keep its operand's type")
    if (terms := reduction.cascade_every) is not None:
        is_float32_sum = reduction.combiner == "sum" and dtype_moved(op) is F32
        require(is_float32_sum, "can cascade only a sum of float32")
        is_power_of_two = terms > 0 and terms.bit_count() == 1
        require(is_power_of_two, "needs to cascade after a power of two of terms")
    _require_inner(op, (*reduction.axes, *reduction.within))
    if reduction.kind == sum_exp.KIND:
        is_for_rows = dtype_moved(op) is F32 and NestOp(op.parent).style is Style.ROWS
        require(is_for_rows, "can take that kind only along rows of float32")


def _require_inner(op: ir.Operation, axes: Iterable[str]) -> None:
    inner = NestOp(_nest_around(op)).inner
    for axis in axes:
        require(axis in inner, f"names {axis!r:.80}, which is not an inner axis of its nest")


def _verify_scan(op: ir.Operation) -> None:
    """Folds its operand so far along `axis`, which is the innermost loop of all that use it."""
    require(ScanOp(op).kind in fx.SCANS, f"needs a kind among {fx.SCANS}")
    require(op.result.type == op.operands[0].type, "must keep its operand's type")
    _require_inner(op, [ScanOp(op).axis])


def _verify_guard(op: ir.Operation) -> None:
    """Skips a step of a sequential nest where its operand, which is one for all lanes, is false."""
    _nest_around(op)


def _verify_check(op: ir.Operation) -> None:
    """Makes the call fail with `error` where its operand is false."""
    require(CheckOp(op).error in fx.ERRORS, f"needs an error among {fx.ERRORS}")


def _verify_when(op: ir.Operation) -> None:
    """Whether every expression of `when` is at least 0."""
    require(conditions(op), "needs a condition")
    _verify_scope(op)


def verify_function(function: ir.Operation) -> None:
    """Checks a function's own attributes, which MLIR's verifier does not show to a dialect."""
    view = FunctionOp(function)
    require(view.processor in PROCESSORS, f"needs a '{SCHEDULED}' among {PROCESSORS}")
    roles = view.roles
    arguments = view.arguments
    require(len(roles) == len(arguments), "needs a role for each argument")
    for argument, role in zip(arguments, roles, strict=True):
        require(role in ROLE_NAMES, f"needs roles among {ROLE_NAMES}")
        is_stored_to = any(user.name == "kernel.store" for user in ops.users(argument))
        require(not is_stored_to or role not in ("in", "value"), "stores to an input")
    for grid in blocks.grids(function):
        block_verifiers.verify_axes(grid)
    results = range(roles.count("out"))
    are_pairs = all(made in results and 0 <= at < len(roles) for made, at in view.overwrites)
    require(are_pairs, "needs pairs of a result and an argument for 'kernel.overwrites'")
    _require_in_scope([*itertools.chain(*view.requires), *view.tuned_for], view.symbols)


_NO_TERMINATOR = (ir.NoTerminatorTrait,)
ops.define(Dialect, "nest", 0, _verify_nest, traits=_NO_TERMINATOR, result=False, region=True)
# No step of a nest reads a buffer after it writes it, so loads are pure.
ops.define(Dialect, "load", 1, _verify_addressed, variadic=True)
ops.define(Dialect, "store", 2, _verify_addressed, traits=(), variadic=True, result=False)
ops.define(Dialect, "index", 0, _verify_addressed, variadic=True)
ops.define(Dialect, "when", 0, _verify_when, variadic=True)
ops.define(Dialect, "reduce", 1, _verify_reduce)
ops.define(Dialect, "scan", 1, _verify_scan)
ops.define(Dialect, "guard", 1, _verify_guard, traits=(), result=False)
ops.define(Dialect, "check", 1, _verify_check, traits=(), result=False)
block_verifiers.define(Dialect)
