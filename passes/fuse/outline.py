"""Moves each group into a function, and calls it. Groups with the same IR share one function."""

import hashlib
from collections.abc import Sequence

from fxmlir.dialects import attributes, expr, fx, ops, program, types
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.types import SymInt
from fxmlir.passes.fuse.grouping import Group
from fxmlir.passes.fuse.trees import SINKS, Forest
from fxmlir.passes.space import Definition


def _symbols(definition: Definition) -> frozenset[str]:
    texts = [definition.attrs[key] for key in ("start", "step") if key in definition.attrs]
    texts += [definition.attrs["value"]] if definition.name == "fx.iota" else []
    places = {f"d{dim}" for dim in range(len(definition.type.shape))}
    return definition.type.symbols | (expr.symbols_of(map(expr.parse, texts)) - places)


def kernel_name(kernel: ir.Operation) -> str:
    """Renames a kernel after a hash of its IR."""
    attributes.put(kernel, "sym_name", "kernel")
    digest = hashlib.sha256(ops.to_text(kernel, locations=False).encode()).hexdigest()
    attributes.put(kernel, "sym_name", name := f"kernel_{digest[:16]}")
    return name


def _finished_node(root: ir.Operation) -> str:
    """The node that ends in this primitive. If it goes on, then the value is a partial result."""
    name = ops.node_name(root.location)
    users = (user for user in ops.users(root.result) if user.name != "fx.materialize")
    return name if name and all(ops.node_name(user.location) != name for user in users) else ""


class _Outliner:
    def __init__(self, function: ir.Operation, forest: Forest) -> None:
        self.module, self.forest = function.parent.operation, forest
        self.kernels = set(map(program.name_of, program.kernels(self.module)))
        self.tensors: dict[ir.Value, ir.Value] = {}  # the tensor that holds a root, or a sink
        self.end = forest.body[-1]

    def source(self, group: Group, value: ir.Value) -> ir.Value | None:
        """The tensor that a group loads a value from."""
        definition = self.forest.definitions[value]
        if value not in group.inside:
            return self.tensors[value]
        return definition.op.operands[0] if definition.name == "fx.read" else None

    def call(self, group: Group) -> None:
        order, settings = group.values, self.forest.settings
        sources = {value: self.source(group, value) for value in order}
        targets = [tree.op.operands[0] for tree in group.outputs if tree.op.name == "fx.write"]
        operands = list(dict.fromkeys([*(s for s in sources.values() if s is not None), *targets]))
        tensors = [*map(types.tensor_of, operands), *(o.type for o in group.outputs.values())]
        symbols = frozenset().union(
            *(_symbols(self.forest.definitions[value]) for value in order if value in group.inside),
            *(tensor.symbols for tensor in tensors),
        )
        given = {str(size) for operand in operands for size in types.tensor_of(operand).shape}
        with ir.InsertionPoint(self.end), group.trees[-1].op.location:
            for name in sorted(symbols - given):
                size = types.to_ir(SymInt(expr.symbol(name)))
                operands.append(ops.create("fx.size", [size]).result)
            with ir.InsertionPoint(ops.body(self.module)):
                places = [ir.Location.name(f"in{i}") for i in range(len(operands))]
                kernel = ops.create_function("kernel", [x.type for x in operands], places)
            facts = {"numerics": settings.numerics, "symbols": settings.limits(symbols)}
            attributes.put(kernel, program.KERNEL, facts)
            results = self.fill(kernel, group, sources, operands)
            attrs = {"callee": ir.FlatSymbolRefAttr.get(self.name(kernel)), **self.describe(group)}
            call = ops.create("func.call", results, operands, attrs)
        made = dict(zip(group.outputs, call.results, strict=True))
        for tree, result in made.items():
            if tree.is_sink:
                tree.op.result.replace_all_uses_with(result)
        for tree in filter(group.is_wanted_elsewhere, group.trees):
            self.tensors[tree.value] = made[group.keeper(tree.value) or tree]

    def fill(
        self,
        kernel: ir.Operation,
        group: Group,
        sources: dict[ir.Value, ir.Value | None],
        operands: Sequence[ir.Value],
    ) -> list[ir.Type]:
        arguments = dict(zip(operands, ops.body(kernel).arguments, strict=True))
        copies: dict[ir.Value, ir.Value] = {}
        results = []
        with ir.InsertionPoint(ops.body(kernel)):
            for value, source in sources.items():
                definition = self.forest.definitions[value]
                if source is not None:
                    with ir.Location.name(f"read{arguments[source].arg_number}"):
                        read = ops.create("fx.read", [value.type], [arguments[source]])
                    copies[value] = read.result
                    continue
                attrs = {k: a for k, a in definition.op.attributes.items() if k != program.DEVICE}
                inputs = [copies[operand] for operand in definition.operands]
                with definition.op.location:
                    copies[value] = ops.create(definition.name, [value.type], inputs, attrs).result
            for tree, output in group.outputs.items():
                with tree.op.location:
                    if output.target is None:
                        name, type_, inputs = "fx.materialize", types.to_ir(output.type), []
                    else:
                        name, type_ = "fx.write", types.to_ir(None)
                        inputs = [arguments[tree.op.operands[0]]]
                    results.append(
                        ops.create(name, [type_], [*inputs, copies[output.value]]).result
                    )
        ops.finish_function(kernel, results)
        return [result.type for result in results]

    def name(self, kernel: ir.Operation) -> str:
        if (name := kernel_name(kernel)) in self.kernels:
            kernel.erase()
        self.kernels.add(name)
        return name

    def describe(self, group: Group) -> dict[str, object]:
        definitions = (self.forest.definitions[value] for value in group.inside)
        members = [d.op for d in definitions if d.name not in ("fx.constant", "fx.read")]
        members += [tree.op for tree in group.trees]
        members.sort(key=lambda op: self.forest.positions[op.result])
        names = dict.fromkeys(ops.node_name(op.location) for op in members)
        stored = [tree for tree, output in group.outputs.items() if output.target is None]
        found: dict[str, object] = {program.REPLACES: list(filter(None, names))}
        found[program.RESULTS] = [
            (tree.is_sink and ops.node_name(tree.op.location)) or "" for tree in stored
        ]
        held = ["" if tree.is_sink else _finished_node(tree.op) for tree in stored]
        if any(held):
            found[program.HOLDS] = held
        cuts = {
            (ops.node_name(self.forest.roots[value].op.location) or "", reason): None
            for value, reason in group.boundaries
            if value not in group.inside
        }
        if cuts:
            found[program.CUTS], found[program.BOUNDARY] = zip(*cuts, strict=True)
        return found | ({program.DEVICE: group.device} if group.device else {})


def outline(function: ir.Operation, forest: Forest, order: Sequence[ir.Operation | Group]) -> None:
    outliner = _Outliner(function, forest)
    for item in order[:-1]:
        if isinstance(item, Group):
            outliner.call(item)
        else:
            item.move_before(outliner.end)
    for op in reversed(forest.body):
        if fx.is_primitive(op.name) or op.name in SINKS:
            op.erase()
