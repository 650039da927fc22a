"""Finds the branches of a model's own Python that give another answer at a size of 0 or 1.

Export takes a dynamic size to be at least 2, so it settles `if size == 1` with no guard. Often the
other side is only a quicker way to the same answer, as in transformers' attention, and one module
should then serve both. So the model is exported at such a size too, and both graphs are run.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from fxmlir import torch_internals
from fxmlir.tracing import signatures, trials
from fxmlir.tracing.session import Inputs

_MOST_AT_ONCE = 3  # sizes that are made small together


def _sizes(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, torch.Tensor) else [value]


def _small_sizes(traced: Sequence[Any], exported: ExportedProgram) -> Iterator[dict[Any, int]]:
    """Values for the symbols of these inputs. Some are 1, or later 0, and the rest as traced."""
    examples = {}
    for size in itertools.chain.from_iterable(map(_sizes, traced)):
        if isinstance(size, torch.SymInt):
            for symbol in sorted(torch_internals.sympy_of(size).free_symbols, key=str):
                examples[symbol] = int(torch_internals.symbol_facts(size, symbol)[2])
    ranges = exported.range_constraints
    free = [symbol for symbol in examples if symbol not in ranges or ranges[symbol].lower <= 2]
    for small in (1, 0):
        for count in range(1, _MOST_AT_ONCE + 1):
            for symbols in itertools.combinations(free, count):
                yield examples | dict.fromkeys(symbols, small)


def _narrowed(example: Any, traced: Any, symbols: Mapping[Any, int]) -> Any:
    for dim, size in enumerate(_sizes(traced)):
        if isinstance(size, torch.SymInt):
            length = int(torch_internals.sympy_of(size).subs(symbols))
            is_tensor = isinstance(example, torch.Tensor)
            example = example.detach().narrow(dim, 0, length) if is_tensor else length
    return example


def _holds(branch: str, values: Sequence[Any]) -> bool:
    try:
        return torch_internals.holds(branch, values)
    except ZeroDivisionError:
        return False


def deciding_branches(
    exported: ExportedProgram,
    inputs: Inputs,
    branches: Sequence[str],
    export_static: Callable[[Inputs], ExportedProgram],
) -> tuple[str, ...]:
    """Those of `branches` that a small size turns, unless the answer is then seen to stay."""
    examples, structure = torch_internals.tree_flatten(inputs)
    traced = [node.meta.get("val") for node in signatures.user_inputs(exported)]
    harmless: set[str] = set()
    deciding: set[str] = set()
    for symbols in _small_sizes(traced, exported) if branches else ():
        try:
            values = [_narrowed(*pair, symbols) for pair in zip(examples, traced, strict=True)]
        except RuntimeError:  # a derived size would be negative
            continue
        turned = {branch for branch in branches if not _holds(branch, values)}
        if turned <= harmless or not turned.isdisjoint(deciding):
            continue
        values = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in values]
        try:
            static = export_static(torch_internals.tree_unflatten(values, structure))
            is_harmless = trials.agree(exported, static, values)
        except Exception:  # nothing shows that the trace is right at these sizes
            is_harmless = False
        (harmless if is_harmless else deciding).update(turned - harmless)
    return tuple(branch for branch in branches if branch in deciding)
