"""Runs a module's ops from before fusion, and marks after each the lap of its step.

They are held as FX's Python source, with one node on each line, so that is what is read and edited.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxmlir.diagnosis import crediting
from fxmlir.diagnosis.crediting import Op
from fxmlir.diagnosis.laps import ENTRY, Lap, Step
from fxmlir.diagnosis.profile import common_module
from fxmlir.runtime.module import original
from fxmlir.runtime.module.original import Code, Original

_LAP = "_fxmlir_lap"  # names in the edited source
_ONCE = "_fxmlir_once"
_UNPACKS = "fxmlir_library.unpack_"


def _forward(tree: ast.Module) -> ast.FunctionDef:
    return next(statement for statement in tree.body if isinstance(statement, ast.FunctionDef))


def _lines(forward: ast.FunctionDef) -> list[list[ast.stmt]]:
    """Each is a node, and then what can be freed."""
    return [list(line) for _, line in itertools.groupby(forward.body, lambda x: x.lineno)]


def _node(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if value:
            return name, value
    return None


def _names(value: ast.AST) -> Iterator[str]:
    """In the order of the source."""
    if isinstance(value, ast.Name):
        yield value.id
    for child in ast.iter_child_nodes(value):
        yield from _names(child)


def _ops(code: Code) -> dict[str, Op]:
    found: dict[str, Op] = {}
    for line in _lines(_forward(ast.parse(code.source))):
        if node := _node(line[0]):
            name, value = node
            target = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
            operands = tuple(used for used in _names(value) if used in found)
            is_op = target not in ("", "getattr")
            found[name] = Op(target.removeprefix("torch.ops.") if is_op else "", operands)
    return found


class EagerOps:
    """`holder` has the weights that `ops` read."""

    def __init__(
        self, ops: Original, holder: GraphModule, rewritten: Original, steps: Sequence[Step]
    ) -> None:
        self._original = ops
        self._holder = holder
        self._steps = steps
        self._unpacked: dict[tuple[str, str], Any] = {}
        self._ops = {path: _ops(code) for path, code in ops.graphs.items()}
        self._owners: dict[str, dict[str, int]] = {}
        self._credited: dict[int, list[str]] = defaultdict(list)
        for path, eager in self._ops.items():
            own = {at: step for at, step in enumerate(steps) if step.path == path}
            later = _ops(rewritten.graphs[path]) if path in rewritten.graphs else {}
            self._owners[path] = crediting.owners(eager, later, own)
            for name, at in self._owners[path].items():
                if not eager[name].target.startswith(_UNPACKS):
                    self._credited[at].append(name)

    @classmethod
    def of(
        cls, module: GraphModule, unfrozen: GraphModule | None, steps: Sequence[Step]
    ) -> EagerOps | None:
        """None if the module no longer has its ops from before fusion."""
        if (own := original.find(module)) is None:
            return None
        if unfrozen is None:
            return cls(own, module, own, steps)
        return cls(Original.of(unfrozen), unfrozen, own, steps)

    def nodes_of(self, position: int) -> tuple[str, ...]:
        """The ops that count towards a step."""
        return tuple(self._credited[position])

    def module_of(self, position: int) -> str:
        """The one that holds a step's products or, if it has none, the ops that it computes."""
        step = self._steps[position]
        credited = self._credited[position]
        if not credited:  # it moves data for the ops of other steps
            owners = self._owners.get(step.path, {})
            others = {owners[name] for name in step.replaces if name in owners}
            return common_module([self.module_of(at) for at in others if self._credited[at]])
        ops = self._ops[step.path]
        products = [name for name in credited if ops[name].is_product]
        merged = {name for name in products if name.endswith("_merged")}
        if merged:  # it has the module of its first layer, and each of its parts has its own
            products += [name for name, op in ops.items() if merged.intersection(op.operands)]
        computed = [name for name in credited if name in step.computes]
        modules = self._original.graphs[step.path].modules
        names = products or computed or credited
        return common_module([modules[name] for name in names if name in modules])

    def _once(self, path: str, name: str, compute: Callable[[], Any]) -> Any:
        if (path, name) not in self._unpacked:
            self._unpacked[path, name] = compute()
        return self._unpacked[path, name]

    def _edited(self, path: str, code: Code, owners: Mapping[str, int], lap: Lap | None) -> Code:
        """A packed weight is unpacked only once, since eager's own model would hold it plain."""
        tree = ast.parse(code.source)
        lines = _lines(forward := _forward(tree))
        is_entered = False
        for line in lines:
            if (node := _node(line[0])) is None:
                continue
            name, value = node
            if self._ops[path][name].target.startswith(_UNPACKS):
                once = f"{name} = {_ONCE}({path!r}, {name!r}, lambda: {ast.unparse(value)})"
                line[:1] = ast.parse(once).body
            elif name in owners:
                line += ast.parse(f"{_LAP}({owners[name]})").body
                if not is_entered:
                    line[:0] = ast.parse(f"{_LAP}({ENTRY})").body
                    is_entered = True
        forward.body = [statement for line in lines for statement in line]
        return Code(ast.unparse(tree), code.names | {_LAP: lap, _ONCE: self._once})

    def runner(self, lap: Lap | None = None) -> Callable[..., Any]:
        """A function of the module's inputs. Without `lap`, it marks none."""
        graphs = {
            path: self._edited(path, code, self._owners[path] if lap else {}, lap)
            for path, code in self._original.graphs.items()
        }
        edited = dataclasses.replace(self._original, graphs=graphs)
        return functools.partial(edited.run, self._holder)
