"""A graph calls a kernel with `graph.call`, and says which of its symbols the kernel's are:

    %y = "graph.call"(%x) {callee = @kernel_3f, symbols = {s0 = "s77"}}

`func.call` would need the very same types on both sides, and so the same names for symbols. The op
is unregistered, as native ops are, because IRDL gives all of a variadic op's operands one type.
"""

from collections.abc import Sequence
from typing import Any

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import program, tables

# A kernel with more takes its tensors in lists, since torch's ops have at most 64 arguments.
MOST_TENSORS = 56


def takes_lists(tensors: int) -> bool:
    return tensors > MOST_TENSORS


def in_lists(args: Sequence[Any], tensors: int, written: int) -> list[list[Any]]:
    """The tensors that such a kernel only reads, those that it writes, and its sizes."""
    read = tensors - written
    return [list(args[:read]), list(args[read:tensors]), list(args[tensors:])]


def flat(args: Sequence[Any]) -> list[Any]:
    """The arguments of a kernel's op, in the order of its function's."""
    return [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]


def verify(op: ir.Operation) -> None:
    """Raises unless a call has its callee's types, once their symbols are renamed."""
    name = op.attributes.get("callee")
    if not isinstance(name, ir.FlatSymbolRefAttr):
        raise Unsupported("needs a callee like @kernel")
    require(op.parent.name == "func.func", "must stand directly in a function")
    functions = (f for f in ops.children(op.parent.parent) if f.name == "func.func")
    callee = next((f for f in functions if program.name_of(f) == name.value), None)
    if callee is None:
        raise Unsupported(f"calls {name}, which is no function of this module")
    symbols = attributes.get(op, program.SYMBOLS, {})
    pairs = symbols.items() if isinstance(symbols, dict) else ()
    in_kernel = {in_graph: own for own, in_graph in pairs if isinstance(in_graph, str)}
    distinct = isinstance(symbols, dict) and len(in_kernel) == len(symbols)
    require(distinct, 'needs distinct symbols like {s0 = "n", s1 = "m"}')
    signature = tables.call_type(callee)
    for values, declared in ((op.operands, signature.inputs), (op.results, signature.results)):
        require(
            len(values) == len(declared), f"has {len(values)} values for {name}'s {len(declared)}"
        )
        for value, type_ in zip(values, declared, strict=True):
            for unbound in sorted(types.symbols_in(types.type_of(value)) - in_kernel.keys()):
                raise Unsupported(f"needs '{unbound}' among its symbols")
            if types.rename_symbols(value.type, in_kernel) != type_:
                raise Unsupported(f"has {value.type} where {name} has {type_}")
