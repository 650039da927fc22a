"""Memory, stacks, locks and thread pools. What could end a process runs in one of its own."""

import copy
import ctypes
import gc
import os
import re
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import pytest
import torch
from harness import assert_same, build
from torch.multiprocessing.reductions import StorageWeakRef

import fxmlir
from fxmlir import machine, torch_internals
from fxmlir.api import as_module
from fxmlir.backends.llvm import host
from fxmlir.dialects.core.target import CPU
from fxmlir.runtime.kernel import kernels, memory

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc or LD_PRELOAD")
MB = 1 << 20


def run_alone(source, **environment):
    source = "import torch\nfrom harness import *\n" + textwrap.dedent(source)
    folders = [str(Path(__file__).parents[1]), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)} | environment
    done = subprocess.run(
        [sys.executable, "-c", source], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def take(pool, megabytes):
    return pool.take(megabytes * MB, (megabytes * MB,), (1,), torch.uint8)


@pytest.fixture
def footprints(monkeypatch):
    """For each new large storage, the megabytes of all that are alive just after it is made."""
    found, made, allocate = [], [], torch_internals.empty_strided_cpu

    def recorded(*args):
        tensor = allocate(*args)
        if tensor.numel():
            made.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes // MB))
            found.append(sum(size for storage, size in made if not storage.expired()))
        return tensor

    monkeypatch.setattr(torch_internals, "empty_strided_cpu", recorded)
    return found


def test_pool_frees_before_it_allocates_a_new_size(footprints):
    pool = memory.Pool(256 * MB)
    for size in (*range(32, 44), 300):
        take(pool, size)
    assert footprints == [*range(32, 44), 300]


def test_pool_keeps_little_while_many_sizes_recur(footprints):
    pool = memory.Pool(256 * MB)
    for size in [*range(32, 38)] * 3:
        take(pool, size)
    assert max(footprints) <= 2 * 37


def test_pool_stops_allocating_once_calls_repeat(footprints):
    pool = memory.Pool(256 * MB)
    for _ in range(10):
        x = take(pool, 4)
        for size in (16, 4, 12, 4):
            x = take(pool, size)
        del x
    assert len(footprints) <= 6


def test_arenas_of_several_sizes_take_turns_in_the_largest(footprints):
    pool = memory.Pool(256 * MB)
    for size in (8, 32, 8, 20, 32):
        arena = pool.take(size * MB, (size * MB,), (1,), torch.uint8, is_arena=True)
        assert arena.numel() == size * MB
        del arena
    assert footprints == [8, 32]
    assert take(pool, 8).untyped_storage().nbytes() == 8 * MB


@pytest.mark.parametrize("next_size", [4, 8])
@pytest.mark.parametrize(
    "alter",
    [
        lambda t: t.resize_(16 * MB),
        lambda t: t.untyped_storage().resize_(8 * MB),
        torch.Tensor.share_memory_,
    ],
    ids=["larger", "like another", "shared"],
)
def test_pool_lets_go_of_altered_results(alter, next_size):
    pool = memory.Pool(256 * MB)
    result, others = take(pool, 4), [take(pool, 4), take(pool, 8)]
    alter(result)
    storage = StorageWeakRef(result.untyped_storage())
    del result, others
    assert take(pool, next_size).numel() == next_size * MB
    assert storage.expired()


@on_linux
@pytest.mark.sweep
def test_results_of_varying_size_fit_where_eagers_do():
    run_alone("""
        import resource
        torch.set_num_threads(1)
        x = torch.ones(9 << 20)
        fast = build(lambda x: x + 1, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        fast(x[:9])
        with open("/proc/self/statm") as status:
            used = int(status.read().split()[0]) * resource.getpagesize()
        for room in (200, 50):
            resource.setrlimit(resource.RLIMIT_AS, (used + (room << 20),) * 2)
            for i in [*range(8)] * 2:
                assert fast(x[: (8 << 20) + 1024 * i]).aminmax() == (2, 2)
    """)


@on_linux
def test_child_of_a_fork_compiles_whatever_other_threads_hold():
    run_alone("""
        import os, signal, threading
        from fxmlir.dialects.core.context import ir_context
        from fxmlir.passes.fuse import cost
        from fxmlir.runtime.kernel import memory

        with fxmlir.torch_internals.FakeTensorMode():
            pass  # torch 2.11 crashes once the first thread to enter this mode is gone
        torch.set_num_threads(1)
        x, inside, forked = torch.ones(1 << 20), threading.Event(), threading.Event()

        def fork_during(work):
            inside.clear(), forked.clear()
            thread = threading.Thread(target=work, daemon=True)
            thread.start()
            inside.wait()
            if not (child := os.fork()):
                signal.alarm(60)
                cost.kernel = usual
                check(lambda x: (x * 3).amax() + x, x, exact=True)
                os._exit(0)
            forked.set()
            assert os.waitpid(child, 0)[1] == 0
            thread.join()

        def compile_briefly():
            with ir_context():
                inside.set()
                check(lambda x: x + 2, x)

        def stall(*args):
            with memory.pool._lock:
                inside.set()
                forked.wait()
            cost.kernel = usual
            return usual(*args)

        usual = cost.kernel
        fork_during(compile_briefly)

        from fxmlir.dialects.core import locks
        locks._PATIENCE, cost.kernel = 0.01, stall
        graph = torch.export.export(fxmlir.api.as_module(lambda x: x.sum() + x), (x,))
        fork_during(lambda: fxmlir.fuse(graph, strict=True))
    """)


def test_kernels_run_on_a_small_stack():
    run_alone("""
        import threading
        from concurrent.futures import ThreadPoolExecutor

        def rows(x):
            return sum((x * (i + 2)).softmax(-1) for i in range(12))

        def columns(x):
            return sum((x + i).sum(0) for i in range(24))

        threading.stack_size(256 << 10)
        for f, x in [(rows, torch.rand(3, 16384)), (columns, torch.rand(40, 2000))]:
            fast = build(f, (x,), kernels=1)
            with ThreadPoolExecutor(1) as pool:
                assert_same(pool.submit(fast, x).result(), f(x))
    """)


def test_kernel_without_room_for_its_rows_raises(monkeypatch):
    def f(x):
        return x.mul(0.173).softmax(-1) + x.mul(0.291).softmax(-1)

    refuse, address = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None), host.address
    fakes = {"aligned_alloc": ctypes.cast(refuse, ctypes.c_void_p).value}
    monkeypatch.setattr(host, "address", lambda name: fakes.get(name) or address(name))
    x = torch.rand(1, 16384)
    with pytest.raises(MemoryError, match="working memory"):
        build(f, (x,), kernels=1)(x)


