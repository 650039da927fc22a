"""A module as a whole: its graph, its kernels, and the settings that make a dump self-contained."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.locks import cached_property
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.core.regions import UNKNOWN_SIZE as UNKNOWN_SIZE
from fxmlir.dialects.core.regions import typical as typical
from fxmlir.dialects.core.target import CPU, Target, select
from fxmlir.dialects.fx import tables, traits

KERNEL = "fx.kernel"  # on a function that is one; holds its numerics and its symbols
PLAN = "plan.of"  # on a function that is one: the graph that it is the plan of
CALL = "graph.call"  # the op by which a graph calls a kernel
SYMBOLS = "symbols"  # on a call: the graph's name for each of the kernel's symbols
REPLACES = "fx.replaces"  # on a call: the names of the nodes that it stands for
COMPUTES = "fx.computes"  # on a call: those of them for which it does more than move data
MULTIPLIES = "fx.multiplies"  # on a call: those of them whose product it computes
RESULTS = "fx.results"  # on a call: for each tensor result, the node that it is, or ""
BOUNDARY = "fx.boundary"  # on a call: why it is apart from the kernels that feed it
CUTS = "fx.cuts"  # on a call: for each of those reasons, the node whose value crosses over
WRITTEN = "fx.written"  # on a call: the nodes whose writes it does
WRITTEN_TO = "fx.written_to"  # likewise: the position of the operand that each of them writes
HOLDS = "fx.holds"  # like RESULTS, for a result that has a node's value in a layout of its own
DEVICE = "fx.device"  # on a primitive or a call, unless it is the module's

Symbols = Mapping[str, Mapping[str, int]]  # each with any of `min`, `max` and `example`


def ranges_of(symbols: Symbols) -> Ranges:
    return Ranges({name: (facts.get("min"), facts.get("max")) for name, facts in symbols.items()})


@dataclass(frozen=True)
class Settings:
    """A module's attributes hold what passes read besides ops, and are absent at their defaults."""

    device: str = "cpu"
    target: str = "auto"
    vector_bits: int = CPU.vector_bits  # of the CPU that `schedule` arranges loops for
    features: tuple[str, ...] = ()  # of that CPU
    cache_bytes: int = CPU.cache_bytes
    threads: int = CPU.threads
    arch: str = ""  # of the GPU that `schedule` chooses tiles for, unless it is the typical one
    numerics: str = "eager"
    products: str = "native"
    tries_products: bool = False  # whether a GPU's are all ours, until they are timed
    # The products that were timed and lost, by their nodes, each with the reason to stay native.
    slower_nodes: Mapping[str, str] = field(default_factory=dict)
    frozen: bool = False
    unfrozen: tuple[str, ...] = ()  # the paths of the weights that may change all the same
    default_dtype: str = "float32"  # in which an integer tensor meets a Python float
    bypass_ops: tuple[str, ...] = ()
    implicit_fallbacks: bool = True
    strict: bool = False  # whether a fault in a rule is an error, or leaves its op native
    failed_nodes: tuple[str, ...] = ()  # nodes whose kernel did not compile
    autocast: Mapping[str, str] = field(default_factory=dict)  # its dtype, by kind of device
    inputs_are_guarded: bool = False  # against other strides, and sizes 0 and 1, as by Dynamo
    inputs_may_be_apart: bool = False  # whether a graph may take it that none overlap
    overlapping_inputs: tuple[str, ...] = ()  # those that did in the example
    symbols: Symbols = field(default_factory=dict)

    @classmethod
    def read(cls, module: ir.Operation) -> Settings:
        found = {f.name: attributes.get(module, f"fx.{f.name}") for f in fields(cls)}
        return cls(**{name: value for name, value in found.items() if value is not None})

    def write(self, module: ir.Operation) -> None:
        for name in (f.name for f in fields(self)):
            if getattr(self, name) != getattr(Settings(), name):
                attributes.put(module, f"fx.{name}", getattr(self, name))
            elif f"fx.{name}" in module.attributes:
                del module.attributes[f"fx.{name}"]

    @cached_property
    def ranges(self) -> Ranges:
        return ranges_of(self.symbols)

    @cached_property
    def examples(self) -> dict[str, int]:
        """The symbols' values in the example inputs. One that depends on data has none."""
        return {
            name: facts["example"] for name, facts in self.symbols.items() if "example" in facts
        }

    def typical(self, size: Size) -> int:
        """A size as it was in the example inputs."""
        return size if isinstance(size, int) else typical(size, self.examples)

    def limits(self, names: Iterable[str]) -> Symbols:
        """What a kernel may assume of these symbols."""
        facts = {name: self.symbols.get(name, {"min": 0}) for name in sorted(names)}
        return {n: {k: v for k, v in facts[n].items() if k != "example"} for n in facts}

    def target_of(self, device: str | None) -> Target:
        """What ops on this device are compiled for. None is the module's device."""
        return select(self.target, device or self.device)


def _functions(module: ir.Operation) -> list[ir.Operation]:
    found = (op for op in ops.children(module) if op.name == "func.func")
    return [function for function in found if len(function.regions[0].blocks) == 1]


def graphs(module: ir.Operation) -> list[ir.Operation]:
    others = (KERNEL, PLAN)
    return [f for f in _functions(module) if not any(mark in f.attributes for mark in others)]


def plans(module: ir.Operation) -> list[ir.Operation]:
    return [function for function in _functions(module) if PLAN in function.attributes]


def kernels(module: ir.Operation) -> list[ir.Operation]:
    return [function for function in _functions(module) if KERNEL in function.attributes]


def is_call(op: ir.Operation) -> bool:
    """IR from a file may use `func.call` too, where the kernel's symbols are the graph's."""
    return op.name in (CALL, "func.call")


def kernel_examples(module: ir.Operation) -> dict[str, dict[str, int]]:
    """For each kernel, by its name, the example values of its own symbols at its first call.

    One that no `graph.call` calls has the symbols of the module.
    """
    examples = Settings.read(module).examples
    found: dict[str, dict[str, int]] = {}
    for call in (op for graph in graphs(module) for op in ops.children(graph) if op.name == CALL):
        names = attributes.get(call, SYMBOLS, {})
        own = {name: examples[theirs] for name, theirs in names.items() if theirs in examples}
        found.setdefault(attributes.get(call, "callee"), own)
    return {name: found.get(name, examples) for name in map(name_of, kernels(module))}


def stored_to(store: ir.Operation) -> ir.Value:
    """The tensor that one of the stores of `fx` writes or makes."""
    return store.operands[0] if store.name in fx.WRITES else store.result


def written_by(kernel: ir.Operation) -> list[int]:
    """The positions of the operands that a call of it writes to."""
    targets = {op.operands[0] for op in ops.children(kernel) if op.name in fx.WRITES}
    own = [at for at, argument in enumerate(ops.body(kernel).arguments) if argument in targets]
    rows = tables.of_kernel(kernel)
    return own if rows is None else sorted({row[at] for row in rows.positions for at in own})


def device_of(kernel: ir.Operation) -> str | None:
    """Where a kernel runs, which is where it stores. None is the module's device."""
    for op in reversed(ops.children(kernel)):
        if traits.is_store(op.name):
            return types.tensor_of(stored_to(op)).device
    return None


def names_its_device(call: ir.Operation) -> bool:
    """Whether a call has no tensor to take its device from."""
    tensors = types.tensors_in(tuple(map(types.type_of, call.operands)))
    return all(tensor.is_host_scalar_on(attributes.get(call, DEVICE)) for tensor in tensors)


def name_of(function: ir.Operation) -> str:
    return str(attributes.get(function, "sym_name"))
