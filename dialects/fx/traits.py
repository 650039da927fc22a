"""What passes and back ends may assume of an op: one row for each op of `fx` and of kernel form.

An op with no row is an error, so that nothing is assumed of it. The rows of a pointwise primitive
and of the scalar ops that compute it come from `fx.POINTWISE`.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fxmlir.dialects import fx
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.locks import cached_property
from fxmlir.dialects.fx import native


class Kind(enum.Enum):
    """Where the elements of an op's result come from."""

    GENERATOR = enum.auto()  # from their own index and the sizes
    LOAD = enum.auto()  # from memory
    ELEMENTWISE = enum.auto()  # from the operands' elements at the same index
    INDEX_MAP = enum.auto()  # from the one operand, at an index that is an expression of their own
    LOOKUP = enum.auto()  # from a place that a condition or a tensor of indices chooses
    REDUCTION = enum.auto()  # from many elements of the operand
    PRODUCT = enum.auto()  # from a row of one operand and a column of the other, in blocks
    SCAN = enum.auto()  # from the operand's elements up to their own index
    WRITE = enum.auto()  # it computes none, but changes memory or the status of the call
    STRUCTURE = enum.auto()  # it computes none, but orders or holds ops, or names a size


@dataclass(frozen=True)
class Traits:
    kind: Kind
    cost: int  # for each element, in additions
    # Whether running it again on the same operands changes nothing. That leaves one case to the
    # caller: a store to a buffer that was loaded from changes its own operands.
    safe_to_repeat: bool
    # Whether each element is one of an operand's, but for its sign, and so needs no rounding.
    keeps_digits: bool = False
    converts: bool = False  # whether it only changes the element type
    has_effects: bool = False  # whether it must run though nothing uses its results
    size_attributes: tuple[str, ...] = ()  # those of a primitive that hold expressions of sizes
    reads_part: bool = False  # whether it needs no more of its first operand than it yields
    # Whether an index that is followed through it can gain divisions or conditions.
    complicates_index: bool = False

    @cached_property
    def is_generator(self) -> bool:
        return self.kind is Kind.GENERATOR

    @cached_property
    def is_load(self) -> bool:
        return self.kind is Kind.LOAD

    @cached_property
    def is_elementwise(self) -> bool:
        return self.kind is Kind.ELEMENTWISE

    @cached_property
    def is_index_map(self) -> bool:
        return self.kind is Kind.INDEX_MAP

    @cached_property
    def reduces(self) -> bool:
        return self.kind is Kind.REDUCTION

    @cached_property
    def scans(self) -> bool:
        return self.kind is Kind.SCAN

    @cached_property
    def is_product(self) -> bool:
        return self.kind is Kind.PRODUCT

    @cached_property
    def folds(self) -> bool:
        """Whether it needs a loop of its own to get one element."""
        return self.reduces or self.scans or self.is_product

    @cached_property
    def writes(self) -> bool:
        return self.kind is Kind.WRITE

    @cached_property
    def computes(self) -> bool:
        return self.kind not in (Kind.WRITE, Kind.STRUCTURE)

    @cached_property
    def calculates(self) -> bool:
        """Whether it does more than copy, pad or convert elements."""
        return self.folds or (self.is_elementwise and not (self.converts or self.keeps_digits))


_ELEMENTWISE = Traits(Kind.ELEMENTWISE, cost=1, safe_to_repeat=True)
_CONVERSION = replace(_ELEMENTWISE, converts=True)
_SELECT = replace(_ELEMENTWISE, keeps_digits=True)
_INDEX_MAP = Traits(Kind.INDEX_MAP, cost=0, safe_to_repeat=True, keeps_digits=True)
_WRITE = Traits(Kind.WRITE, cost=1, safe_to_repeat=True, has_effects=True)
_LOOPS = Traits(Kind.STRUCTURE, cost=0, safe_to_repeat=False, has_effects=True)


def _pointwise_rows() -> Iterator[tuple[str, Traits]]:
    for name, row in fx.POINTWISE.items():
        found = replace(_ELEMENTWISE, cost=row.cost, keeps_digits=row.keeps_digits)
        yield name, found
        if row.on_float:
            yield row.on_float, found
        for on_integers in filter(None, (row.on_int, row.on_bool)):
            yield on_integers, replace(found, cost=1)  # a row's cost is that on floats


