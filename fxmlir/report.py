"""What a transform tells its caller."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fxmlir.dialects.fx import sources

REPORT = "fxmlir_report"  # its key in a module's `meta`
_INDENT = " " * 9
_MOST_LINES = 3  # of source, for an entry of the text


@dataclass(frozen=True)
class Cost:
    """An estimate, at the sizes of the example inputs. Views are free."""

    launches: int = 0
    bytes: int = 0  # read and written

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.launches + other.launches, self.bytes + other.bytes)


@dataclass(frozen=True)
class Split:
    """A value that passes through memory from one kernel to another."""

    node: str
    reason: str
    source: str | None = None  # file:line


@dataclass(frozen=True)
class KernelCall:
    kernel: str  # its name in `torch.ops.fxmlir`
    nodes: tuple[str, ...]  # of the original graph, that it stands for
    ops: tuple[str, ...]  # the op of each of those nodes
    boundaries: tuple[str, ...] = ()  # why it is apart from the kernels that feed it
    splits: tuple[Split, ...] = ()  # those reasons, each with its place
    sources: tuple[str, ...] = ()  # the distinct file:line of its nodes
    before: Cost = Cost()  # of its nodes in eager, less those that an earlier call counts
    after: Cost = Cost()
    label: str = ""  # the kernel's name for people, such as `add_layer_norm_a53b`
    computes: tuple[str, ...] = ()  # those of its nodes whose arithmetic or product is here

    def __post_init__(self) -> None:
        if not self.label:  # as in an archive from before labels
            names = dict.fromkeys(short_op(op).strip("_") for op in self.ops)
            last = list(names)[-3:] or ["kernel"]
            digits = self.kernel.removeprefix("kernel_")[:4]
            object.__setattr__(self, "label", "_".join([*last, digits]))


@dataclass(frozen=True)
class NativeOp:
    node: str
    op: str
    reason: str
    source: str | None = None  # file:line


@dataclass(frozen=True)
class Fallback:
    """Calls that run the ops from before fusion, since tracing took a node to behave otherwise."""

    when: str
    node: str
    source: str | None = None  # file:line


@dataclass(frozen=True)
class ProductTiming:
    """What `autotune` measured for the products of one kernel."""

    nodes: tuple[str, ...]
    ours: float  # in seconds
    native: float  # PyTorch's products, with kernels of their own for the ops around them

    @property
    def is_ours(self) -> bool:
        return self.ours < self.native

    def __str__(self) -> str:
        return f"ours took {self.ours * 1e6:.1f} us, and PyTorch's {self.native * 1e6:.1f} us"


def short_op(op: str) -> str:
    """`silu`, of `aten.silu.default`."""
    return op.split(".")[1] if "." in op else op


def totals(calls: Sequence[KernelCall]) -> tuple[Cost, Cost]:
    """Before and after."""
    return sum((c.before for c in calls), Cost()), sum((c.after for c in calls), Cost())


def byte_count(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _change(before: Cost, after: Cost) -> str:
    moved = f"{byte_count(before.bytes)} -> {byte_count(after.bytes)}"
    return f"launches {before.launches} -> {after.launches}, bytes moved {moved}"


def source_lines(found: Iterable[str | None]) -> str:
    """`a.py:1, 2, b.py:3`, and a count of those that there is no room for."""
    distinct = [sources.split(sources.short(s)) for s in dict.fromkeys(found) if s]
    lines: dict[str, list[str]] = defaultdict(list)
    for file, line, _ in distinct[:_MOST_LINES]:
        lines[file].append(str(line))
    text = ", ".join(f"{file}:{', '.join(numbers)}" for file, numbers in lines.items())
    more = len(distinct) - _MOST_LINES
    return f"{text} and {more} more" if more > 0 else text


def _op_lines(entries: Iterable[NativeOp]) -> Iterator[str]:
    alike = defaultdict(list)
    for entry in entries:
        alike[entry.op, entry.reason].append(entry.source)
    for (op, reason), found in sorted(alike.items(), key=lambda item: -len(item[1])):
        yield f"  {len(found):4} x {op}  {reason}"
        if places := source_lines(found):
            yield f"{_INDENT}at {places}"


@dataclass(frozen=True)
class Report:
    calls: tuple[KernelCall, ...] = ()
    native: tuple[NativeOp, ...] = ()  # not counting views, which cost nothing
    before: Cost = Cost()  # of the whole graph
    after: Cost = Cost()
    fallbacks: tuple[Fallback, ...] = ()
    host_steps: tuple[NativeOp, ...] = ()  # of a compiled module: what needs Python, and why
    hints: tuple[str, ...] = ()  # options that would make it faster
    training_nodes: tuple[str, ...] = ()  # that `eval()` on the model would have changed
    # Under `freeze`: the weights that it made, those that they replace, and a plan's packed copies.
    folded_bytes: int = 0
    dropped_bytes: int = 0
    packed_bytes: int = 0
    timings: tuple[ProductTiming, ...] = ()

    def __add__(self, other: Report) -> Report:
        names = (entry.name for entry in dataclasses.fields(self))
        return Report(**{name: getattr(self, name) + getattr(other, name) for name in names})

    def by_kernel(self) -> dict[str, list[KernelCall]]:
        found = defaultdict(list)
        for call in self.calls:
            found[call.kernel].append(call)
        return dict(found)

    def to_json(self) -> str:
        """Its fields, and `kernels`: how often each is called."""
        counts = Counter(call.kernel for call in self.calls)
        return json.dumps({"kernels": counts, **dataclasses.asdict(self)}, indent=2)

    def _kernel_lines(self) -> Iterator[str]:
        for calls in self.by_kernel().values():
            short = dict.fromkeys(map(short_op, calls[0].ops))
            yield f"  {len(calls):4} x {calls[0].label}  {' '.join(short)}"
            if places := source_lines(source for call in calls for source in call.sources):
                yield f"{_INDENT}at {places}"
            yield _INDENT + _change(*totals(calls))
            splits = [split for call in calls for split in call.splits]
            for reason in dict.fromkeys(reason for call in calls for reason in call.boundaries):
                places = source_lines(split.source for split in splits if split.reason == reason)
                yield f"{_INDENT}apart from its producer{places and f' at {places}'}: {reason}"

    def _fallback_lines(self) -> Iterator[str]:
        for entry in self.fallbacks:
            yield f"no kernel runs where {entry.when}, since that changes '{entry.node}'"
            if places := source_lines([entry.source]):
                yield f"{_INDENT}at {places}"

    def _timing_lines(self) -> Iterator[str]:
        alike = defaultdict(list)
        for timing in self.timings:
            alike[timing.is_ours, str(timing)].append(timing)
        for (is_ours, times), found in alike.items():
            kept = "ours" if is_ours else "PyTorch's"
            yield f"autotune keeps {kept} for {len(found)} x {', '.join(found[0].nodes)}: {times}"

    def _weight_lines(self) -> Iterator[str]:
        if self.folded_bytes or self.dropped_bytes:
            made, dropped = byte_count(self.folded_bytes), byte_count(self.dropped_bytes)
            yield f"frozen: {made} of new weights take the place of {dropped}"
        if self.packed_bytes:
            packed = byte_count(self.packed_bytes)
            yield f"frozen: {packed} of those are packed for our products"

    def __str__(self) -> str:
        lines = [
            f"{len(self.by_kernel())} kernels, called {len(self.calls)} times",
            *self._kernel_lines(),
            f"{len(self.native)} ops left to PyTorch",
            *_op_lines(self.native),
            *[f"{len(self.host_steps)} steps need Python"] * bool(self.host_steps),
            *_op_lines(self.host_steps),
            *self._fallback_lines(),
            *self._timing_lines(),
            *self._weight_lines(),
            *(f"hint: {hint}" for hint in dict.fromkeys(self.hints)),
            f"in all: {_change(self.before, self.after)}",
        ]
        return "\n".join(map(sources.printable, lines))


@dataclass(frozen=True)
class TransformInfo:
    skipped: bool = False
    num_matches: int = 0  # kernel calls inserted
    is_clean: bool = False
    has_valid_shapes: bool = False
    report: Report = field(default_factory=Report)
