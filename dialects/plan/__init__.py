"""The `plan` dialect: what happens between kernels, as steps in the order in which they run.

A graph's plan is a function beside it, marked `plan.of`. Its values are tensors in memory and
Python objects, so none of its ops is pure, and it has no `fx.after`. Weights stay `py.parameter`
and `py.attribute`, and are looked up on each call. `fx.size` gives a symbol's value.

Each step stands for one op of the graph, whose name is its `plan.callee`, and keeps that op's
operands, arguments and effects. With `plan.items`, its results are the items of that op's.
The steps in a `plan.run` are one native call, and those outside of one are Python's.

A step in a run may rely on its operands' sizes and strides being those of their types. For views,
sizes and products that follows from their own operands, and any other value is checked in each
call. If a check fails, Python runs the remaining steps as the ops that they stand for.

These ops are unregistered, since IRDL gives all the operands of a variadic op one type. Their
verifier runs on each file that `fxmlir-opt` reads, and after each pass wherever MLIR's does.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import cached
from fxmlir.dialects.core.errors import CompileError, Unsupported
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.dialects.fx import native, program, views

CALLEE = "plan.callee"  # on a step: the name of a kernel, or of a native op
REASON = "plan.reason"  # why a step needs Python
ITEMS = "plan.items"
OFFSET = "plan.offset"  # on a view
SLOTS = "plan.slots"  # on a step: each result's slot, or none; on a run: the sizes in each slot
OVERWRITES = "plan.overwrites"  # on a launch: each a result, and an operand that it may lie over
LINEAR, MATMUL, MM, BMM, ADDMM = PRODUCTS = tuple(
    f"aten.{name}.default" for name in ("linear", "matmul", "mm", "bmm", "addmm")
)
LOOKUPS = frozenset({native.PARAMETER, native.ATTRIBUTE, "fx.size"})  # as they are in a graph
_SIZES = Ranges()


def callee(op: ir.Operation) -> str:
    name = attributes.get(op, CALLEE)
    require(isinstance(name, str), f"needs a name for '{CALLEE}'")
    return str(name)


def offset(view: ir.Operation) -> Size:
    return expr.parse(attributes.get(view, OFFSET, 0))


def conditions(run: ir.Operation) -> list[Size]:
    return [expr.parse(text) for text in attributes.get(run, "requires", ())]


def slots_of(step: ir.Operation) -> Sequence[int | None]:
    return attributes.get(step, SLOTS) or [None] * len(step.results)


def slot_sizes(run: ir.Operation) -> list[list[Size]]:
    """A slot has as many bytes as the largest of its sizes."""
    return [list(map(expr.parse, sizes)) for sizes in attributes.get(run, SLOTS, ())]


def runs(function: ir.Operation) -> list[ir.Operation]:
    return [op for op in ops.children(function) if op.name == "plan.run"]


def reach(type_: Tensor) -> Size:
    """How many bytes there are from its first element to the end of its last."""
    dims = zip(type_.shape, type_.strides, strict=True)
    return (1 + sum((size - 1) * stride for size, stride in dims)) * type_.dtype.bytes


def transposed(type_: Tensor) -> Tensor:
    return Tensor(type_.shape[::-1], type_.dtype, type_.strides[::-1])


def is_custom(name: str) -> bool:
    return name.startswith(("custom.", "prims."))


def may_be_view(name: str) -> bool:
    """Whatever an op's types say, since import takes them to show that a `reshape` copies."""
    is_aten = name.startswith("aten.")
    return name in views.VIEWS or (is_aten and name.split(".")[1] in views.VIEW_OR_COPY)


def shared_with(step: ir.Operation) -> list[ir.Value]:
    """The operands whose memory a step's results may lie in."""
    if step.name not in ("plan.view", "plan.dispatch"):
        return []
    return [step.operands[0]] if may_be_view(callee(step)) else native.aliased(step)


class Owners(dict[ir.Value, ir.Value]):
    """For each value of a run, what it is a `plan.view` of, however indirectly, or itself."""

    def __init__(self, steps: Sequence[ir.Operation]) -> None:
        for step in steps:
            if step.name == "plan.view":
                self[step.result] = self[step.operands[0]]

    def __missing__(self, value: ir.Value) -> ir.Value:
        return value


