"""Modules that run a kernel, or a rewritten op, beside the ops that it replaced.

The first that diverges raises. The eager ops start from the values that its producers really gave,
so errors do not add up, and the kernel or the rewrite that is named is the one at fault.
"""

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Interpreter

from fxmlir import torch_internals
from fxmlir.diagnosis import examples, reproducers, tolerance
from fxmlir.diagnosis.cuda_eager import CudaArithmetic
from fxmlir.diagnosis.tolerance import Difference
from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import calls, native, program
from fxmlir.frontend import exporter
from fxmlir.passes.decompose import products
from fxmlir.runtime.kernel import kernels


class Divergence(CompileError):
    """A result is further from eager's than rounding explains."""


@dataclass(frozen=True)
class Replay:
    """How to write the reproducer of a divergence."""

    flags: Sequence[str]  # for its passes and its GPU
    folder: Path | None


def _has_fused_product(function: ir.Operation, settings: program.Settings) -> bool:
    """Such a kernel skips the roundings of a weight that it unpacks."""
    names = (op.name for op in ops.children(function))
    return settings.products == "fused" and any(name in products.RULES for name in names)


@dataclass(frozen=True)
class _Reference:
    """An excerpt, ready to run."""

    graph: Graph
    inputs: dict[str, types.Type]
    writes: bool
    fast: bool
    simulated: bool

    @classmethod
    def read(cls, text: str, device: torch.device) -> "_Reference":
        with ir_context():
            parsed = ir.Module.parse(text)
            (function,) = program.graphs(parsed.operation)
            settings = program.Settings.read(parsed.operation)
            return cls(
                exporter.export_graph(function, place=lambda _: device).graph,
                {native.name_of(a): types.type_of(a) for a in ops.body(function).arguments},
                any(map(native.written, ops.children(function))),
                settings.numerics == "fast" or _has_fused_product(function, settings),
                settings.target == "simulate",
            )

    def run(self, interpreter: Interpreter, inputs: Sequence[Any]) -> list[torch.Tensor]:
        declared = list(self.inputs.values())
        symbols = examples.symbols_in(declared, inputs)
        given = zip(examples.duplicate(inputs) if self.writes else inputs, declared, strict=True)
        values = [examples.conform(x, type_, symbols) for x, type_ in given]
        if not self.simulated:
            return torch_internals.tree_leaves(interpreter.run(*values))
        typed = ((x, t) for x, t in zip(values, declared, strict=True) if isinstance(t, Tensor))
        with CudaArithmetic(x for x, type_ in typed if type_.is_host_scalar_on(None)):
            return torch_internals.tree_leaves(interpreter.run(*values))


@dataclass(frozen=True)
class Result:
    """A tensor that is compared."""

    node: str
    source: str | None
    position: int  # among the results, which a kernel's arguments follow


@dataclass(frozen=True)
class Claim:
    """That something gives the results of an excerpt."""

    subject: str  # a kernel's name, or a rewrite's
    excerpt: str
    results: Sequence[Result]
    notes: Sequence[str]
    replay: Replay | None


