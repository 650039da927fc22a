"""What a graph's types take for granted, as an attribute of its function.

Tracing takes every dynamic size to be at least 2, and every input to have its example's strides. It
guards on neither. Most ops do not care, but `squeeze` of a size that turns out to be 1 does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from fxmlir.dialects.core import attributes
from fxmlir.dialects.core.bindings import ir

BREAKS_WHEN = "fx.breaks_when"  # on a graph: the calls for which its types do not hold
INPUTS_ARE_APART = "fx.inputs_are_apart"  # on a graph: no input that it writes overlaps another
MORE = 2  # as the value of a size in a `Case`: 2 or more


@dataclass(frozen=True)
class Case:
    """Calls for which a node's type, or what it shares storage with, is not the recorded one."""

    node: str
    sizes: Mapping[str, int] = field(default_factory=dict)  # each is 0, 1 or `MORE`
    other_strides: bool = False  # in place of sizes: any input has other strides than its example
    written: Sequence[str] = ()  # likewise: one of these inputs or buffers overlaps any other

    def includes(self, other: "Case") -> bool:
        same_kind = (self.other_strides, self.written) == (other.other_strides, other.written)
        return same_kind and self.sizes.items() <= other.sizes.items()


def merged(cases: list[Case]) -> list[Case]:
    """Without those that another includes."""
    kept: list[Case] = []
    for case in sorted(cases, key=lambda case: len(case.sizes)):
        if not any(other.includes(case) for other in kept):
            kept.append(case)
    return kept


def read(function: ir.Operation) -> list[Case]:
    return [Case(**entry) for entry in attributes.get(function, BREAKS_WHEN, ())]


def takes_inputs_apart(function: ir.Operation) -> bool:
    return INPUTS_ARE_APART in function.attributes


def write(function: ir.Operation, cases: list[Case]) -> None:
    if cases:
        entries = [
            {k: v for k, v in asdict(c).items() if v or k != "written"} for c in merged(cases)
        ]
        attributes.put(function, BREAKS_WHEN, entries)
    elif BREAKS_WHEN in function.attributes:
        del function.attributes[BREAKS_WHEN]
