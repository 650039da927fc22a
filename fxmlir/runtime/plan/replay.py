"""`cuda_graphs=True`: captures a run as a CUDA graph at its second call, and replays that.

A graph has addresses built in, so each operand is of one of three sorts:

| an operand that | is | and at another address it |
|---|---|---|
| is a weight, or is written | used where it lies | gets another graph |
| had one storage in both calls, as a buffer does | used where it lies | is copied from then on |
| did not, as an activation | copied in | |

Results are copied out, so a caller may keep them. One that is a view of an operand, or of another
result, is made again as that view.
"""

import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxmlir import torch_internals
from fxmlir.backends.triton import capture
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import span
from fxmlir.runtime.plan import synchronising
from fxmlir.runtime.plan.assembly import Assembly
from fxmlir.runtime.plan.binding import Binding
from fxmlir.torch_internals import cuda

ENABLED = "fxmlir_cuda_graphs"  # in a module's `meta`
MAX_GRAPHS = 16  # for each run
_MAX_SEEN = 1024  # sets of sizes and addresses that have no graph yet


def _flat(x: Tensor) -> Tensor:
    """All the memory that a tensor reaches over."""
    return x.as_strided((span(x.shape, x.stride()),), (1,))


def _addresses(tensors: Sequence[Tensor], positions: Sequence[int]) -> tuple[int, ...]:
    return tuple(tensors[at].data_ptr() for at in positions)


