"""Moves each chain into a function, and calls it. Those with the same IR share one function.

A kernel reads its arguments, computes, and ends in its stores:

    %y = graph.call @kernel_3f…(%x) {symbols = {s0 = "s77"}} : (float32[s77]) -> float32[s77]

    func.func @kernel_3f…(%in0: float32[s0]) {
      %read0 = fx.read(%in0)
      %exp = fx.exp(%read0)
      return fx.materialize(%exp)
    }
"""

import functools
import hashlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.dialects.fx import calls, native, program, traits
from fxmlir.passes.fuse import symbols
from fxmlir.passes.fuse.chaining import Chain
from fxmlir.passes.fuse.groups import Group
from fxmlir.passes.fuse.trees import Forest, Tree
from fxmlir.passes.space import Definition, Output


def kernel_name(kernel: ir.Operation) -> str:
    """Renames a kernel after a hash of its IR."""
    attributes.put(kernel, "sym_name", "kernel")
    digest = hashlib.sha256(ops.to_text(kernel, locations=False).encode()).hexdigest()
    attributes.put(kernel, "sym_name", name := f"kernel_{digest[:16]}")
    return name


def mark_as_kernel(
    function: ir.Operation, names: Mapping[str, str], settings: program.Settings
) -> None:
    """`names` has each symbol's name in it."""
    limits = {names[name]: facts for name, facts in settings.limits(names).items()}
    attributes.put(function, program.KERNEL, {"numerics": settings.numerics, "symbols": limits})


def size_operands(inputs: Sequence[Tensor], names: Iterable[str]) -> list[ir.Value]:
    """For those of a kernel's symbols that none of its inputs has as a size."""
    given = {str(size) for tensor in inputs for size in tensor.shape}
    missing = (SymInt(expr.symbol(name)) for name in names if name not in given)
    return [ops.create("fx.size", [types.to_ir(size)]).result for size in missing]


def _finished_node(root: ir.Operation) -> str:
    """The node that ends in this primitive. If it goes on, then the value is a partial result."""
    name = ops.node_name(root.location)
    users = (user for user in ops.users(root.result) if user.name != "fx.materialize")
    return name if name and all(ops.node_name(user.location) != name for user in users) else ""


def _stored_node(tree: Tree, own: Container[ir.Value]) -> str:
    """The node that a result is, unless another kernel is still to scatter into it."""
    users = ops.users(tree.op.result)
    is_unfinished = any(
        native.PRIVATE in op.attributes and op.name == "fx.scatter" and op.result not in own
        for op in users
    )
    return (tree.is_sink and not is_unfinished and ops.node_name(tree.op.location)) or ""


def _as_given(own: Container[ir.Value], tensor: ir.Value) -> ir.Value:
    """A tensor as it was before those writes whose tokens are a kernel's `own`."""
    while after := ops.producer(tensor, "fx.after"):
        token = after.operands[1]
        while earlier := ops.producer(token, "fx.after"):
            token = earlier.operands[1]
        if token not in own:
            break
        tensor = after.operands[0]
    return tensor


def _attributes(definition: Definition, names: Mapping[str, str]) -> dict[str, object]:
    """Those of an op's copy in a kernel, where `names` has each symbol's new name."""
    attrs = {key: a for key, a in definition.op.attributes.items() if key != program.DEVICE}
    for key in definition.traits.size_attributes:
        if not isinstance(size := expr.parse(definition.attrs[key]), int):
            attrs[key] = expr.rename(size, names)
    return attrs


