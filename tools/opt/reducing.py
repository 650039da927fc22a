"""`--reduce`: drops functions, ops and passes for as long as the failure stays the same."""

import argparse
import contextlib
import copy
import functools
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fxmlir.diagnosis import reproducers
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.fx import native, program, sources
from fxmlir.passes import manager
from fxmlir.tools import isolation
from fxmlir.tools.opt import diagnostics, job, reading, shrinking
from fxmlir.tools.opt.reading import Input


@dataclass(frozen=True)
class _Case:
    text: str
    passes: list[str]
    values: Mapping[str, Any]


@dataclass(frozen=True)
class _Failure:
    kind: str  # equal for two failures that count as the same
    message: str
    is_crash: bool = False


def _kind(error: BaseException) -> str:
    """Where it was first raised, and of a verifier's complaint, the words that are not operands."""
    culprit = re.match(
        r"the pass '[^']*' (left invalid IR: '[^']*')?", str(getattr(error, "message", ""))
    )
    while error.__cause__ is not None:
        error = error.__cause__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{culprit and culprit[0]} {type(error).__name__} {frame.filename}:{frame.lineno}"


class _Reducer:
    def __init__(self, name: str, args: argparse.Namespace, case: _Case) -> None:
        self.name, self.args, self.case = name, copy.copy(args), case
        vars(self.args).update({key: False for key in vars(args) if key.startswith("mlir_")})
        failure = self.isolated(case)
        if failure is None:
            note = "give it the passes and the action that fail, such as --verify-numerics"
            raise CompileError("nothing fails, so there is nothing to reduce", note=note)
        self.failure = failure

    def attempt(self, case: _Case) -> _Failure | None:
        self.args.passes = case.passes
        try:
            module = reading.parse(Input(self.name, case.text))
            job.perform(module.operation, self.args, case.values)
        except Exception as error:
            return _Failure(_kind(error), diagnostics.of_exception(error)[0].message)
        return None

    def isolated(self, case: _Case) -> _Failure | None:
        def alone() -> _Failure | None:
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            return self.attempt(case)

        try:
            return isolation.call(alone)
        except isolation.Crash as crash:
            return _Failure(str(crash), f"it crashes with {crash}", is_crash=True)

    def accept(self, **changes: Any) -> bool:
        case = replace(self.case, **changes)
        failure = (self.isolated if self.failure.is_crash else self.attempt)(case)
        if failure is None or failure.kind != self.failure.kind:
            return False
        self.case, self.failure = case, failure
        return True

    def edit(self, position: int, change: Callable[[ir.Operation], None]) -> bool:
        """Tries a change to one of the functions that nothing calls."""
        parsed = ir.Module.parse(self.case.text)
        before = shrinking.size(module := parsed.operation)
        change(shrinking.free_functions(module)[position])
        return shrinking.size(module) < before and self.accept(text=sources.listing(module))

    def lengths(self) -> list[int]:
        parsed = ir.Module.parse(self.case.text)
        return [len(ops.children(f)) - 1 for f in shrinking.free_functions(parsed.operation)]

    def drop_functions(self) -> None:
        position = 0
        while position < len(self.lengths()):
            position += not self.edit(position, lambda function: function.erase())

    def drop_ops(self, position: int) -> None:
        """In runs from the end, each half as long as the last."""
        run = self.lengths()[position]
        while run > 1:
            run, stop = (run + 1) // 2, self.lengths()[position]
            while (stop := min(stop, self.lengths()[position])) > 0:
                span = range(max(stop - run, 0), stop)
                self.edit(position, functools.partial(shrinking.cut, positions=span))
                stop -= run

    def drop_passes(self) -> None:
        # Without `effects`, a graph that mutates would go wrong for another reason.
        kept = ["effects"] * (native.WRITES in self.case.text)
        for at in reversed(range(len(self.case.passes))):
            names = self.case.passes
            if manager.name_of(names[at]) not in kept:
                self.accept(passes=names[:at] + names[at + 1 :])

    def run(self) -> None:
        before = None
        while before != (before := self.case.text):
            self.drop_functions()
            for position in range(len(self.lengths())):
                self.drop_ops(position)
        self.drop_passes()
        if self.case.values:
            self.accept(values={})


def _flags(args: argparse.Namespace, passes: list[str]) -> list[str]:
    flags = reproducers.pass_flags(passes) or ["--pass-pipeline="]
    defaults = {"emit": "mlir", "arch": None, "target": None, "seed": 0}
    flags += [f"--{k}={vars(args)[k]}" for k, usual in defaults.items() if vars(args)[k] != usual]
    return flags + ["--run"] * args.run + ["--verify-numerics"] * args.verify_numerics


def _save_inputs(
    module: ir.Operation, values: Mapping[str, Any], args: argparse.Namespace
) -> list[str]:
    """Beside the output, or else the input. Returns the flag that reads them."""
    from fxmlir.frontend import exporter

    functions = (*program.graphs(module), *program.kernels(module))
    names = (native.name_of(value) for f in functions for value in exporter.inputs_of(f))
    needed = {name: values[name] for name in names if name in values}
    if args.output != "-":
        return [reproducers.save_inputs(Path(args.output), needed)]
    beside = Path(args.input).absolute().with_name("reduced.mlir")
    return [reproducers.save_inputs(beside, needed).replace("%S", str(beside.parent))]


def reduce(
    module: ir.Operation, name: str, args: argparse.Namespace, values: Mapping[str, Any]
) -> bytes:
    """A reproducer of the same failure, from which no one op or pass can be taken."""
    passes, before = job.passes_for(module, args), shrinking.size(module)[0]
    for text in passes:
        manager.load(text)  # once, and not in each child process
    job.name_nodes(module)
    reducer = _Reducer(name, args, _Case(sources.listing(module), passes, values))
    if job.executes(args):
        from fxmlir.tools.opt import running

        # An input that replaces an op takes the value which that op had.
        with contextlib.suppress(Exception):
            reducer.accept(values=running.all_values(module, values, args.seed))
    reducer.run()
    case, reduced = reducer.case, ir.Module.parse(reducer.case.text)
    flags = _flags(args, case.passes)
    if case.values and job.executes(args):
        flags += _save_inputs(reduced.operation, case.values, args)
    after, needed = shrinking.size(reduced.operation)[0], ", ".join(case.passes) or "none"
    print(
        f"reduced from {before} ops to {after}; the passes that it needs: {needed}", file=sys.stderr
    )
    return reproducers.with_header(case.text, flags, reducer.failure.message).encode()
