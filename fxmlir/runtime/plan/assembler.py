"""Turns the steps of a `plan.run` into instructions for the executor."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.fx import Node

from fxmlir.backends.executor import arguments, routines, scalars, symbols
from fxmlir.backends.executor.arguments import Argument, Present
from fxmlir.backends.executor.program import OPERANDS, TEAM, THREAD, Cell
from fxmlir.dialects import plan
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.dialects.fx import calls, native, views
from fxmlir.runtime.kernel import kernels, launches
from fxmlir.runtime.plan import tracking
from fxmlir.runtime.plan.assembly import (
    ARENA,
    DISPATCHER,
    SCRATCH_OFFSET,
    AddressGetter,
    Allocator,
    Assembly,
    Block,
    Function,
    KernelCall,
    Key,
    Place,
    Value,
    slot_offset,
)

if TYPE_CHECKING:
    from fxmlir.runtime.plan.origins import Origin

_reach = functools.lru_cache(maxsize=1 << 12)(plan.reach)


def _exactly_strided(steps: Sequence[ir.Operation]) -> Iterator[ir.Value]:
    """The values whose strides choose eager's way to multiply, even in dimensions of size 1."""
    for step in steps:
        folds = step.name == "plan.product" and plan.callee(step) in (plan.LINEAR, plan.MATMUL)
        if folds and len(step.operands) == 2 and step.operands[0].type.rank > 2:
            value = step.operands[0]
            while view := ops.producer(value, "plan.view"):
                if views.VIEWS[plan.callee(view)].kind is views.Kind.RESHAPE:
                    break
                value = view.operands[0]
            yield value


