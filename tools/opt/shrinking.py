"""Smaller modules that are still well formed: the candidates that `--reduce` tries."""

from collections.abc import Collection

from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import program, traits

# Ops that only connect values to memory. Cutting an op out may add some.
_PLUMBING = ("fx.read", "fx.materialize", "func.return")
_SOURCES = ("fx.read", "fx.constant", "fx.size", "py.parameter", "py.attribute")


def size(module: ir.Operation) -> tuple[int, int]:
    """Its ops that compute, and all that it has. Each step must lessen this."""
    functions = ops.children(module)
    names = [op.name for f in functions for op in ops.walk(f) if op.name != "func.func"]
    return sum(name not in _PLUMBING for name in names), len(names) + len(functions)


def free_functions(module: ir.Operation) -> list[ir.Operation]:
    """Those that nothing calls, so that their signatures may change."""
    called = {attributes.get(op, "callee") for op in ops.walk(module) if program.is_call(op)}
    functions = (*program.graphs(module), *program.kernels(module))
    return [function for function in functions if program.name_of(function) not in called]


def _as_input(value: ir.Value, op: ir.Operation, block: ir.Block) -> None:
    if not traits.is_primitive(op.name):
        value.replace_all_uses_with(block.add_argument(value.type, op.location))
        return
    place = ir.Location.name(f"{ops.node_name(op.location) or 'cut'}_in{len(block.arguments)}")
    with ir.InsertionPoint(op), op.location:
        read = ops.create("fx.read", [value.type], [block.add_argument(value.type, place)])
    value.replace_all_uses_with(read.result)


def _as_result(value: ir.Value, op: ir.Operation, block: ir.Block) -> ir.Value:
    if not traits.is_primitive(op.name):
        return value
    with ir.InsertionPoint(block), op.location:
        return ops.create("fx.materialize", [value.type], [value]).result


def _mend_arguments(function: ir.Operation) -> None:
    """Drops the unused ones, and adds each symbol that no input has as a size."""
    block = ops.body(function)
    for position in reversed(range(len(block.arguments))):
        if not ops.is_used(block.arguments[position]):
            block.erase_argument(position)
    declared = tuple(map(types.type_of, block.arguments))
    made = tuple(types.type_of(r) for op in ops.children(function) for r in op.results)
    needed = expr.symbols_of(t.value for t in made if isinstance(t, types.SymInt))
    needed = needed.union(*(tensor.symbols for tensor in types.tensors_in(declared + made)))
    needed = needed.union(attributes.get(function, program.KERNEL, {}).get("symbols", ()))
    given = {str(n) for t in declared if isinstance(t, types.Tensor) for n in t.shape}
    given |= {str(t.value) for t in declared if isinstance(t, types.SymInt)}
    for name in sorted(needed - given):
        block.add_argument(types.to_ir(types.SymInt(expr.symbol(name))), ir.Location.name(name))


def cut(function: ir.Operation, positions: Collection[int]) -> None:
    """Removes ops. What they gave others becomes an input, and what only they used a result."""
    block, (*body, end) = ops.body(function), ops.children(function)
    results = list(end.operands)
    end.erase()
    gone = {value for at in positions for value in body[at].results}
    was_used = {value for op in body for value in op.results if ops.is_used(value)} - gone
    results = [value for value in results if value not in gone and ops.producer(value) is not None]
    for at in sorted(positions, reverse=True):
        for value in filter(ops.is_used, body[at].results):
            _as_input(value, body[at], block)
        body[at].erase()
    for op in (op for at, op in enumerate(body) if at not in positions):
        orphans = [
            v for v in op.results if v in was_used and v not in results and not ops.is_used(v)
        ]
        if orphans and op.name in _SOURCES:
            op.erase()
        else:
            tensors = (v for v in orphans if types.type_of(v) is not None)
            results += [_as_result(value, op, block) for value in tensors]
    with ir.InsertionPoint(block):
        holder = ops.create("func.return", operands=results)
    _mend_arguments(function)
    holder.erase()
    ops.finish_function(function, results)
