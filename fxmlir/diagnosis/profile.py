"""What `profile` measured, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fxmlir.dialects.fx import sources
from fxmlir.report import byte_count, source_lines

Bound = Literal["memory", "cache", "arithmetic"]
_FIGURES = ("share", "time", "eager", "speed", "of limit", "calls")
_HEADER = (*_FIGURES, "kernel or op", "shapes", "module", "source")
_ALIGNMENT = ">>>><><<<<"
_MARGIN = 1.25  # by which a step may beat a limit that was measured so briefly
_WIDTH = 100  # of the advice


def common_module(paths: Sequence[str]) -> str:
    """The module that holds them all, with `*` for any layer: `layers.*.mlp`."""
    parts = []
    for names in zip(*(path.split(".") for path in paths), strict=False):
        are_numbers = all(name.isdecimal() or name == "*" for name in names)
        if len(set(names)) > 1 and not are_numbers:
            break
        parts.append(names[0] if len(set(names)) == 1 else "*")
    return ".".join(parts)


@dataclass(frozen=True)
class Timing:
    """Of one kernel call or native op, or of several that are alike. Figures are their sums."""

    name: str  # a kernel's label, or a native op's name
    kernel: str | None  # its name in `torch.ops.fxmlir`
    nodes: tuple[str, ...]  # of the original graph
    sources: tuple[str, ...]  # their distinct file:line
    seconds: float
    eager_seconds: float | None  # None if the module no longer has its ops from before fusion
    bytes: int  # read and written; an estimate
    share: float  # of the time of all steps
    eager_nodes: tuple[str, ...]  # whose time `eager_seconds` is
    module: str  # the path of the one that those are in
    shapes: str  # of its first call
    weight_bytes: int  # those of its `bytes` that are read from parameters and buffers
    has_quantised_weights: bool
    operations: int  # of its products; a multiply-add counts as two
    least_seconds: float  # in which this machine could move its bytes, or do its operations
    bound: Bound  # which of those takes longer
    reason: str | None  # why an op is left to PyTorch
    calls: int = 1

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0

    @property
    def of_limit(self) -> float | None:
        """At most 1. None if it did less than its shapes ask, as attention does behind a mask."""
        if not self.seconds or self.least_seconds > _MARGIN * self.seconds:
            return None
        return min(self.least_seconds / self.seconds, 1.0)

    def __add__(self, other: Timing) -> Timing:
        eager = [t.eager_seconds for t in (self, other) if t.eager_seconds is not None]
        summed: tuple[str, ...] = ("nodes", "seconds", "bytes", "share", "calls", "eager_nodes")
        summed += ("weight_bytes", "operations", "least_seconds")
        sums = {name: getattr(self, name) + getattr(other, name) for name in summed}
        sums["sources"] = tuple(dict.fromkeys(self.sources + other.sources))
        sums["module"] = common_module([self.module, other.module])
        return dataclasses.replace(self, eager_seconds=sum(eager) if eager else None, **sums)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"


def _cells(row: Timing) -> tuple[str, ...]:
    speed = f"{byte_count(row.bytes_per_second)}/s"
    if row.bound == "arithmetic":
        speed = f"{row.operations / row.seconds / 1e9:,.1f} Gop/s"
    return (
        f"{row.share:.1%}",
        duration(row.seconds),
        duration(row.eager_seconds),
        "-" if row.of_limit is None else speed,
        "   -" if row.of_limit is None else f"{row.of_limit:4.0%} {row.bound}",
        str(row.calls),
        row.name,
        row.shapes,
        row.module or "-",
        source_lines(row.sources),
    )


@dataclass(frozen=True)
class Profile:
    steps: tuple[Timing, ...]  # in the order of the graph
    seconds: float  # of a whole call, with no clock between its steps
    eager_seconds: float | None  # likewise, of the ops from before fusion
    copy_bytes_per_second: float  # read and written, by a copy that is too large for a cache
    device: str
    eager_is_frozen: bool = False  # whether the eager ops are those that `freeze` made
    advice: tuple[str, ...] = ()  # what to try, with what concerns the most time first

    @property
    def rows(self) -> list[Timing]:
        """One for each kernel, and for native ops of one line and shape. The slowest is first."""
        alike = defaultdict(list)
        for step in self.steps:
            alike[step.kernel or (step.name, step.sources, step.shapes)].append(step)
        rows = (sum(rest, first) for first, *rest in alike.values())
        return sorted(rows, key=lambda row: -row.seconds)

    def to_json(self) -> str:
        """Its fields, and `rows`."""

        def entry(timing: Timing) -> dict[str, object]:
            derived = {"bytes_per_second": timing.bytes_per_second, "of_limit": timing.of_limit}
            return dataclasses.asdict(timing) | derived

        lists = {"rows": list(map(entry, self.rows)), "steps": list(map(entry, self.steps))}
        return json.dumps(dataclasses.asdict(self) | lists, indent=2)

    def _table(self) -> list[str]:
        table = [_HEADER, *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return [
            "  ".join(map("{:{}{}}".format, cells, _ALIGNMENT, widths)).rstrip() for cells in table
        ]

    def __str__(self) -> str:
        lines = self._table()
        eager = (
            "" if self.eager_seconds is None else f", and {duration(self.eager_seconds)} unfused"
        )
        lines.append(
            f"a call on {self.device} takes {duration(self.seconds)}{eager}; timed one by one, "
            f"its steps take {duration(sum(step.seconds for step in self.steps))}"
        )
        if self.eager_is_frozen:
            lines.append("eager ran on the frozen weights, with norms folded and layers merged")
        lines.append(f"a large copy moves {byte_count(self.copy_bytes_per_second)}/s")
        lines.append("what to try:" if self.advice else "what to try: nothing stands out")
        for text in self.advice:
            lines += textwrap.wrap(
                text,
                _WIDTH,
                initial_indent="- ",
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        return "\n".join(map(sources.printable, lines))