class _Body:
    """Fills a kernel. `loads` has the operand that holds each value from outside it."""

    def __init__(
        self,
        forest: Forest,
        kernel: ir.Operation,
        loads: Mapping[ir.Value, ir.Value],
        operands: Sequence[ir.Value],
        names: Mapping[str, str],
        tensor: Callable[[ir.Value], ir.Value],
    ) -> None:
        self.forest, self.block, self.names = forest, ops.body(kernel), names
        self.memory = dict(zip(operands, self.block.arguments, strict=True))  # and what it makes
        self.loads, self.tensor = loads, tensor
        self.stores: dict[Tree, ir.Value] = {}
        self.handed_on: dict[ir.Value, ir.Value] = {}  # tensors, for the roots of earlier parts

    def copy(self, value: ir.Value, copies: Mapping[ir.Value, ir.Value]) -> ir.Value:
        definition = self.forest.definitions[value]
        type_ = types.rename_symbols(value.type, self.names)
        # A root that an earlier part has read may have been overwritten there since.
        if value in self.loads and value not in self.handed_on:
            source = self.memory[self.loads[value]]
            is_given = isinstance(source.owner, ir.Block)
            with ir.Location.name(f"read{source.arg_number if is_given else ''}"):
                return ops.create("fx.read", [type_], [source]).result
        with definition.op.location:
            if value in self.handed_on:
                return ops.create("fx.read", [type_], [self.handed_on[value]]).result
            inputs, attrs = (
                [copies[x] for x in definition.operands],
                _attributes(definition, self.names),
            )
            return ops.create(definition.name, [type_], inputs, attrs).result

    def store(self, output: Output, values: list[ir.Value], tree: Tree, part: int) -> ir.Operation:
        attrs = {key: a for key, a in tree.op.attributes.items() if tree.writes and "." not in key}
        attrs |= {fx.PART: part} if part else {}
        if tree.writes:
            inputs = [self.memory[self.tensor(tree.op.operands[0])], *values]
            return ops.create(tree.op.name, [types.to_ir(None)], inputs, attrs)
        type_ = types.rename_symbols(types.to_ir(output.type), self.names)
        made = ops.create("fx.materialize", [type_], values, attrs)
        self.memory[tree.op.result] = made.result
        return made

    def add_part(self, group: Group, part: int) -> None:
        copies: dict[ir.Value, ir.Value] = {}
        with ir.InsertionPoint(self.block):
            for value in group.values:
                copies[value] = self.copy(value, copies)
            for tree, output in group.outputs.items():
                with tree.op.location:
                    values = [copies[value] for value in output.values]
                    self.stores[tree] = self.store(output, values, tree, part).result
        for tree in filter(group.is_wanted_elsewhere, group.trees):
            holder = self.stores[group.sink_holding(tree.value) or tree]
            self.handed_on[tree.value] = program.stored_to(holder.owner.operation)


def _describe_writes(
    trees: Iterable[Tree], positions: Mapping[ir.Value, int], tensor: Callable[[ir.Value], ir.Value]
) -> dict[str, object]:
    writes = [
        (ops.node_name(tree.op.location) or "", positions[target])
        for tree in trees
        if tree.writes and (target := tensor(tree.op.operands[0])) in positions
    ]
    keys = program.WRITTEN, program.WRITTEN_TO
    return dict(zip(keys, zip(*writes, strict=True), strict=True)) if writes else {}


