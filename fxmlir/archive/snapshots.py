"""A module as `load` gives it, in a form that is read back in milliseconds.

Torch's reader imports Dynamo and sympy and makes a fake tensor for each node, and planning needs
those. A *snapshot* is the outcome: the graphs without the `meta` of their nodes, and the plan.
`save` puts one in the archive. Another build of fxmlir or torch has no use for that, and so makes
its own at its first `load`, and keeps it in the cache.

Whatever looks into a node's `meta` has torch read the archive then, which fills in all of them.
"""

import collections
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import library_ops as library_ops  # it defines ops that graphs call
from fxmlir import machine, torch_internals
from fxmlir.archive import pickling, tensors
from fxmlir.archive.tensors import Dtypes, Values
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.locks import cached_property
from fxmlir.dialects.core.target import CPU, Target
from fxmlir.runtime.module import inputs
from fxmlir.runtime.module.compiled import with_plan
from fxmlir.runtime.plan.planning import Plan
from fxmlir.runtime.plan.warming import Examples


def _graph_modules(root: GraphModule) -> list[GraphModule]:
    return [module for module in root.modules() if isinstance(module, GraphModule)]


def _nodes(root: GraphModule) -> list[Node]:
    return [node for module in _graph_modules(root) for node in module.graph.nodes]


def _by_path(values: Values) -> dict[tuple[str, str], Any]:
    return {(kind, path): x for kind, by_path in values.items() for path, x in by_path.items()}


def _this_cpu() -> Target:
    return machine.actual(CPU, torch.device("cpu"))


class _Deferred(collections.UserDict[Any, Any]):
    """A dict whose items are found when it is first used."""

    def __init__(self, find: Callable[[], dict[Any, Any]]) -> None:
        self._find = find

    @cached_property
    def data(self) -> dict[Any, Any]:
        return self._find()

    def copy(self) -> Any:
        return dict(self.data)

    __copy__ = copy

    def __or__(self, other: Any) -> Any:
        return self.data | dict(other)

    def __ror__(self, other: Any) -> Any:
        return dict(other) | self.data

    def __reduce__(self) -> Any:
        return dict, (self.data,)


class _Metadata:
    """What torch's reader gives of a module, and its snapshot lacks."""

    def __init__(self, nodes: list[Node], read_again: Callable[[], GraphModule]) -> None:
        self._nodes = nodes
        self._names = [node.name for node in nodes]
        self._read_again = read_again
        self._found: tuple[list[dict[str, Any]], dict[Any, Any]] | None = None

    def _read(self) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
        """The caller may be in a trace. Export's modes are global, and all others its thread's."""
        with ir_context():
            if self._found is None:
                with torch_internals.without_dispatch_modes(), ThreadPoolExecutor(1) as pool:
                    module = pool.submit(self._read_again).result()
                twins = _nodes(module)
                assert [twin.name for twin in twins] == self._names, "it has another graph now"
                self._found = [twin.meta for twin in twins], vars(module)["range_constraints"]
                for node, twin in zip(self._nodes, twins, strict=True):
                    if isinstance(node.meta, _Deferred):
                        node.meta = twin.meta
            return self._found

    def of_node(self, position: int) -> dict[str, Any]:
        return self._read()[0][position]

    def ranges(self) -> dict[Any, Any]:
        return self._read()[1]


@dataclass(frozen=True)
class Snapshot:
    devices: frozenset[torch.device]  # that a move would leave
    dtypes: Dtypes
    cpu: Target  # that it was planned on
    renamed: dict[str, str]  # the kernels that have another name than in the archive
    pickled: bytes

    @classmethod
    def of(
        cls, module: GraphModule, plan: Plan, examples: Examples, values: Values, **facts: Any
    ) -> "Snapshot":
        """Before the plan's first call. `values` has the module's weights."""
        placeholders = module.graph.find_nodes(op="placeholder")
        given = [(n, inputs.example_of(n.meta["val"])) for n in placeholders if "val" in n.meta]
        pickled = pickling.dumps((module, plan, examples, given), _nodes(module), _by_path(values))
        return cls(cpu=_this_cpu(), pickled=pickled, **facts)

    def restore(
        self, tables: tensors.Tables, values: Values, read_again: Callable[[Values], GraphModule]
    ) -> tuple[GraphModule, Examples]:
        """Raises if its plan does not hold here. `read_again` has torch read the module."""
        nodes, (module, plan, examples, given) = pickling.loads(self.pickled, _by_path(values))
        examples.expect()
        if self.cpu != _this_cpu():
            examples.require_overwrites(plan.runs, _this_cpu())
        for nested in _graph_modules(module)[1:]:
            nested.graph = nested.graph  # which recompiles it
        for node, example in given:
            node.meta["val"] = example
        result = with_plan(module, plan, strict=False)

        dtypes = self.dtypes
        objects = {path: x for path, x in values["constants"].items() if not torch.is_tensor(x)}

        def without_weights() -> GraphModule:
            stand_ins = tensors.stand_ins(tables, dtypes)
            stand_ins["constants"] |= objects
            return read_again(stand_ins)

        metadata = _Metadata(nodes, without_weights)
        for position, node in enumerate(nodes):
            node.meta = _Deferred(functools.partial(metadata.of_node, position))  # type: ignore[assignment]
        vars(result)["range_constraints"] = _Deferred(metadata.ranges)
        return result, examples
