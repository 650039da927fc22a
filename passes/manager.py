"""The table of passes, and running them under MLIR's pass manager."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.bindings import ir, passmanager
from fxmlir.dialects.errors import CompileError


@dataclass(frozen=True)
class Pass:
    summary: str
    module: str | None = None  # holds `run(module)`; None for an upstream pass


PASSES = {
    "effects": Pass("make mutation and aliasing explicit in SSA", "effects"),
    "fold-repeated-kv": Pass("fold repeated KV heads into attention", "rewrite.repeated_kv"),
    "fuse-addmm": Pass("turn a matrix product and an add into addmm", "rewrite.addmm"),
    "share-masks": Pass("convert a mask once for all attention ops", "rewrite.masks"),
    "reinplace": Pass("scatter into an input instead of into a copy of it", "rewrite.reinplace"),
    "fold-constants": Pass("mark what depends only on weights", "rewrite.constants"),
    "decompose": Pass("rewrite ATen ops into fx primitives", "decompose"),
    "canonicalize": Pass("apply exact simplifications and drop dead code", "canonicalize"),
    "cse": Pass("merge equal pure ops (upstream)"),
    "fuse": Pass("group primitives and outline each group as a kernel", "fuse"),
    "schedule": Pass("lower each kernel to kernel form for its target", "schedule"),
}
GRAPH_PIPELINE = ("effects", "decompose", "canonicalize", "cse", "fuse")


def run(
    module: ir.Operation,
    names: Sequence[str],
    *,
    verify: bool = True,
    after: Callable[[str], None] | None = None,
) -> None:
    """Runs passes in order, calling `after` with the name of each."""
    raised: list[Exception] = []

    def guarded(action: Callable[[ir.Operation], None]) -> Callable[[ir.Operation, Any], None]:
        def run_pass(op: ir.Operation, handle: Any) -> None:
            try:
                action(op)
            except Exception as error:  # it must not unwind through MLIR's C++ frames
                raised.append(error)
                handle.signal_pass_failure()

        return run_pass

    for name in names:
        manager = passmanager.PassManager("builtin.module")
        manager.enable_verifier(verify)
        source = PASSES[name].module
        if source is None:
            manager.add(name)
        else:
            manager.add(guarded(importlib.import_module(f"{__package__}.{source}").run), name=name)
        try:
            manager.run(module)
        except ir.MLIRError as error:
            if raised:
                raise raised[0] from None
            raise CompileError(f"the pass '{name}' left invalid IR: {error}") from None
        if after:
            after(name)
