"""What a native call owes autograd, if grad is enabled and an operand requires it.

The call records no ops. Whatever it computes from such an operand gets a node that raises, so that
a backward pass cannot skip the call silently. Other results require no grad, as in eager.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxmlir import torch_internals
from fxmlir.dialects import plan
from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native
from fxmlir.runtime.kernel import kernels


@dataclass(frozen=True)
class Dependencies:
    """Each integer is a set of a run's operands, with a bit for each position."""

    of_results: Sequence[int]
    of_written: Mapping[int, int]  # by the position of an operand that the run writes
    # Those that autograd must follow op by op: a tensor that a result is a view of, and the
    # caller's inputs to a run with no kernel, which has a derivative.
    followed: int
    # The weights that only later calls read, such as a cache. A history would grow with each call.
    private: int


def _is_differentiable(value: ir.Value) -> bool:
    type_ = types.type_of(value)
    return isinstance(type_, types.Tensor) and type_.dtype.is_float


def _is_last(run: ir.Operation) -> bool:
    work = ("plan.run", "plan.host", "plan.launch")
    return bool(run == next(op for op in ops.children(run.parent)[::-1] if op.name in work))


def dependencies(run: ir.Operation, operands: Sequence[ir.Value]) -> Dependencies:
    *steps, end = ops.children(run)
    bits = {value: 1 << at for at, value in enumerate(operands)}
    own = dict(bits)
    bases = {value: value for value in operands}  # whose memory each value lies in
    stored = defaultdict[ir.Value, int](int)  # what was written to the memory of each base
    views = set()

    def sources(values: Iterable[ir.Value]) -> int:
        found = 0
        for value in filter(_is_differentiable, values):
            found |= own[value] | stored[bases[value]]
        return found

    for step in (step for step in steps if step.name != "plan.free"):
        is_cut = step.results and plan.callee(step) == "aten.detach.default"
        read = 0 if is_cut else sources(step.operands)
        shared = [] if is_cut else plan.shared_with(step)
        written = native.written(step)
        for value in filter(_is_differentiable, written):
            stored[bases[value]] |= read
        for result in step.results:
            own[result] = read
            bases[result] = bases[shared[0]] if shared else result
            if shared and not written:
                views.add(result)
    followed = {bases[value] for value in end.operands if value in views}
    if not any(step.name == "plan.launch" for step in steps):
        followed.update(value for value in operands if ops.producer(value) is None)
    makers = ((value, ops.producer(value)) for value in operands)
    weights = [value for value, op in makers if op is not None and op.name in plan.LOOKUPS]
    return Dependencies(
        [sources([value]) for value in end.operands],
        {at: stored[value] for at, value in enumerate(operands) if stored[value]},
        followed=sum(bits.get(value, 0) for value in followed),
        private=sum(map(bits.__getitem__, weights)) if _is_last(run) else 0,
    )


class _NoBackward(torch.autograd.Function):
    """`made` is no input to autograd, since it looks only at arguments that are tensors."""

    @staticmethod
    def forward(ctx: Any, written: Tensor | None, made: list[Tensor], *sources: Tensor) -> Any:
        if written is None:
            return tuple(map(Tensor.detach, made))
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(kernels.NO_BACKWARD)


class Tracking:
    """For the calls of a run in which the same operands require grad."""

    def __init__(self, found: Dependencies, tensors: Sequence[Tensor]) -> None:
        self._sources = [at for at, x in enumerate(tensors) if x.requires_grad]
        tracked = sum(1 << at for at in self._sources)
        self._results = [at for at, bits in enumerate(found.of_results) if bits & tracked]
        self._written = [
            at
            for at, bits in found.of_written.items()
            if bits & tracked and (tensors[at].requires_grad or not found.private & 1 << at)
        ]
        self._overwritten = [at for at in self._written if tensors[at].requires_grad]
        self._is_followed = bool(found.followed & tracked)

    def needs_ops(self, tensors: Sequence[Tensor]) -> bool:
        """Autograd refuses a write to a leaf, or to a view of one, before it happens."""
        overwritten = map(tensors.__getitem__, self._overwritten)
        return self._is_followed or any(
            x.is_leaf or torch_internals.is_view(x) for x in overwritten
        )

    def attach(self, tensors: Sequence[Tensor], results: Sequence[Any]) -> Sequence[Any]:
        """After the call. Returns the results that the caller gets."""
        sources = list(map(tensors.__getitem__, self._sources))
        written = list(map(tensors.__getitem__, self._written))
        for x in written:
            _NoBackward.apply(x, [], *(source for source in sources if source is not x))
        done = set(map(id, written))
        places = [at for at in self._results if id(results[at]) not in done]
        if not places:
            return results
        tracked = _NoBackward.apply(None, [results[at] for at in places], *sources)
        answer = list(results)
        for at, x in zip(places, tracked, strict=True):
            answer[at] = x
        return answer
