"""The names in a kernel that become names in generated Python, and which of them are allowed.

IR may come from anyone, so a name must be an identifier. It must also differ from every name that
the compiler makes up: a size called `i0` would be taken for an axis, and the answer would be wrong.
"""

import builtins
import keyword
import re
from collections.abc import Iterable

from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import program, tables, traits

# What the compiler makes up has a digit in it, as in `i0`, `in1` and `mask_2`, or is listed here.
_GLOBALS = frozenset({"tl", "triton", "device", *keyword.kwlist, *dir(builtins)})
_LOCALS = frozenset({"x", "y", "c", "p", "program", "self", "target", "autotune", "arch"})

_KERNEL = re.compile(r"[A-Za-z]\w*", re.ASCII)
_SYMBOL = re.compile(r"[su][0-9]+|[A-Za-z][A-Za-z_]*")  # the first are torch's


def check_symbols(names: Iterable[str]) -> None:
    for name in sorted(names):
        require(
            _SYMBOL.fullmatch(name),
            f"cannot call a size {name!r:.80}: a symbol is a word of letters, or like s0 or u0",
        )
        require(
            name not in _GLOBALS and name not in _LOCALS,
            f"cannot call a size {name!r}: generated code uses that name",
        )


def check_kernel_name(name: str) -> None:
    require(_KERNEL.fullmatch(name), f"cannot call a kernel {name!r:.80}: that is no identifier")
    require(name not in _GLOBALS, f"cannot call a kernel {name!r}: generated code uses that name")


def symbols_of(op: ir.Operation) -> frozenset[str]:
    """The sizes that an op names: in its results, its blocks' arguments and its attributes."""
    blocks = (block for region in op.regions for block in region.blocks)
    values = (*op.results, *(argument for block in blocks for argument in block.arguments))
    found = types.symbols_in(tuple(map(types.type_of, values)))
    if traits.is_primitive(op.name) and (row := traits.of(op.name)).size_attributes:
        named = expr.symbols_of(expr.parse(attributes.get(op, key)) for key in row.size_attributes)
        rank = len(types.tensor_of(op.result).shape) if row.is_generator else 0
        found |= named - {f"d{dim}" for dim in range(rank)}  # a generator may name its own index
    if tables.ROW_SIZE in found and tables.has_row_size(op):
        found -= {tables.ROW_SIZE}
    if tables.TABLE in op.attributes:
        whole = tables.call_type(op)
        found |= types.symbols_in(tuple(map(types.from_ir, (*whole.inputs, *whole.results))))
    return found.union(attributes.get(op, program.KERNEL, {}).get("symbols", ()))


def check_kernel(function: ir.Operation) -> None:
    """Raises unless its name and all its symbols are allowed."""
    check_kernel_name(program.name_of(function))
    check_symbols(frozenset().union(*map(symbols_of, ops.walk(function))))