@on_linux
def test_kernels_share_a_preloaded_openmp_runtime_with_torch(tmp_path):
    """The copy has a name of its own, so that torch's runtime is loaded beside it."""
    runtime = re.search(r"/\S*/libgomp\S*", Path("/proc/self/maps").read_text())
    if runtime is None:
        pytest.skip("this torch does not use GNU OpenMP")
    copy = tmp_path / "libcopy.so"
    copy.write_bytes(Path(runtime[0]).read_bytes().replace(b"libgomp", b"libcopy"))
    source = """
        import os
        torch.set_num_threads(3)
        x = torch.ones(1 << 20)
        fast, expected = build(lambda x: x * 2 + 1, (x,)), x * 2 + 1
        threads = len(os.listdir("/proc/self/task"))
        assert_same(fast(x), expected)
        assert len(os.listdir("/proc/self/task")) == threads
    """
    run_alone(source, LD_PRELOAD=str(copy))


def test_no_openmp_runtime_is_a_warning(monkeypatch):
    def f(x):
        return x * 0.617 + 1

    address = host.address
    monkeypatch.setattr(host, "address", lambda name: None if "GOMP" in name else address(name))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    x = torch.rand(1 << 18)
    with pytest.warns(RuntimeWarning, match="no OpenMP runtime"):
        assert_same(build(f, (x,))(x), f(x))


@pytest.mark.parametrize("way", ["compile", "fuse", "load"])
def test_a_kernels_code_is_freed_with_its_last_module(way, tmp_path):
    def f(x):
        return (x * ord(way[0]) / 1234).tanh()

    def make():
        if way == "fuse":
            return fxmlir.fuse(torch.export.export(as_module(f), (x,)), strict=True)[0]
        fxmlir.save(fast := build(f, (x,)), tmp_path / "f.pt2")
        return fast if way == "compile" else fxmlir.load(tmp_path / "f.pt2")

    x = torch.randn(4, 8)
    modules = [make(), make()]
    modules.append(copy.deepcopy(modules[0]))
    (kernel,) = kernels.called_by(modules[0])
    modules[0](x)
    engine = weakref.ref(
        kernel.code().program(machine.actual(CPU, x.device), frozenset(), {})._code
    )
    while modules:
        assert_same(modules.pop()(x), f(x))
        assert engine() is not None or not modules
        gc.collect()
    assert engine() is None
    assert_same(kernel.op(x), f(x))  # as a graph that was traced from one of them would call it


def test_threads_stay_together_across_kernels_and_part_for_pytorchs_ops():
    def f(x, weight, rows):
        for _ in range(3):
            x = (x.softmax(0) + x).softmax(1)
        return (x @ weight).softmax(0).softmax(1)[rows].cumsum(0)

    given = torch.randn(600, 700), torch.randn(700, 900), torch.arange(600).flip(0)
    fast = build(f, given, native=["matmul"])
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            with pytest.raises(IndexError):
                fast(*given[:2], given[2] + 1)
            assert_same(fast(*given), f(*given))
    finally:
        torch.set_num_threads(before)
