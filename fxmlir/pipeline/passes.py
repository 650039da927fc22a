"""`register_pass`: a user's MLIR pass over a graph's native ops.

The pass uses nothing but MLIR's bindings. What our own rewrites must keep up as they go, which is
each op's identity, effects and origin, is worked out afterwards from what it changed.
"""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Graph, GraphModule

from fxmlir import torch_internals
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import PassError, Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import native, program, sources
from fxmlir.driver import Compilation
from fxmlir.frontend import callables, effects
from fxmlir.passes import effects as effects_pass
from fxmlir.passes import manager
from fxmlir.passes.canonicalize import erase_dead
from fxmlir.pipeline import registry
from fxmlir.pipeline.transforms import UsersConfig
from fxmlir.report import TransformInfo

Function = Callable[[Any], None]
F = TypeVar("F", bound=Function)

_BEFORE = "fx.before"  # while a user's pass runs: the position that an op had
_EFFECTS = (native.WRITES, native.ALIASES, native.EFFECT)


@dataclass(frozen=True)
class _Before:
    name: str
    node: str
    origin: str  # the imported node that it computes
    arguments: dict[str, Any]
    operands: list[tuple[int | None, ir.Type]]  # the position of the op that gave each
    location: ir.Location


def _position(value: ir.Value) -> int | None:
    op = ops.producer(value)
    return None if op is None else attributes.get(op, _BEFORE)


def _arguments(op: ir.Operation) -> dict[str, Any]:
    return {key: attribute for key, attribute in op.attributes.items() if "." not in key}


def _remember(function: ir.Operation) -> list[_Before]:
    found = []
    for at, op in enumerate(ops.children(function)):
        attributes.put(op, _BEFORE, at)
        node, operands = native.node_of(op), [(_position(v), v.type) for v in op.operands]
        origin = attributes.get(op, native.MADE_FOR) or node
        found.append(_Before(op.name, node, origin, _arguments(op), operands, op.location))
    return found


def _describe_effects(op: ir.Operation) -> None:
    """As import would, from a node that stands in for it."""
    require(len(op.results) == 1, "needs one result")
    require(isinstance(types.type_of(op.result), types.Tensor), "must give a tensor")
    graph, named = Graph(), native.arguments(op)
    nodes = [graph.placeholder(f"operand{at}") for at in range(len(op.operands))]
    args, kwargs = torch_internals.tree_map(
        lambda x: nodes[x.position] if isinstance(x, OperandRef) else x,
        (native.leading(op, named), named),
    )
    node = graph.call_function(callables.named(op.name), args, kwargs)
    known = dict(zip([*nodes, node], map(types.type_of, [*op.operands, op.result]), strict=True))
    root = GraphModule(torch.nn.Module(), Graph())
    found = effects.describe(node, effects.named_arguments(node), root, known)
    require(native.WRITES not in found, "writes to an operand, which a new op may not")
    order = [nodes.index(operand) for operand in effects.operands(node)]
    for key in (key for key in _EFFECTS if key in op.attributes):
        del op.attributes[key]
    for key, value in found.items():
        attributes.put(op, key, value if key == native.EFFECT else [order[at] for at in value])