class _Assembler:
    def __init__(
        self,
        run: ir.Operation,
        origins: Mapping[ir.Operation, Origin],
        registers: Mapping[ir.Value, int],
        dependencies: tracking.Dependencies,
    ) -> None:
        self.origins = origins
        self.registers = registers
        self.steps = ops.children(run)
        self.out = Assembly(
            dependencies, conditions=plan.conditions(run), slots=plan.slot_sizes(run)
        )
        self.program = self.out.program
        self.step = 0
        self.may_have_team = False  # whether a kernel may have left an OpenMP region open
        self.values: dict[ir.Value, Value] = {}
        self.views = Counter[Block]()  # how many values that are not yet freed lie in each
        self.aliases: dict[ir.Value, frozenset[Block]] = {}  # the blocks whose memory it may share
        self.exact = set(_exactly_strided(self.steps))
        results = [v for v in self.steps[-1].operands if not isinstance(types.type_of(v), SymInt)]
        self.results = {value: self.program.handles() for value in results}
        self.program.results = len(results)
        self.temporaries = [self.program.handles() for _ in range(4)]  # for a product's tensors
        self.item = self.program.variables()  # of a list
        self.array = functools.cache(self.program.variables)  # one of each length will do
        self.arena = Block(ARENA, self.program.handles(), self.program.variables())

    def emit(self, function: str, *arguments: Hashable, ranges: Sequence[str] = ()) -> None:
        self.program.emit(Function(function), *arguments, ranges=ranges)
        self.out.steps.append(self.step)
        self.out.functions.append(function)

    def define(self, value: ir.Value, place: Place | SymInt, born: int) -> None:
        self.values[value] = Value(self.registers[value], place, born)
        if isinstance(place, Place):
            self.views[place.block] += 1
            self.aliases[value] = frozenset({place.block})

    def place(self, value: ir.Value) -> Place:
        place = self.values[value].place
        assert isinstance(place, Place)
        return place

    def description(self, type_: Tensor, *, is_exact: bool = False) -> Cell:
        return launches.describe(self.program, type_, _reach(type_), is_exact=is_exact)

    def check(self, value: ir.Value, block: Block) -> None:
        described = self.description(block.type, is_exact=value in self.exact)
        getter = AddressGetter(block.operand)
        self.emit("check", block.handle, block.address.address, described, Key.DEVICE, getter)

    def allocate(self, block: Block) -> None:
        self.out.allocations[block.type] += 1
        places = block.handle.address, block.address.address
        self.emit(
            "allocate", *places, self.description(block.type), Key.DEVICE, Allocator(block.type)
        )

    def new_block(self, value: ir.Value, type_: Tensor) -> Block:
        handle = self.results.get(value) or self.program.handles()
        return Block(type_, handle, self.program.variables())

    def make_handle(self, place: Place, target: Cell) -> None:
        """A new one, which whoever gets it must release."""
        if place.is_whole:
            self.emit("aoti_torch_new_tensor_handle", place.block.handle, target.address)
        else:
            self.make_view(place, target)

    def make_view(self, place: Place, target: Cell) -> None:
        """Likewise, to a new tensor."""
        block = place.block
        type_ = place.type
        sizes, strides = (self.program.constants(x).address for x in (type_.shape, type_.strides))
        layout = len(type_.shape), sizes, strides
        if block is self.arena:
            start = block.handle, place.offset, symbols.code("dtype", type_.dtype.name)
            self.emit("aoti_torch__alloc_from_pool", *start, *layout, target.address)
        else:
            offset = expr.floordiv(place.offset, type_.dtype.bytes)
            self.emit(
                "aoti_torch__reinterpret_tensor", block.handle, *layout, offset, target.address
            )

    def enter(self, operands: Sequence[ir.Value], consumed: Container[ir.Value]) -> None:
        """Checks the operands, and takes handles of its own where a borrowed one will not do.

        Torch takes the GIL whenever a tensor's count of handles goes between 1 and 2.
        """
        dispatched = {v for s in self.steps if s.name == "plan.dispatch" for v in s.operands}
        taken = []
        for position, value in enumerate(operands):
            if isinstance(type_ := types.type_of(value), SymInt):
                self.out.integers.append(type_.value)
                self.define(value, type_, born=-1)
                continue
            cells = self.program.variables(), self.program.variables()
            block = Block(types.tensor_of(value), *cells, operand=position, is_owned=False)
            self.define(value, Place(block, block.type), born=-1)
            self.emit("borrow", block.handle.address, OPERANDS, position)
            self.check(value, block)
            if value in dispatched or value in consumed:
                taken.append((value, block))
        for value, block in taken:
            self.make_handle(self.place(value), handle := self.program.handles())
            block.handle = handle
            block.is_owned = True
            if value in consumed:
                self.emit("drop", OPERANDS, block.operand)
            else:
                self.views[block] += 1  # it is released at the end, with the GIL
        self.emit("release_gil", THREAD.address)

    def give_memory(self, step: ir.Operation) -> list[Place]:
        for result, slot in zip(step.results, plan.slots_of(step), strict=True):
            type_ = types.tensor_of(result)
            if slot is None:
                self.allocate(block := self.new_block(result, type_))
                place = Place(block, type_)
            else:
                place = Place(self.arena, type_, expr.symbol(slot_offset(slot)))
            self.define(result, place, self.step)
            self.aliases[result] -= {self.arena}
        return list(map(self.place, step.results))

    def operands_behind(self, values: Sequence[ir.Value]) -> set[int]:
        blocks = (block for value in values for block in self.aliases[value])
        return {block.operand for block in blocks if block.operand is not None}

    def addresses_of(self, places: Sequence[Place]) -> Cell:
        addresses = self.array(len(places))
        for at, place in enumerate(places):
            self.emit("add", (addresses + at).address, place.block.address, place.offset)
        return addresses

    def check_disjoint(
        self, places: Sequence[Place], written: Container[int], addresses: Cell
    ) -> None:
        reaches = (_reach(p.type) * (-1 if at in written else 1) for at, p in enumerate(places))
        listed = self.program.constants(tuple(reaches)).address
        self.emit("disjoint", addresses.address, listed, len(places), Function("compare_starts"))

    def disjoint(self, step: ir.Operation) -> None:
        places = list(map(self.place, step.operands))
        written = range(len(attributes.get(step, "written")))
        self.check_disjoint(places, written, self.addresses_of(places))

    def launch(self, step: ir.Operation) -> None:
        node = self.origins[step].node
        operands = self.origins[step].operands(step)
        declared: Any = [
            types.type_of(operands[x]) if isinstance(x, Node) else SymInt(x)
            for x in calls.flat(node.args)
        ]
        tensors = [v for v in step.operands if isinstance(types.type_of(v), Tensor)]
        results = self.give_memory(step)
        places = [*map(self.place, tensors), *results]
        addresses = self.addresses_of(places)
        written = native.written(step)
        self.out.written_by_kernels |= self.operands_behind(written)
        if written:
            self.check_disjoint(places[: len(tensors)], set(map(tensors.index, written)), addresses)
        call = KernelCall(
            plan.callee(step),
            tuple(node.kwargs.items()),
            tuple(declared),
            tuple(place.type for place in results),
            attributes.get(step, plan.OVERWRITES, ()),
        )
        self.out.kernels[call] = None
        self.emit("add", self.item.address, self.arena.address, expr.symbol(SCRATCH_OFFSET))
        ranges = f"fxmlir::{call.kernel}", kernels.named(call.kernel).label
        given = call, addresses.address, len(places), self.item, TEAM.address
        self.emit("launch", *given, ranges=ranges)
        self.may_have_team = True

    @contextlib.contextmanager
    def lent_handles(self, places: Sequence[Place]) -> Iterator[list[Cell]]:
        """For a function that does not take them over."""
        handles = []
        for place, temporary in zip(places, self.temporaries, strict=False):
            if place.is_whole and place.block.is_owned:
                handles.append(place.block.handle)
            else:
                self.make_view(place, temporary)
                handles.append(temporary)
        yield handles
        for handle in (handle for handle in handles if handle in self.temporaries):
            self.emit("release", handle.address)

    def call_with_doubles(
        self, op: str, function: str, words: Sequence[Hashable], doubles: Sequence[float]
    ) -> None:
        """The profiler would not see the op, since the function goes around the dispatcher."""
        array = self.array(routines.WORDS)
        for at, word in enumerate(words):
            self.emit("add", (array + at).address, word, 0)
        padded = [*map(arguments.bits_of, doubles), *[0] * (routines.DOUBLES - len(doubles))]
        given = Function(function), array.address, self.program.constants(padded).address
        self.emit("with_doubles", *given, ranges=[f"aten::{op.split('.')[1]}"])

    def product(self, step: ir.Operation) -> None:
        name = plan.callee(step)
        (out,) = self.give_memory(step)
        places = [out, *map(self.place, step.operands)]
        if name in (plan.LINEAR, plan.MATMUL):
            _, x, weight, *bias = places
            if name == plan.LINEAR:
                weight = replace(weight, type=plan.transposed(weight.type))
            places = [_as_rows(out), *bias, _as_rows(x), weight]
            name = plan.ADDMM if bias else plan.MM
        function = f"aoti_torch_{{device}}_{name.split('.')[1]}_out"
        factors = [attributes.get(step, key, 1) for key in ("beta", "alpha")]  # of an `addmm`
        with self.lent_handles(places) as handles:
            self.call_with_doubles(name, function, handles, factors)
        self.out.product_dtypes.add(out.type.dtype)

    def with_scalars(self, step: ir.Operation, call: scalars.Call) -> None:
        block = self.new_block(step.result, types.tensor_of(step.result))
        self.define(step.result, Place(block, block.type), self.step)
        if call.takes_result:
            self.allocate(block)
        tensors = [v for v in step.operands if isinstance(types.type_of(v), Tensor)]
        with self.lent_handles(list(map(self.place, tensors))) as handles:
            given: dict[ir.Value, Hashable] = dict(zip(tensors, handles, strict=True))
            for value in step.operands:
                if isinstance(place := self.values[value].place, SymInt):
                    given[value] = place.value
            words = [
                given[step.operands[x.position]] if isinstance(x, OperandRef) else x
                for x in call.words
            ]
            words = [block.handle, *words] if call.takes_result else [*words, block.handle.address]
            self.call_with_doubles(plan.callee(step), call.function, words, call.doubles)
        if block.type.dtype.is_float and scalars.is_product(plan.callee(step)):
            self.out.product_dtypes.add(block.type.dtype)
        self.step += 1  # the op has run
        self.check(step.result, block)

    def put(self, argument: Argument, target: Cell, operands: Sequence[ir.Value]) -> None:
        match argument:
            case int():
                self.emit("add", target.address, argument, 0)
            case str():
                text = self.program.text(argument), len(argument.encode())
                self.emit("torch_new_string_handle", *text, target.address)
            case Present(value):
                self.put(value, target, operands)
                self.emit("box", target.address)
            case OperandRef(position):
                place = self.values[operands[position]].place
                if isinstance(place, SymInt):
                    self.emit("add", target.address, place.value, 0)
                else:
                    self.make_handle(place, target)
            case tuple():
                self.emit("torch_new_list_reserve_size", len(argument), target.address)
                cell = self.program.variables() if target == self.item else self.item
                for item in argument:
                    self.put(item, cell, operands)
                    self.emit("torch_list_push_back", target, cell)

    def dispatch(self, step: ir.Operation) -> None:
        operands = list(step.operands)
        node = self.origins[step].node
        self.out.dispatched_nodes.append(node)
        if attributes.get(step, native.EFFECT) == native.RANDOM:
            self.out.random_nodes.append(node)
        call = arguments.call_of(plan.callee(step), step, list(map(types.type_of, operands)))
        if isinstance(call, scalars.Call):
            self.with_scalars(step, call)
            return
        if plan.is_custom(plan.callee(step)) and (written := native.written(step)):
            self.out.written_by_custom_ops[self.step] = [self.registers[x] for x in written]
        stack = self.array(max(len(call.arguments), call.returns or 1))
        for at, argument in enumerate(call.arguments):
            self.put(argument, stack + at, operands)
        name = map(self.program.text, (call.name, call.overload))
        self.emit(DISPATCHER, *name, stack.address)
        if call.returns is None:
            first = self.program.handles(len(step.results))
            self.emit("unpack", stack, len(step.results), first.address)
        shared = frozenset[Block]().union(*map(self.aliases.__getitem__, plan.shared_with(step)))
        checked = []
        for at, result in enumerate(step.results):
            type_ = types.type_of(result)
            block = self.new_block(result, type_ if isinstance(type_, Tensor) else ARENA)
            source = first + -at if call.returns is None else stack + at
            self.emit("move", block.handle.address, source.address)
            self.define(result, Place(block, block.type), self.step)
            self.aliases[result] |= shared
            if isinstance(type_, Tensor):
                checked.append((result, block))
        places = (self.values[value].place for value in operands)
        saw_arena = any(isinstance(place, Place) and place.block is self.arena for place in places)
        self.step += 1  # the op has run
        for result, block in checked:
            self.check(result, block)
            if saw_arena:  # in case it gives a view, though neither its schema nor tracing said so
                pair = self.place(result), Place(self.arena, ARENA)
                self.check_disjoint(pair, {0}, self.addresses_of(pair))

    def view(self, step: ir.Operation) -> None:
        base = self.place(step.operands[0])
        type_ = types.tensor_of(step.result)
        offset = base.offset + plan.offset(step) * type_.dtype.bytes
        self.define(step.result, Place(base.block, type_, offset), self.step)
        self.aliases[step.result] = self.aliases[step.operands[0]]

    def size(self, step: ir.Operation) -> None:
        type_ = types.type_of(step.result)
        assert isinstance(type_, SymInt)
        self.define(step.result, type_, self.step)

    def free(self, step: ir.Operation) -> None:
        for value in step.operands:
            self.values[value].freed = self.step
            self.views[self.place(value).block] -= 1
        self.step += 1  # Python would have nothing to let go of
        for block in dict.fromkeys(self.place(value).block for value in step.operands):
            if block.is_owned and not self.views[block] and block is not self.arena:
                self.emit("release", block.handle.address)

    def finish(self, step: ir.Operation) -> None:
        for value in step.operands:
            if isinstance(place := self.values[value].place, SymInt):
                self.out.integer_results.append(place.value)
                continue
            if place.block.handle != self.results[value]:
                self.make_view(place, self.results[value])

    def last_to_need_arena(self) -> int:
        """A kernel may need it for scratch."""
        owners = plan.Owners(self.steps)
        results = (
            pair for s in self.steps for pair in zip(s.results, plan.slots_of(s), strict=True)
        )
        inside = {result for result, slot in results if slot is not None}

        def needs(step: ir.Operation) -> bool:
            values = (*step.operands, *step.results)
            return step.name == "plan.launch" or any(owners[value] in inside for value in values)

        return next((at for at in reversed(range(len(self.steps))) if needs(self.steps[at])), -1)

    def assemble(self, operands: Sequence[ir.Value], consumed: Container[ir.Value]) -> Assembly:
        self.enter(operands, consumed)
        if (last := self.last_to_need_arena()) >= 0:
            self.allocate(self.arena)
        for at, step in enumerate(self.steps):
            self.step = at
            if self.may_have_team and step.name in ("plan.product", "plan.dispatch"):
                self.emit("dismiss", TEAM.address)
                self.may_have_team = False
            _ASSEMBLE[step.name](self, step)
            self.out.written |= self.operands_behind(native.written(step))
            if at == last:
                self.emit("release", self.arena.handle.address)
        self.out.values = list(self.values.values())
        tensors = {v.place.type for v in self.out.values if isinstance(v.place, Place)} - {ARENA}
        self.out.conditions += {size - 1 for type_ in tensors for size in type_.shape}
        return self.out


_ASSEMBLE = {
    "plan.launch": _Assembler.launch,
    "plan.product": _Assembler.product,
    "plan.dispatch": _Assembler.dispatch,
    "plan.disjoint": _Assembler.disjoint,
    "plan.view": _Assembler.view,
    "plan.size": _Assembler.size,
    "plan.free": _Assembler.free,
    "plan.yield": _Assembler.finish,
}


def _as_rows(place: Place) -> Place:
    *outer, width = place.type.shape
    rows = Tensor((expr.product(outer), width), place.type.dtype)
    return place if len(outer) == 1 else replace(place, type=rows)


def assemble(
    run: ir.Operation,
    origins: Mapping[ir.Operation, Origin],
    registers: Mapping[ir.Value, int],
    operands: Sequence[ir.Value],
    consumed: Container[ir.Value],
) -> Assembly:
    """`operands` are the run's, tensors first. Nothing else holds those that are `consumed`."""
    dependencies = tracking.dependencies(run, operands)
    return _Assembler(run, origins, registers, dependencies).assemble(operands, consumed)
