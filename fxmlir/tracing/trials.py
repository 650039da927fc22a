"""Runs two exported programs on real tensors, to see if they agree. Their writes go to copies."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.frontend import effects
from fxmlir.tracing import signatures


def _nodes(exported: ExportedProgram) -> Iterator[Node]:
    for module in exported.graph_module.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def _can_try(node: Node) -> bool:
    """A collective would wait for other processes, and a write to a subclass cannot be diverted."""
    values = [n.meta.get("val") for n in node.all_input_nodes] if effects.count_writes(node) else []
    is_diverted = all(map(torch_types.is_ordinary, filter(torch.is_tensor, values)))
    return is_diverted and "c10d" not in getattr(node.target, "namespace", "")


class _Trial(torch.fx.Interpreter):
    def __init__(self, exported: ExportedProgram, values: Sequence[Any]) -> None:
        super().__init__(exported.graph_module)
        held = {**exported.state_dict, **exported.constants}
        given = iter(enumerate(values))
        # By a weight's path or an argument's position. Those that are written become copies.
        self.inputs: dict[Any, Any] = dict(
            next(given) if spec.kind is InputKind.USER_INPUT else (spec.target, held[spec.target])
            for spec in exported.graph_signature.input_specs
        )
        self.written: set[Any] = set()
        self._borrowed = {
            torch_internals.storage_id(x)
            for x in self.inputs.values()
            if torch_types.is_ordinary(x)
        }
        self._exported = exported

    def _copy_storage(self, x: torch.Tensor) -> None:
        borrowed = torch_internals.storage_id(x)
        self._borrowed.remove(borrowed)
        whole = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).clone()

        def moved(y: Any) -> Any:
            if not torch_types.is_ordinary(y) or torch_internals.storage_id(y) != borrowed:
                return y
            layout = y.storage_offset(), y.shape, y.stride()
            return y.new_empty(0).set_(whole.untyped_storage(), *layout)

        self.env = {node: torch_internals.tree_map(moved, y) for node, y in self.env.items()}
        copies = {key: copy for key, y in self.inputs.items() if (copy := moved(y)) is not y}
        self.inputs |= copies
        self.written |= copies.keys()

    def run_node(self, n: Node) -> Any:
        if isinstance(self.module, GraphModule) and effects.may_write(n, self.module):
            for x in torch_internals.tree_leaves(self.fetch_args_kwargs_from_env(n)):
                if torch_types.is_ordinary(x) and torch_internals.storage_id(x) in self._borrowed:
                    self._copy_storage(x)
        return super().run_node(n)

    def outputs(self, *, draws: bool) -> dict[str, Any]:
        """By their paths. Random draws are taken back."""
        tensors = filter(torch.is_tensor, self.inputs.values())
        devices = list({x.device for x in tensors if x.is_cuda})
        with torch.no_grad(), torch.random.fork_rng(devices, enabled=draws):
            flat = self.run(*self.inputs.values(), enable_io_processing=False)
        outputs = signatures.user_outputs(self._exported, flat)
        return dict(torch_internals.leaves_by_path(outputs))


def _is_close(a: Any, b: Any, tolerance: float) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and bool(a == b)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a, b)
    a, b = (x.detach().to(torch.cfloat if x.is_complex() else torch.float) for x in (a, b))
    is_moderate = b.abs() < torch.finfo(torch.float16).max  # unlike NaN, or a mask's fill
    if not torch.allclose(a[~is_moderate], b[~is_moderate], rtol=tolerance, equal_nan=True):
        return False
    return bool((a - b)[is_moderate].norm() <= tolerance * b[is_moderate].norm())


def _tolerance(exported: ExportedProgram) -> float:
    """Half the digits of its coarsest float."""
    values = (node.meta.get("val") for node in _nodes(exported))
    dtypes = {x.dtype for x in values if isinstance(x, torch.Tensor)} | {torch.float32}
    computed = dtypes & {torch.float32, torch.float16, torch.bfloat16}
    return float(max(torch.finfo(dtype).eps for dtype in computed) ** 0.5)


def _varied(x: Any) -> Any:
    """An example of zeros or ones would hide a difference."""
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        return x
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.empty_like(x).copy_((x.to(noise) + noise) / 2)


def agree(first: ExportedProgram, second: ExportedProgram, values: Sequence[Any]) -> bool:
    """In their results and their writes, on these flat inputs and on others of their sizes."""
    nodes = [*_nodes(first), *_nodes(second)]
    if not all(map(_can_try, nodes)):
        return False
    tolerance = _tolerance(first)
    draws = any(map(effects.draws, nodes))
    has_floats = any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in values)
    for inputs in (values, list(map(_varied, values)))[: 1 + has_floats]:
        one = _Trial(first, inputs)
        two = _Trial(second, inputs)
        got = one.outputs(draws=draws)
        want = two.outputs(draws=draws)
        for key in one.written | two.written:
            got[key] = one.inputs.get(key)
            want[key] = two.inputs.get(key)
        if got.keys() != want.keys():
            return False
        if not all(_is_close(got[key], want[key], tolerance) for key in got):
            return False
    return True