def _in_a_run(op: ir.Operation) -> bool:
    return bool(op.parent.operation.name == "plan.run")


def _verify_launch(op: ir.Operation) -> None:
    """Runs a kernel. Outside of a run it has a `plan.reason`, and copies what has other strides."""
    callee(op)
    require(_in_a_run(op) or attributes.get(op, REASON), f"needs a '{REASON}' outside of a run")
    pairs = itertools.product(range(len(op.results)), range(len(op.operands)))
    are_pairs = set(attributes.get(op, OVERWRITES, ())) <= set(pairs)
    require(are_pairs, f"needs pairs of a result and an operand for '{OVERWRITES}'")


def _verify_dispatch(op: ir.Operation) -> None:
    """Calls an op of ATen's, or a custom one, through torch's C interface. It gets no slot."""
    name = callee(op)
    require(name.startswith("aten.") or is_custom(name), f"cannot dispatch '{name}'")


def _verify_product(op: ir.Operation) -> None:
    """An op that is one `mm`, `bmm` or `addmm` in eager, into memory that the plan gives."""
    require(callee(op) in PRODUCTS, f"cannot compute '{callee(op)}'")
    for value in (*op.operands, op.result):
        types.tensor_of(value)


def _verify_disjoint(op: ir.Operation) -> None:
    """Checks that none of the tensors in `written` overlaps any other operand."""
    for value in op.operands:
        types.tensor_of(value)


def _verify_host(op: ir.Operation) -> None:
    """Calls Python. `plan.reason` says why nothing else will do."""
    callee(op)
    require(attributes.get(op, REASON), f"needs a '{REASON}'")


def _verify_size(op: ir.Operation) -> None:
    """Size arithmetic. It computes nothing, since its type has its value."""
    require(isinstance(types.type_of(op.result), SymInt), "must yield an integer")


@cached
def _check_bounds(base_type: ir.Type, view_type: ir.Type, start: Size) -> None:
    base = types.from_ir(base_type)
    view = types.from_ir(view_type)
    if not (isinstance(base, Tensor) and isinstance(view, Tensor)):
        raise TypeError("needs a tensor, and yields one")
    require(view.dtype is base.dtype, f"cannot view {base.dtype} as {view.dtype}")
    # The run's conditions keep a view within bounds where that depends on a symbol.
    for room in (start, *view.strides, reach(base) - start * base.dtype.bytes - reach(view)):
        require(not _SIZES.nonnegative(-1 - room), f"reaches outside its {base}")


def _verify_view(op: ir.Operation) -> None:
    """Its first operand's memory from element `plan.offset` on, with the layout of its type."""
    require(op.operands, "needs a tensor, and yields one")
    _check_bounds(op.operands[0].type, op.result.type, offset(op))


def _verify_slots(run: ir.Operation, steps: Sequence[ir.Operation]) -> None:
    owners = Owners(steps)
    sizes = slot_sizes(run)
    last_use = {owners[value]: at for at, step in enumerate(steps) for value in used_by(step)}
    occupants: dict[int, ir.Value] = {}
    for at, step in enumerate(steps):
        for position, (result, slot) in enumerate(zip(step.results, slots_of(step), strict=True)):
            if slot is None:
                continue
            require(step.name in ("plan.launch", "plan.product"), f"has a slot for '{step.name}'")
            has_room = slot in range(len(sizes)) and reach(types.tensor_of(result)) in sizes[slot]
            require(has_room, f"has no slot {slot} with room for a result")
            require(last_use.get(result, at) < len(steps) - 1, "yields a value from its arena")
            if (old := occupants.get(slot)) is not None:
                pairs = attributes.get(step, OVERWRITES, ())
                lies_over = old in [owners[step.operands[n]] for r, n in pairs if r == position]
                is_free = last_use.get(old, -1) < at + lies_over and old not in step.results
                require(is_free, f"reuses slot {slot} while its value is needed")
            occupants[slot] = result


