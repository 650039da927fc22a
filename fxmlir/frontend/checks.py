"""The ops that stop a call for which a graph's types do not hold. `insert-checks` adds them.

A check of the inputs comes before any effect, so `runtime/module/guarded.py` can answer it by
running the original ops. One of a size that depends on data comes too late, and is an error.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native
from fxmlir.dialects.fx.assumptions import MORE, Case
from fxmlir.dialects.fx.solving import Bindings
from fxmlir.frontend import overlap


class BrokenAssumption(RuntimeError):
    """The inputs are not as tracing took them to be. Nothing has been computed or written."""


class UnexpectedSize(IndexError, RuntimeError):
    """Eager raises one or the other for a maximum of nothing, depending on the op."""


@functools.lru_cache(maxsize=1 << 10)
def _parse(cases: str) -> Any:
    return json.loads(cases)


def check_sizes(sizes: Sequence[int], cases: str, of_inputs: bool) -> None:
    """`cases` lists, in JSON, each one's values (0, 1, `MORE` or null for any) and its message."""
    if min(sizes) < MORE:
        for values, message in _parse(cases):
            if all(n in (None, min(size, MORE)) for n, size in zip(values, sizes, strict=True)):
                raise (BrokenAssumption if of_inputs else UnexpectedSize)(message)


def check_strides(x: torch.Tensor, strides: Sequence[int], message: str) -> None:
    dims = zip(x.shape, x.stride(), strides, strict=True)
    if x.numel() and any(size > 1 and have != want for size, have, want in dims):
        raise BrokenAssumption(message)


def check_order(x: torch.Tensor, order: Sequence[int], message: str) -> None:
    """That it is dense, with its dimensions in this order from the outermost in."""
    if not x.permute(list(order)).is_contiguous():
        raise BrokenAssumption(message)


def check_apart(
    written: Sequence[torch.Tensor], read: Sequence[torch.Tensor], message: str
) -> None:
    spans = [overlap.span(x, x.data_ptr()) for x in (*written, *read)]
    if overlap.overlapping(spans, range(len(written))):
        raise BrokenAssumption(message)


_library = torch.library.Library("fxmlir_checks", "DEF")
FUNCTIONS: dict[Any, Callable[..., None]] = {}  # what each op runs


def _define(schema: str, function: Callable[..., None]) -> Any:
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch_internals.register_fake(_library, name, lambda *_: None)
    op = getattr(torch.ops.fxmlir_checks, name).default
    FUNCTIONS[torch.fx.node.has_side_effect(op)] = function
    return op


_SIZES = _define("sizes(SymInt[] sizes, str cases, bool of_inputs) -> ()", check_sizes)
_define("strides(Tensor x, SymInt[] strides, str message) -> ()", check_strides)
_ORDER = _define("order(Tensor x, int[] order, str message) -> ()", check_order)
_define("apart(Tensor[] written, Tensor[] read, str message) -> ()", check_apart)


def describe(case: Case, bindings: Bindings[ir.Value]) -> str:
    """Such as `x.shape[0] is 1`."""

    def name(symbol: str) -> str:
        binding = bindings.get(symbol)
        if binding is None or binding.size != expr.symbol(symbol):
            return symbol
        dim = "" if binding.dim is None else f".shape[{binding.dim}]"
        return native.name_of(binding.holder) + dim

    if case.written:
        return "a tensor that the graph writes overlaps another of its inputs"
    parts = [f"{name(s)} is {'more than 1' if n == MORE else n}" for s, n in case.sizes.items()]
    return " and ".join(parts) or "an input has other strides than its example"


def insert_on_inputs(inputs: Sequence[Node], *, strides: bool) -> None:
    """For a fused graph: stops dynamic sizes of 0 and 1, and other strides if asked."""
    for x in inputs:
        graph = x.graph
        value = x.meta["val"]
        with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next):
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    problem = f"the graph was traced for {x.name}.shape[{dim}] of {MORE} or more"
                    cases = json.dumps([([small], problem) for small in range(MORE)])
                    read = graph.call_function(torch.ops.aten.sym_size.int, (x, dim))
                    read.meta["val"] = size
                    graph.call_function(_SIZES, ([read], cases, True)).meta["val"] = None
            if strides and getattr(torch_types.type_of(value, ""), "is_dense", False):
                examples = list(map(torch_internals.example_size, value.stride()))
                order = sorted(range(value.dim()), key=lambda dim: -examples[dim])
                problem = f"the graph was traced for other strides than {x.name} has"
                graph.call_function(_ORDER, (x, order, problem)).meta["val"] = None
