"""What a transform tells its caller."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class KernelCall:
    kernel: str  # its name in `torch.ops.fxmlir`
    nodes: tuple[str, ...]  # of the original graph, that it stands for
    ops: tuple[str, ...]  # the op of each of those nodes
    boundaries: tuple[str, ...] = ()  # why it is apart from the kernels that feed it


@dataclass(frozen=True)
class NativeOp:
    node: str
    op: str
    reason: str
    source: str | None = None  # file:line


@dataclass(frozen=True)
class Report:
    calls: tuple[KernelCall, ...] = ()
    native: tuple[NativeOp, ...] = ()  # not counting views, which cost nothing

    def __add__(self, other: Report) -> Report:
        return Report(self.calls + other.calls, self.native + other.native)

    def __str__(self) -> str:
        counts = Counter(call.kernel for call in self.calls)
        lines = [f"{len(counts)} kernels, called {len(self.calls)} times"]
        for name, call in {call.kernel: call for call in self.calls}.items():
            short = dict.fromkeys(op.split(".")[1] if "." in op else op for op in call.ops)
            lines.append(f"  {counts[name]:4} x {name}  {' '.join(short)}")
            lines += [f"{'':9}apart from its producer: {reason}" for reason in call.boundaries]
        lines.append(f"{len(self.native)} ops left to PyTorch")
        reasons = Counter((entry.op, entry.reason) for entry in self.native)
        lines += [f"  {n:4} x {op}  {reason}" for (op, reason), n in reasons.most_common()]
        return "\n".join(lines)


@dataclass(frozen=True)
class TransformInfo:
    skipped: bool = False
    num_matches: int = 0  # kernel calls inserted
    is_clean: bool = False
    has_valid_shapes: bool = False
    report: Report = field(default_factory=Report)