class _Adopter:
    """Makes what a pass did to one function look like the work of one of our rewrites."""

    def __init__(self, function: ir.Operation, name: str, before: list[_Before]) -> None:
        self.function, self.name, self.before = function, name, before
        self.stands_for: dict[ir.Value, _Before] = {}  # new ops, and the old one that each replaces

    def mark(self, op: ir.Operation, origin: str) -> None:
        attributes.put(op, native.MADE_FOR, origin)
        attributes.put(op, native.REWRITES, (*attributes.get(op, native.REWRITES, ()), self.name))

    def compare(self, op: ir.Operation, old: _Before) -> None:
        if _arguments(op) != old.arguments or len(op.operands) != len(old.operands):
            _describe_effects(op)
            self.mark(op, old.origin)
            return
        for value, (at, type_) in zip(op.operands, old.operands, strict=True):
            require(value.type == type_, f"now takes a {value.type} in the place of a {type_}")
            if at is not None and ops.producer(value) and _position(value) is None:
                self.stands_for.setdefault(value, self.before[at])

    def adopt(self, op: ir.Operation, taken: set[str]) -> None:
        """A new op, after its users. It takes the name of the op that it replaces, if free."""
        users = (self.stands_for.get(r) for user in ops.users(op.result) for r in user.results)
        old = own = self.stands_for.get(op.result)
        if old is None and (old := next(filter(None, users), None)):
            self.stands_for[op.result] = old
        node = own.node if own and own.node else f"{old.node if old else 'op'}_part"
        while node in taken:
            node += "_"
        taken.add(node)
        attributes.put(op, native.NODE, node)
        attributes.put(op, native.MADE_FOR, old.origin if old else node)
        op.location = ir.Location.name(node, old.location if old else op.location)
        if own:
            self.mark(op, own.origin)

    def visit(self, op: ir.Operation, seen: set[int]) -> None:
        at = attributes.get(op, _BEFORE)
        if at is None or at in seen or self.before[at].name != op.name:  # new, or a clone
            for key in [key for key, _ in op.attributes.items() if key.startswith("fx.")]:
                del op.attributes[key]
            require(native.is_native(op.name), "is not named aten.*, prims.* or custom.*")
            _describe_effects(op)
        else:
            seen.add(at)
            self.compare(op, self.before[at])

    def run(self) -> None:
        seen: set[int] = set()
        for op in ops.children(self.function):
            try:
                self.visit(op, seen)
            except Unsupported as reason:
                problem = f"after the pass '{self.name}', '{op.name}' op {reason}"
                raise PassError(problem, where=sources.model_line(op.location)) from None
        erase_dead(self.function)
        body = ops.children(self.function)
        taken = {native.node_of(op) for op in body if _BEFORE in op.attributes}
        taken |= set(map(native.name_of, ops.body(self.function).arguments))
        for op in reversed(body):
            if _BEFORE in op.attributes:
                del op.attributes[_BEFORE]
            else:
                self.adopt(op, taken)
        effects_pass.update(self.function)


def _run(name: str, function: Function, module: ir.Operation) -> None:
    before = list(map(_remember, program.graphs(module)))
    function(module)
    try:
        module.verify()
    except ir.MLIRError as invalid:
        problem = next((d.message for d in invalid.error_diagnostics), invalid.message)
        raise PassError(f"the pass '{name}' left invalid IR: {problem}") from None
    for graph, known in zip(program.graphs(module), before, strict=True):
        _Adopter(graph, name, known).run()


def _transform(
    name: str, compilation: Compilation, root: GraphModule, path: str, config: UsersConfig
) -> tuple[GraphModule, TransformInfo]:
    count = sum(map(len, compilation.rewrite(root, path, name, config, lambda _: True).values()))
    if config.verify:  # export adds the checks; after fusion, its ops would be gone
        root = compilation.export(root, path)
    return root, TransformInfo(num_matches=count, is_clean=True, has_valid_shapes=True)


def register_pass(name: str) -> Callable[[F], F]:
    """Registers `function(module)` as a transform, and as a flag of `fxmlir-opt`.

    It changes the MLIR module in place, through MLIR's Python bindings.
    """
    registry.check_name(name, "register_pass")
    if not re.fullmatch(r"[a-z][a-z0-9_-]{2,}", name):
        raise ValueError(
            f"{name!r} cannot be a flag: a pass's name has three or more small letters, digits, "
            "'-' and '_', and begins with a letter"
        )
    if name in manager.PASSES and manager.PASSES[name].function is None:
        raise ValueError(f"{name!r} is one of fxmlir's passes; choose another name")

    def register(function: F) -> F:
        summary = (inspect.getdoc(function) or "a user's pass").partition("\n")[0]
        run = functools.partial(_run, name, function)
        file = function.__code__.co_filename if inspect.isfunction(function) else None
        manager.PASSES[name] = manager.Pass(summary, function=run, file=file)
        registry.TRANSFORMS[name] = registry.Transform(
            functools.partial(_transform, name), UsersConfig, works_on_ir=True, takes_options=True
        )
        return function

    return register
