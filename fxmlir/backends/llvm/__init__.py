"""The CPU back end: vector loops, compiled in process by LLVM and run on torch's own threads.

A kernel is one function of an array of 64-bit words: the address of each buffer, and the value of
each symbol. Each thread of the executor's team calls it, and does its own share.

`entry` writes its functions. `emitter` walks a nest's stages. It leaves loops to `loops`, indices
to `position`, loads and stores to `memory` and `cached`, reductions to `reductions`, and arithmetic
to `instructions`. `blocks` emits a grid, with the same arithmetic. A program that comes from the
cache imports none of those.
"""

import ctypes
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import torch

from fxmlir.backends.interface import Interface, Launch
from fxmlir.backends.llvm import host, jit, processor
from fxmlir.backends.llvm.control import Externals
from fxmlir.dialects.core import bindings, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx import program

_WORTH_THREADS = 1 << 19  # scalar ops, which take about as long as waking the pool does
_NO_OPENMP = (
    "fxmlir found no OpenMP runtime in this process, so its CPU kernels run on one thread. "
    "Use a build of torch with OpenMP, or name a runtime such as libgomp.so.1 in LD_PRELOAD."
)


class CpuProgram:
    alignment = 1

    def __init__(self, function: ir.Operation, target: Target, examples: Mapping[str, int]) -> None:
        from fxmlir.backends.llvm import entry

        self._text = ops.to_text(function, locations=False)
        self._target = target
        self.interface = Interface.read(function)
        self._work = entry.work(function)
        most = program.ranges_of(self.interface.symbols).upper(self._work)
        self._can_pay = most is None or most >= _WORTH_THREADS
        externals = self._emit(function)
        jit.lower(module := externals.module)
        self._code = jit.start(module, {name: host.address(name) for name in externals})

    def _emit(self, function: ir.Operation) -> Externals:
        from fxmlir.backends.llvm import entry

        with processor.emitting_for(self._target):
            return entry.emit(function, threaded=self._can_pay)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": self._code.result().image}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._code = Future()
        self._code.set_result(jit.MachineCode.load(state["_code"]))

    def wait(self, *, for_any_sizes: bool = False) -> None:
        self._code.result()

    def _uses_threads(self, sizes: Mapping[str, int]) -> bool:
        wants_threads = self._can_pay and expr.evaluate(self._work, sizes) >= _WORTH_THREADS
        has_openmp = wants_threads and host.has_openmp()
        if wants_threads and not has_openmp and torch.get_num_threads() > 1:
            warnings.warn(_NO_OPENMP, RuntimeWarning, stacklevel=1)
        return has_openmp

    def bind(self, sizes: Mapping[str, int], device: torch.device) -> Launch:
        entry = ctypes.cast(self._code.result().entry, ctypes.c_void_p).value or 0
        words = tuple(sizes[name] for name in self.interface.symbols)
        openmp = host.openmp_table() if self._uses_threads(sizes) else 0
        return Launch(entry, words, owners=(self,), openmp=openmp)

    def listings(self) -> dict[str, Any]:
        with ir_context():
            source = ir.Module.parse(self._text)
            vectors = self._emit(program.kernels(source.operation)[0]).module
            found = {"vector.mlir": str(vectors), "o": self._code.result().image}
            jit.lower(vectors)
            return found | {"ll": bindings.llvm_ir(vectors)}