def used_by(step: ir.Operation) -> Sequence[ir.Value]:
    return () if step.name == "plan.free" else step.operands


def _verify_run(op: ir.Operation) -> None:
    """One native call, if its operands have their types and each of `requires` is at least 0.

    It has an arena of its own, which is cut into `plan.slots`.
    """
    declared = tuple(map(types.type_of, op.operands))
    checkable = all(isinstance(type_, Tensor | SymInt) for type_ in declared)
    require(checkable, "can check only tensors and integers")
    require(len(op.regions[0].blocks) == 1, "needs one block")
    steps = ops.children(op)
    visible = set(op.operands)
    require(steps and steps[-1].name == "plan.yield", "needs a region that ends in a yield")
    for step in steps:
        require(visible.issuperset(step.operands), "must have as operands all that it uses")
        visible.update(step.results)
    yielded = [value.type for value in steps[-1].operands]
    require(yielded == [result.type for result in op.results], "must have the types that it yields")
    used = types.symbols_in(tuple({types.type_of(value) for value in visible}))
    used |= expr.symbols_of([*conditions(op), *map(offset, steps)])
    given = (expr.as_atom(type_.value) for type_ in declared if isinstance(type_, SymInt))
    missing = ", ".join(sorted(used - set(given)))
    require(not missing, f"has no operand that gives the size {missing}")
    _verify_slots(op, steps)


def _verify_yield(op: ir.Operation) -> None:
    """Ends a `plan.run` with its results."""
    require(op.block.operations[-1].operation == op, "must end a 'plan.run'")


def _verify_free(op: ir.Operation) -> None:
    """Lets go of values that no later step uses. Memory is freed once no view of it is left."""
    for user in (user for value in op.operands for user in ops.users(value)):
        here = op.parent.operation if _in_a_run(op) and user.block != op.block else op
        is_later = user.block == here.block and user != here and here.is_before_in_block(user)
        require(not is_later, f"frees a value that '{user.name}' uses later")


@dataclass(frozen=True)
class _Definition:
    """An op's verifier, and how many of each part it has. None stands for any."""

    verify: Callable[[ir.Operation], None]
    results: int | None = 1
    regions: int = 0
    is_native: bool | None = True  # whether its place is in a run


_OPS = {
    "plan.run": _Definition(_verify_run, results=None, regions=1, is_native=False),
    "plan.launch": _Definition(_verify_launch, results=None, is_native=None),
    "plan.dispatch": _Definition(_verify_dispatch, results=None),
    "plan.product": _Definition(_verify_product),
    "plan.disjoint": _Definition(_verify_disjoint, results=0),
    "plan.view": _Definition(_verify_view),
    "plan.size": _Definition(_verify_size),
    "plan.host": _Definition(_verify_host, is_native=False),
    "plan.yield": _Definition(_verify_yield, results=0),
    "plan.free": _Definition(_verify_free, results=0, is_native=None),
}
ops.NOTES.update({name: entry.verify.__doc__ or "" for name, entry in _OPS.items()})


def _verify_op(op: ir.Operation) -> None:
    name = op.name
    if (entry := _OPS.get(name)) is None:
        require(name in LOOKUPS or name == "func.return", "cannot be in a plan")
        require(not _in_a_run(op), "cannot be in a 'plan.run'")
        return
    place = "must" if entry.is_native else "cannot"
    require(entry.is_native in (None, _in_a_run(op)), f"{place} be in a 'plan.run'")
    for part in ("results", "regions"):
        count = getattr(entry, part)
        require(count in (None, len(getattr(op, part))), f"needs {count} as its number of {part}")
    entry.verify(op)


def verify(module: ir.Operation) -> None:
    """Raises `CompileError` for an op that is wrong in any of a module's plans."""
    for function in program.plans(module):
        for step in ops.children(function):
            whole, *parts = ops.walk(step)
            for op in (*parts, whole):  # a run's verifier relies on its steps'
                try:
                    _verify_op(op)
                except (Unsupported, ValueError, TypeError, IndexError) as problem:
                    where = ops.source_line(op.location)
                    raise CompileError(f"'{op.name}' op {problem}", where=where) from None
