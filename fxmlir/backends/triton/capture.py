"""Captures work as a CUDA graph, to be replayed on the stream that is current.

All graphs that replay on one stream run one after another. So they share a memory pool, in which
nothing lives from one replay to the next, and they are captured on one stream of our own.

That sharing is what keeps cuBLAS safe. Torch allocates its workspace in the pool of the first
capture that needs one, reuses it in later captures on the same stream, and frees it when any of
those graphs is destroyed. Its memory then goes back to the pool, which outlives all of them.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_void_p
from typing import Any, Protocol, TypeVar

import torch

from fxmlir.backends.executor import symbols
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.locks import ForkSafeLock
from fxmlir.torch_internals import cuda

T = TypeVar("T")

_NON_BLOCKING = 1  # a stream that the default stream does not wait for
_THREAD_LOCAL = 1  # a cudaStreamCaptureMode: other threads may go on allocating and synchronising

_streams: dict[tuple[int, int], "Stream"] = {}
_lock = ForkSafeLock()


def _status_of(name: str, *arguments: Any) -> int:
    """Calls a function of torch, or of the CUDA runtime that it uses. HIP has each of those too."""
    if torch.version.hip and name.startswith("cuda"):
        name = "hip" + name.removeprefix("cuda")
    return int(ctypes.CFUNCTYPE(ctypes.c_int)(symbols.address(name))(*arguments))


def _call(name: str, *arguments: Any) -> None:
    if status := _status_of(name, *arguments):
        _status_of("cudaGetLastError")
        raise torch.cuda.CudaError(status)


@functools.cache
def can_draw() -> bool:
    """Whether this torch can capture random ops without disturbing other threads."""
    with contextlib.suppress(Unsupported):
        return bool(symbols.address(cuda.RANDOM_STATE_OF_CAPTURE))
    return False


class Graph(Protocol):
    def replay(self) -> None:
        """On the current stream."""


class _PlainGraph:
    """One that torch's generators do not know of, for a torch that cannot draw in a capture."""

    def __init__(self) -> None:
        self._instance = c_void_p()

    @contextlib.contextmanager
    def capturing(self, stream: c_void_p) -> Iterator[None]:
        _call("cudaStreamBeginCapture", stream, _THREAD_LOCAL)
        graph = c_void_p()
        try:
            yield
        finally:
            _call("cudaStreamEndCapture", stream, byref(graph))
        try:
            _call("cudaGraphInstantiateWithFlags", byref(self._instance), graph, ctypes.c_uint64())
        finally:
            _call("cudaGraphDestroy", graph)
        weakref.finalize(self, _status_of, "cudaGraphExecDestroy", self._instance).atexit = False

    def replay(self) -> None:
        current_device, current_stream = cuda.state()
        _call("cudaGraphLaunch", self._instance, c_void_p(current_stream(current_device())))


class Stream:
    """The graphs of one of the caller's streams."""

    def __init__(self, device: int) -> None:
        self.device = device
        # Held from copying a graph's inputs in until its results are copied out.
        self.replaying = threading.Lock()
        # Not one of `torch.cuda.Stream`, since torch gives each of those to many users.
        self._handle = c_void_p()
        _call("cudaStreamCreateWithFlags", byref(self._handle), _NON_BLOCKING)
        self._capturing_on = torch.cuda.ExternalStream(self._handle.value or 0, device)
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()  # which keep their pool alive
        self._plain_pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def _by_torch(self) -> Iterator[Graph]:
        sibling = next(iter(self._graphs), None)
        pool = None if sibling is None else sibling.pool()
        if pool is None:  # the last graph of the old pool may be only half destroyed
            with contextlib.suppress(Unsupported):
                _status_of(cuda.CLEAR_WORKSPACES, self._handle)
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would wait for the device, which ends another thread's capture.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()
        self._graphs.add(graph)

    @contextlib.contextmanager
    def _plainly(self) -> Iterator[Graph]:
        graph = _PlainGraph()
        with cuda.allocating_in(self._plain_pool, self.device), graph.capturing(self._handle):
            yield graph

    def capture(self, function: Callable[[], T]) -> tuple[Graph, T]:
        """Records the work of a function, and runs none of it. Gives the function's result too.

        This thread must have done the same work before, so that libraries have set themselves up.
        """
        capturing = self._by_torch if can_draw() else self._plainly
        try:
            with _lock, torch.cuda.stream(self._capturing_on), capturing() as graph:
                result = function()
        except BaseException:
            _status_of("cudaGetLastError")  # or torch's next launch would report it
            raise
        return graph, result


def current() -> Stream:
    """That of the current device."""
    current_device, current_stream = cuda.state()
    device = current_device()
    key = device, current_stream(device)
    if key not in _streams:
        with _lock:
            _streams[key] = _streams.get(key) or Stream(device)
    return _streams[key]