TABLE: dict[str, Traits] = {
    **dict(_pointwise_rows()),
    "fx.constant": Traits(Kind.GENERATOR, cost=0, safe_to_repeat=True),
    "fx.iota": Traits(Kind.GENERATOR, cost=1, safe_to_repeat=True, size_attributes=("value",)),
    "fx.read": Traits(Kind.LOAD, cost=0, safe_to_repeat=True),
    "fx.cast": _CONVERSION,
    "fx.bitcast": _CONVERSION,
    "fx.select": _SELECT,
    "fx.check": _ELEMENTWISE,
    "fx.philox": replace(_ELEMENTWISE, cost=40),
    "fx.per_device": _ELEMENTWISE,
    "fx.reshape": replace(_INDEX_MAP, complicates_index=True),
    "fx.permute": _INDEX_MAP,
    "fx.broadcast": _INDEX_MAP,
    "fx.slice": replace(_INDEX_MAP, size_attributes=("start", "step"), reads_part=True),
    "fx.concat": Traits(Kind.LOOKUP, cost=1, safe_to_repeat=True, complicates_index=True),
    "fx.gather": Traits(
        Kind.LOOKUP, cost=1, safe_to_repeat=True, reads_part=True, complicates_index=True
    ),
    "fx.reduce": Traits(Kind.REDUCTION, cost=1, safe_to_repeat=True),
    "fx.contract": Traits(Kind.PRODUCT, cost=1, safe_to_repeat=True),
    "fx.grouped_contract": Traits(Kind.PRODUCT, cost=1, safe_to_repeat=True),
    "fx.attend": Traits(Kind.PRODUCT, cost=1, safe_to_repeat=True),
    "fx.scan": Traits(Kind.SCAN, cost=8, safe_to_repeat=True),
    "fx.materialize": Traits(Kind.WRITE, cost=1, safe_to_repeat=False),  # each is a new tensor
    "fx.write": _WRITE,
    "fx.scatter": replace(_WRITE, safe_to_repeat=False),
    "fx.after": Traits(Kind.STRUCTURE, cost=0, safe_to_repeat=True),
    "fx.size": Traits(Kind.STRUCTURE, cost=0, safe_to_repeat=True),
    # Kernel form.
    "arith.constant": Traits(Kind.GENERATOR, cost=1, safe_to_repeat=True),
    "arith.select": _SELECT,
    **{
        f"arith.{name}": _CONVERSION
        for name in ("extf", "extsi", "extui", "truncf", "trunci", "fptosi", "sitofp", "bitcast")
    },
    "kernel.index": Traits(Kind.GENERATOR, cost=1, safe_to_repeat=True),
    "kernel.when": Traits(Kind.GENERATOR, cost=1, safe_to_repeat=True),
    "kernel.load": Traits(Kind.LOAD, cost=1, safe_to_repeat=True),
    "kernel.reduce": Traits(Kind.REDUCTION, cost=1, safe_to_repeat=False),  # it would count twice
    "kernel.scan": Traits(Kind.SCAN, cost=8, safe_to_repeat=False),
    "kernel.guard": _WRITE,
    "kernel.store": _WRITE,
    "kernel.check": _WRITE,
    **dict.fromkeys(("kernel.nest", "kernel.grid", "kernel.for"), _LOOPS),
    **dict.fromkeys(("kernel.yield", "kernel.continue_if", "kernel.bind"), _LOOPS),
    "kernel.stage": _SELECT,
    "kernel.look_up": Traits(Kind.LOOKUP, cost=4, safe_to_repeat=True),
    "kernel.dot": Traits(Kind.PRODUCT, cost=1, safe_to_repeat=True),
    "kernel.block_reduce": Traits(Kind.REDUCTION, cost=1, safe_to_repeat=True),
}


def of(name: str) -> Traits:
    """The row of the op with this name."""
    try:
        return TABLE[name]
    except KeyError:
        raise Unsupported(f"'{name}' has no row in the table of op traits") from None


def is_primitive(name: str) -> bool:
    """Whether it is an op of `fx` that yields a value, as opposed to a tensor in memory."""
    return name.startswith("fx.") and of(name).computes


def is_store(name: str) -> bool:
    """Whether it is an op of `fx` that puts a value, its last operand, in memory."""
    return name.startswith("fx.") and of(name).writes


def names(kind: Kind, dialect: str) -> tuple[str, ...]:
    """The ops of one kind in one dialect."""
    return tuple(n for n, row in TABLE.items() if row.kind is kind and n.startswith(f"{dialect}."))


def is_removable(op: ir.Operation) -> bool:
    """Whether an op of a graph can be erased once its results are unused."""
    name = op.name
    if native.is_native(name):
        return native.is_pure(op)
    is_private = name in fx.WRITES and native.PRIVATE in op.attributes  # only its token shows it
    return name.startswith("fx.") and (is_private or not of(name).has_effects)