class _Outliner:
    def __init__(self, function: ir.Operation, forest: Forest) -> None:
        self.module, self.forest = function.parent.operation, forest
        self.kernels = set(map(program.name_of, program.kernels(self.module)))
        self.tensors: dict[ir.Value, ir.Value] = {}  # the tensor that holds a root's value
        self.end = forest.body[-1]

    def loads(self, group: Group, own: Container[ir.Value]) -> dict[ir.Value, ir.Value]:
        """The values that a group loads, each with its tensor, but for the chain's `own` roots."""
        found = {}
        for value in group.values:
            definition = self.forest.definitions[value]
            if value in group.inside and definition.traits.is_load:
                found[value] = definition.op.operands[0]
            elif value not in group.inside and value not in own:
                found[value] = self.tensors[value]
        return found

    def exports(self, chain: Chain) -> dict[ir.Value, Tree]:
        """The roots that other kernels load, each with the tree whose result holds it."""
        own = {tree for group in chain.groups for tree in group.trees}
        return {
            tree.value: group.sink_holding(tree.value) or tree
            for group in chain.groups
            for tree in group.trees
            if not tree.is_sink and not own.issuperset(self.forest.consumers[tree.value])
        }

    def call(self, chain: Chain) -> None:
        groups, exports = chain.groups, self.exports(chain)
        stored = {tree: output for group in groups for tree, output in group.outputs.items()}
        returned = {t: o for t, o in stored.items() if t.is_sink or t.value in exports}
        own = {tree.op.result for group in groups for tree in group.trees}
        tensor = functools.partial(_as_given, own)
        loads = {v: tensor(x) for group in groups for v, x in self.loads(group, own).items()}
        targets = dict.fromkeys(tensor(tree.op.operands[0]) for tree in stored if tree.writes)
        operands = [x for x in dict.fromkeys([*loads.values(), *targets]) if x not in own]
        if len(operands) > calls.MOST_TENSORS:  # they are passed as two lists
            operands.sort(key=targets.__contains__)
        inputs = [types.tensor_of(operand) for operand in operands]
        names = symbols.canonical_names(
            [*inputs, *(output.type for output in stored.values())],
            [self.forest.definitions[v] for g in groups for v in g.values if v in g.inside],
        )
        results = [types.to_ir(o.type if o.target is None else None) for o in returned.values()]
        with ir.InsertionPoint(self.end), groups[-1].trees[-1].op.location:
            operands += size_operands(inputs, names)
            kernel = self.create_kernel(operands, names)
            body = _Body(self.forest, kernel, loads, operands, names, tensor)
            for number, group in enumerate(groups):
                body.add_part(group, number)
            ops.finish_function(kernel, [body.stores[tree] for tree in returned])
            attrs: dict[str, object] = {"callee": ir.FlatSymbolRefAttr.get(self.name(kernel))}
            attrs |= self.describe(chain, returned, own)
            attrs |= _describe_writes(returned, {x: at for at, x in enumerate(operands)}, tensor)
            if names:
                attrs[program.SYMBOLS] = {own: theirs for theirs, own in names.items()}
            call = ops.create(program.CALL, results, operands, attrs)
        made = dict(zip(returned, call.results, strict=True))
        for tree, result in made.items():
            if tree.is_sink:
                tree.op.result.replace_all_uses_with(result)
        for value, holder in exports.items():
            self.tensors[value] = holder.op.operands[0] if holder.writes else made[holder]

    def create_kernel(self, operands: Sequence[ir.Value], names: Mapping[str, str]) -> ir.Operation:
        """An empty function that takes these operands. `names` has each symbol's name in it."""
        inputs = [types.rename_symbols(operand.type, names) for operand in operands]
        places = [ir.Location.name(f"in{i}") for i in range(len(operands))]
        with ir.InsertionPoint(ops.body(self.module)):
            kernel = ops.create_function("kernel", inputs, places)
        mark_as_kernel(kernel, names, self.forest.settings)
        return kernel

    def name(self, kernel: ir.Operation) -> str:
        """Names a new kernel, and erases it if the module has that one already."""
        if (name := kernel_name(kernel)) in self.kernels:
            kernel.erase()
        self.kernels.add(name)
        return name

    def describe(
        self, chain: Chain, returned: Mapping[Tree, Output], own: Container[ir.Value]
    ) -> dict[str, object]:
        """The attributes of a call that say which nodes it stands for, and why for no more."""
        inside = set().union(*(group.inside for group in chain.groups))
        definitions, device = (
            map(self.forest.definitions.__getitem__, inside),
            chain.groups[0].device,
        )
        members = [d.op for d in definitions if d.name != "fx.constant" and not d.traits.is_load]
        members += [tree.op for group in chain.groups for tree in group.trees]
        members.sort(key=lambda op: self.forest.positions[op.result])
        names = dict.fromkeys(ops.node_name(op.location) for op in members)
        stored = [tree for tree, output in returned.items() if output.target is None]
        found: dict[str, object] = {program.REPLACES: list(filter(None, names))}
        working = (op for op in members if traits.of(op.name).calculates)
        computed = set(map(ops.node_name, (op.location for op in working)))
        found[program.COMPUTES] = [name for name in names if name and name in computed]
        products = (op for op in members if traits.of(op.name).is_product)
        if multiplies := dict.fromkeys(
            filter(None, (ops.node_name(op.location) for op in products))
        ):
            found[program.MULTIPLIES] = list(multiplies)
        found[program.RESULTS] = [_stored_node(tree, own) for tree in stored]
        held = ["" if tree.is_sink else _finished_node(tree.op) for tree in stored]
        if any(held):
            found[program.HOLDS] = held
        cuts = {
            (ops.node_name(self.forest.roots[b.value].op.location) or "", b.reason): None
            for group in chain.groups
            for b in group.boundaries
            if b.value not in inside
        }
        if cuts:
            found[program.CUTS], found[program.BOUNDARY] = zip(*cuts, strict=True)
        return found | ({program.DEVICE: device} if device else {})


def outline(function: ir.Operation, forest: Forest, order: Sequence[ir.Operation | Chain]) -> None:
    outliner = _Outliner(function, forest)
    for item in order[:-1]:
        if isinstance(item, Chain):
            outliner.call(item)
        else:
            item.move_before(outliner.end)
    for op in reversed(forest.body):
        if traits.is_primitive(op.name) or traits.is_store(op.name):
            op.erase()