def _share_storage(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    storages = set(map(torch_internals.storage_id, others))
    return bool(storages) and not storages.isdisjoint(map(torch_internals.storage_id, some))


def _is_within(x: Tensor, whole: Tensor) -> bool:
    start = x.storage_offset() - whole.storage_offset()
    fits = 0 <= start <= span(whole.shape, whole.stride()) - span(x.shape, x.stride())
    return bool(fits) and x.dtype == whole.dtype and _share_storage([x], [whole])


@dataclass(frozen=True)
class _View:
    """A result, as a part of an operand or of a block that is copied out."""

    base: int  # a position among the operands, which the blocks follow
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    def of(self, bases: Sequence[Tensor]) -> Tensor:
        base = bases[self.base]
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


def _as_views(
    results: Sequence[Tensor], operands: Sequence[Tensor]
) -> tuple[list[Tensor], list[_View | int]]:
    """The blocks to copy out, and each result as a view or as the position of a whole block."""
    bases = list(operands)
    found: dict[int, _View | int] = {}
    largest_first = sorted(enumerate(results), key=lambda item: -_flat(item[1]).nbytes)
    for position, x in largest_first:
        require(not (x.is_conj() or x.is_neg()), "a result is a view that changes signs")
        at = next((at for at, base in enumerate(bases) if _is_within(x, base)), None)
        if at is None:
            require(not _share_storage([x], operands), "a result is a view with another dtype")
            at = len(bases)
            is_whole = x.nbytes == _flat(x).nbytes == x.untyped_storage().nbytes()
            length = x.untyped_storage().nbytes() // x.element_size()
            require(not _share_storage([x], bases), "two results are views with other dtypes")
            bases.append(x if is_whole else x.as_strided((length,), (1,), 0))
            if is_whole:
                found[position] = at
                continue
        offset = int(x.storage_offset() - bases[at].storage_offset())
        found[position] = _View(at, x.shape, x.stride(), offset)
    return bases[len(operands) :], [found[position] for position in range(len(results))]


class _Graph:
    def __init__(
        self, binding: Binding, tensors: Sequence[Tensor], steady: list[int], moving: list[int]
    ) -> None:
        """`steady` and `moving` are positions: the second and third sorts of operand."""
        self.matches: Callable[..., bool] = torch_internals.matcher(tensors)
        self.steady = steady
        self.addresses = _addresses(tensors, steady)
        self.moving = moving
        self.copies = [torch.empty_like(_flat(tensors[at])) for at in moving]
        operands = list(tensors)
        for at, copy in zip(moving, self.copies, strict=True):
            operands[at] = copy.as_strided(tensors[at].shape, tensors[at].stride())
        self.stream = capture.current()
        self.graph, results = self.stream.capture(lambda: binding.execute(list(operands)))
        require(type(results) is tuple, "one of its ops failed under capture")
        self.blocks, self.results = _as_views(results, operands)

    def moved(self, tensors: Sequence[Tensor]) -> set[int]:
        """The operands that it took to be steady, and that are not."""
        now = _addresses(tensors, self.steady)
        if now == self.addresses:
            return set()
        return {at for at, a, b in zip(self.steady, now, self.addresses, strict=True) if a != b}

    def replay(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        with self.stream.replaying:
            cuda.copy_each(self.copies, [_flat(tensors[at]) for at in self.moving])
            self.graph.replay()
            bases = [*tensors, *map(Tensor.clone, self.blocks)]
        return tuple(bases[x] if isinstance(x, int) else x.of(bases) for x in self.results)


@dataclass
class _Seen:
    """A call that had no graph."""

    storages: list[weakref.ref[torch.UntypedStorage]]
    moving: set[int] = field(default_factory=set)  # operands that are known to

    @classmethod
    def of(cls, tensors: Sequence[Tensor], moving: Collection[int] = ()) -> "_Seen":
        return cls([weakref.ref(x.untyped_storage()) for x in tensors], set(moving))

    def is_steady(self, position: int, x: Tensor) -> bool:
        return position not in self.moving and self.storages[position]() is x.untyped_storage()


class Replays:
    def __init__(self, run: Assembly, weights: Collection[int]) -> None:
        """`weights` are positions among the run's operands."""
        self.run = run
        self.weights = weights
        self.graphs: dict[Any, _Graph | None] = {}  # None for what could not be captured
        self.seen: dict[Any, _Seen] = {}
        self.fixed: list[int] | None = None  # the first sort of operand

    def call(self, binding: Binding, tensors: list[Tensor]) -> Any:
        """As `binding.execute`, on the binding's device."""
        if torch.cuda.is_current_stream_capturing():
            return binding.execute(tensors)
        if self.fixed is None:
            # Under `torch.compile`, weights are operands like any other, but still parameters.
            parameters = (at for at, x in enumerate(tensors) if isinstance(x, torch.nn.Parameter))
            self.fixed = sorted({*self.weights, *self.run.written, *parameters})
        key = binding, capture.current(), _addresses(tensors, self.fixed)
        if (graph := self.graphs.get(key)) is None:
            return self._run_and_capture(key, binding, tensors)
        written = [tensors[at] for at in self.run.written]
        given = [tensors[at] for at in graph.moving]
        if not graph.matches(*tensors) or _share_storage(given, written):
            return binding.execute(tensors)
        if moved := graph.moved(tensors):
            self.seen[key] = _Seen.of(tensors, {*moved, *graph.moving})
            self.graphs.pop(key, None)
            return self._run_and_capture(key, binding, tensors)
        results = graph.replay(tensors)
        torch.autograd.graph.increment_version(written)
        return results

    def _run_and_capture(self, key: Any, binding: Binding, tensors: list[Tensor]) -> Any:
        """The run comes first, since a library cannot set itself up for a thread under capture."""
        if key in self.graphs:
            return binding.execute(tensors)
        if (seen := self.seen.pop(key, None)) is None:
            if len(self.seen) >= _MAX_SEEN:
                self.seen.clear()
            self.seen[key] = _Seen.of(tensors)
            return binding.execute(tensors)
        if len(self.graphs) >= MAX_GRAPHS:
            _warn(f"it has been captured for {MAX_GRAPHS} sets of sizes, addresses and streams")
            return binding.execute(tensors)
        operands = list(tensors)
        results = binding.execute(tensors)
        if type(results) is tuple:
            self.graphs[key] = self._capture(binding, operands, seen)
        return results

    def _capture(self, binding: Binding, tensors: Sequence[Tensor], seen: _Seen) -> _Graph | None:
        rest = sorted(set(range(len(tensors))).difference(self.fixed or ()))
        steady = [at for at in rest if seen.is_steady(at, tensors[at])]
        try:
            self._check_ops()
            return _Graph(binding, tensors, steady, sorted(set(rest).difference(steady)))
        except (Unsupported, RuntimeError) as why:
            _warn(str(why) if isinstance(why, Unsupported) else errors.describe(why))
            return None

    def _check_ops(self) -> None:
        for node in self.run.dispatched_nodes:
            require(not synchronising.may_wait(node), f"{node.target} may wait for the GPU")
        for node in () if capture.can_draw() else self.run.random_nodes:
            raise Unsupported(
                f"{node.target} draws random numbers, and torch {torch.__version__} cannot "
                "capture that without breaking other threads' draws"
            )


def _warn(reason: str) -> None:
    warnings.warn(f"part of this module runs without a CUDA graph: {reason}", stacklevel=1)