class Check(torch.nn.Module):
    """It is called with the arguments of what it runs, and the inputs of the excerpt."""

    def __init__(self, claim: Claim) -> None:
        super().__init__()
        self.claim, self.runs, self.ulps = claim, 0, 0.0
        self._references: dict[torch.device, _Reference] = {}
        torch_internals.keep_calls_of(self)  # it may only write

    def reference(self, device: torch.device) -> _Reference:
        if device not in self._references:
            self._references[device] = _Reference.read(self.claim.excerpt, device)
        return self._references[device]

    @torch.no_grad()
    def compare(self, actual: Sequence[torch.Tensor], inputs: Sequence[Any]) -> None:
        if not all(map(torch_internals.is_plain, actual)):  # but fake, as in shape propagation
            return
        reference = self.reference(actual[0].device)
        expected = reference.run(Interpreter(torch.nn.Module(), graph=reference.graph), inputs)
        actual = [got.reshape(want.shape) for got, want in zip(actual, expected, strict=True)]
        nudged = tolerance.Nudged(reference.graph, fast=reference.fast)
        found = tolerance.compare(
            actual, expected, functools.partial(reference.run, nudged, inputs)
        )
        self.runs += 1
        for result, tensor, difference in zip(self.claim.results, actual, found, strict=True):
            if difference.beyond:
                named = dict(zip(reference.inputs, inputs, strict=True))
                raise self.divergence(result, tensor, difference, named)
            self.ulps = max(self.ulps, difference.ulps)

    def divergence(
        self, result: Result, tensor: torch.Tensor, found: Difference, inputs: dict[str, Any]
    ) -> Divergence:
        claim = self.claim
        error = describe_ulps(found.ulps) if tensor.is_floating_point() else f"{found.ulps:,.0f}"
        problem = f"{claim.subject} diverges from eager by {error} in '{result.node}'"
        number = "{:.9g}".format if tensor.is_floating_point() else str
        notes = [
            f"element {list(found.index)} is {number(found.actual)}, not {number(found.expected)}; "
            f"{found.beyond:,} of {tensor.numel():,} differ by more than rounding explains",
            *claim.notes,
        ]
        if claim.replay is not None:
            flags, folder = [*claim.replay.flags, "--verify-numerics"], claim.replay.folder
            saved = examples.duplicate(inputs)
            notes.append(reproducers.write(folder, claim.excerpt, flags, problem, saved))
        return Divergence(problem, where=result.source, note="\nnote: ".join(notes))


class KernelCheck(Check):
    def forward(self, args: Sequence[Any], inputs: Sequence[Any], **options: Any) -> Any:
        kernel = kernels.named(self.claim.subject)
        inputs = examples.duplicate(inputs) if kernel.signature.written else inputs
        returned = kernel.op(*args, **options)
        tensors = calls.flat([() if returned is None else returned, *args])
        self.compare([tensors[result.position] for result in self.claim.results], inputs)
        return returned


class RewriteCheck(Check):
    def __init__(self, claim: Claim, op_name: str, *, writes: bool) -> None:
        super().__init__(claim)
        self.op_name, self.writes = op_name, writes

    def forward(self, args: Sequence[Any], inputs: Sequence[Any], **kwargs: Any) -> Any:
        inputs = examples.duplicate(inputs) if self.writes else inputs
        returned = operator.attrgetter(self.op_name)(torch.ops)(*args, **kwargs)
        self.compare(torch_internals.tree_leaves(returned), inputs)
        return returned


class PatternCheck(Check):
    """It is given what a pattern's replacement computed, and the inputs of both."""

    def forward(self, results: Sequence[torch.Tensor], inputs: Sequence[Any]) -> None:
        self.compare(results, inputs)


def describe_ulps(ulps: float) -> str:
    return f"{ulps:.2g} ULP{'s' * (ulps != 1)}" if ulps < 10 else f"{ulps:,.0f} ULPs"


def summary(checks: Iterable[Check]) -> str:
    """For each kernel and rewrite, how often it was compared, and the largest error."""
    runs: Counter[str] = Counter()
    worst: dict[str, float] = {}
    rewritten = 0
    for check in checks:
        subject = check.claim.subject
        runs[subject] += check.runs
        worst[subject] = max(worst.get(subject, 0), check.ulps)
        rewritten += 0 if isinstance(check, KernelCheck) else check.runs
    verdicts = {k: f"within {describe_ulps(u)}" if u else "exact" for k, u in worst.items()}
    lines = [f"{n:6} x {k}  {verdicts[k] if n else 'not reached'}" for k, n in runs.items()]
    total = f"no divergence from eager in {runs.total() - rewritten} kernel call(s)"
    return "\n".join([*lines, total + f" and {rewritten} rewritten op(s)" * bool(rewritten)])
