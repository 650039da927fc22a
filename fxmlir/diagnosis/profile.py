"""What `profile` measured, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from dataclasses import dataclass

from fxmlir.dialects.fx import sources
from fxmlir.report import byte_count, source_lines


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
    calls: int = 1

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds else 0.0

    def __add__(self, other: Timing) -> Timing:
        eager = [t.eager_seconds for t in (self, other) if t.eager_seconds is not None]
        summed = ("nodes", "seconds", "bytes", "share", "calls")
        sums = {name: getattr(self, name) + getattr(other, name) for name in summed}
        sums["sources"] = tuple(dict.fromkeys(self.sources + other.sources))
        return dataclasses.replace(self, eager_seconds=sum(eager) if eager else None, **sums)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"


@dataclass(frozen=True)
class Profile:
    steps: tuple[Timing, ...]  # in the order of the graph
    seconds: float  # of a whole call, with no clock between its steps
    eager_seconds: float | None  # likewise, of the ops from before fusion
    copy_bytes_per_second: float  # read and written, by a copy that is too large for a cache
    device: str

    @property
    def rows(self) -> list[Timing]:
        """One for each kernel, and for each native op on one source line. The slowest is first."""
        alike = defaultdict(list)
        for step in self.steps:
            alike[step.kernel or (step.name, step.sources)].append(step)
        rows = (sum(rest, first) for first, *rest in alike.values())
        return sorted(rows, key=lambda row: -row.seconds)

    def to_json(self) -> str:
        """Its fields, and `rows`."""

        def entry(timing: Timing) -> dict[str, object]:
            return dataclasses.asdict(timing) | {"bytes_per_second": timing.bytes_per_second}

        lists = {"rows": list(map(entry, self.rows)), "steps": list(map(entry, self.steps))}
        return json.dumps(dataclasses.asdict(self) | lists, indent=2)

    def _cells(self, row: Timing) -> tuple[str, ...]:
        return (
            f"{row.share:.1%}",
            _duration(row.seconds),
            _duration(row.eager_seconds),
            f"{byte_count(row.bytes_per_second)}/s",
            f"{row.bytes_per_second / self.copy_bytes_per_second:.0%}",
            str(row.calls),
            row.name,
            source_lines(row.sources),
        )

    def __str__(self) -> str:
        header = ("share", "time", "eager", "moves", "of copy", "calls", "kernel or op", "source")
        table = [header, *map(self._cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(map("{:{}{}}".format, cells, ">>>>>><<", widths)).rstrip() for cells in table
        ]
        eager = (
            "" if self.eager_seconds is None else f", and {_duration(self.eager_seconds)} unfused"
        )
        lines += [
            f"a call on {self.device} takes {_duration(self.seconds)}{eager}; timed one by one, "
            f"its steps take {_duration(sum(step.seconds for step in self.steps))}",
            f"a large copy moves {byte_count(self.copy_bytes_per_second)}/s",
        ]
        return "\n".join(map(sources.printable, lines))
