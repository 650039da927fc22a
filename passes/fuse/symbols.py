"""Names a kernel's symbols s0, s1, ... in the order in which they first appear in it.

Torch derives a symbol's name from the input that it was found in, so one computation comes under
many names. Renamed, they are all one kernel, which is compiled once:

    exp of float32[s77, s21]  ─┐
                               ├─→  exp of float32[s0, s1]
    exp of float32[s6, u0]    ─┘

The call records which of the graph's symbols each of the kernel's stands for.
"""

from collections.abc import Mapping, Sequence

from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import tables
from fxmlir.passes.space import Definition

# An iota's indices are no sizes, and a table gives the size of its rows.
_KEPT = frozenset((tables.ROW_SIZE, *(f"d{dim}" for dim in range(types.MAX_RANK))))


def canonical_names(
    tensors: Sequence[Tensor], body: Sequence[Definition], row_sizes: Sequence[Size] = ()
) -> dict[str, str]:
    """The new name of each symbol in a kernel with these arguments and results, and this body."""
    found = [size for tensor in tensors for size in tensor.shape]
    found += [stride for tensor in tensors for stride in tensor.layout or ()]
    found += row_sizes
    for definition in body:
        found += definition.type.shape
        found += [expr.parse(definition.attrs[key]) for key in definition.traits.size_attributes]
    sizes = [size for size in dict.fromkeys(found) if not isinstance(size, int)]
    names: dict[str, str] = {}
    for size in sizes:
        while new := sorted(expr.symbols(size) - _KEPT - names.keys()):
            first = min(new, key=lambda name: _uses(name, sizes, names)) if new[1:] else new[0]
            names[first] = f"s{len(names)}"
    return names


def _uses(name: str, sizes: Sequence[Size], names: Mapping[str, str]) -> list[str]:
    """How a symbol is used, in text that has none of torch's names.

    The terms of a size are in alphabetical order, so which of `2*s21 + s77` stands first must not
    count. Their uses tell them apart: `other + 2*this` against `2*other + this`.
    """
    stand_ins = {old: names.get(old, "other") for old in expr.symbols_of(sizes) - _KEPT}
    return [str(expr.rename(size, stand_ins | {name: "this"})) for size in sizes]
