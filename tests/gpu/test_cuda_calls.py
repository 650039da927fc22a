"""Allocation, streams, devices, capture and autotuning, through torch's CUDA build."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, build, natively, needs_cuda_host, report_of
from stand_in import library

import fxmlir
from fxmlir.backends.triton import autotuning
from fxmlir.tools import check

pytestmark = needs_cuda_host
needs_stand_in = pytest.mark.skipif(not library.IS_PRESENT, reason="it reads the stand-in's log")


def block(x, w):
    hidden = F.rms_norm(x + 1, x.shape[-1:]) @ w
    return F.silu(hidden).log_softmax(0), hidden.sum()


def inputs():
    return torch.randn(120, 256, device="cuda"), torch.randn(256, 256, device="cuda") / 256


def test_capture_and_replay():
    x, w = inputs()
    fast, graph = build(block, (x, w), "cuda", native=["matmul"]), torch.cuda.CUDAGraph()
    block(x, w)  # cuBLAS cannot start up under capture, but our first launch can
    with natively(), torch.cuda.graph(graph):
        results = fast(x, w)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same(results, fast(x, w), exact=True)
        assert_same(results[0], block(x, w)[0])


def test_the_arena_is_torchs_and_is_given_back():
    x, w = inputs()
    fast = build(lambda x, w: block(block(x, w)[0], w), (x, w), "cuda", native=["matmul"])
    fast(x, w)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with natively():
        fast(x, w)
    assert torch.cuda.max_memory_allocated() >= before + 2 * x.nbytes
    assert torch.cuda.memory_allocated() == before


def test_call_from_a_new_thread():
    x = torch.randn(1000, device="cuda")
    fast, results = build(lambda x: x * 2, (x,), "cuda"), []
    fast(x)
    thread = threading.Thread(target=lambda: results.append(fast(x)))
    thread.start()
    thread.join()
    assert torch.equal(results[0], x * 2)


def test_autotuning_is_remembered_and_never_runs_under_capture(tmp_path, monkeypatch):
    monkeypatch.setenv("FXMLIR_CACHE_DIR", str(tmp_path))
    x = torch.randn(1 << 12, device="cuda")
    fast = build(lambda x: x * 2 + 1, (x,), "cuda", autotune=True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        fast(x)
    assert not list(tmp_path.glob("*.tuning"))
    assert torch.equal(fast(x), x * 2 + 1)
    (record,) = tmp_path.glob("*.tuning")
    written = record.stat().st_mtime_ns
    assert torch.equal(build(lambda x: x * 2 + 1, (x,), "cuda", autotune=True)(x), x * 2 + 1)
    assert record.stat().st_mtime_ns == written


@pytest.mark.parametrize("last", [False, True])
def test_autotuning_beside_a_thread_that_allocates(last, tmp_path, monkeypatch):
    """On the first GPU and on the last. A new block ends a capture in the mode "global"."""
    monkeypatch.setenv("FXMLIR_CACHE_DIR", str(tmp_path))
    x = torch.randn(1 << 12, device=f"cuda:{(torch.cuda.device_count() - 1) * last}")
    fast, held = fxmlir.compile(lambda x: x * 3 + 1, (x,), autotune=True, strict=True), []
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(fast, x)
        while not wait([result], timeout=0.005).done and len(held) < 200:
            held.append(torch.empty(4 << 20, dtype=torch.int8, device=x.device))
    assert torch.equal(result.result(), x * 3 + 1)
    assert len(list(tmp_path.glob("*.tuning"))) == 1


def two_layers(ids, table, words, scales, plain):
    """The stand-in's clock counts only the threads of our kernels, so ours wins the first alone."""
    weight = (torch.stack([words & 15, words >> 4], -1).flatten(1) - 8.0) * scales
    hidden = F.linear(F.embedding(ids - 5, table), weight.bfloat16()).relu()
    return hidden, F.linear(hidden, plain)


def test_a_product_is_timed_against_cublas_once(tmp_path, monkeypatch):
    monkeypatch.setenv("FXMLIR_CACHE_DIR", str(tmp_path))
    given = (
        torch.tensor([5, 7, 6]),
        torch.randn(3, 64).bfloat16(),
        torch.randint(256, (32, 32), dtype=torch.uint8),
        torch.rand(32, 1) / 32,
        torch.randn(16, 32).bfloat16(),
    )
    options = {"native": None, "products": "fused", "autotune": True}
    fast = build(two_layers, given, "cuda", **options)
    report = report_of(fast)
    assert [timing.nodes for timing in report.timings] == [("linear",), ("linear_1",)]
    assert not library.IS_PRESENT or [timing.is_ours for timing in report.timings] == [True, False]
    reasons = {entry.node: entry.reason for entry in report.native}
    for timing in report.timings:
        assert str(timing) in str(report)
        assert reasons.get(timing.nodes[0]) == (
            None if timing.is_ours else f"matrix product: {timing}"
        )
    on_gpu = [x.cuda() for x in given]
    assert_same(fast(*on_gpu), two_layers(*on_gpu), atol=0.05, rtol=0.02)
    monkeypatch.setattr(autotuning, "_time", None)
    assert report_of(build(two_layers, given, "cuda", **options)).timings == report.timings
    fxmlir.save(fast, tmp_path / "tuned.pt2")
    assert report_of(fxmlir.load(tmp_path / "tuned.pt2")).timings == report.timings


def test_a_product_that_cannot_be_timed_stays_with_cublas(tmp_path, monkeypatch):
    def out_of_memory(call):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setenv("FXMLIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotuning, "_time", out_of_memory)
    given = torch.randn(2, 16), torch.randn(16, 16)
    options = {"native": ["matmul"], "products": "fused", "autotune": True}
    report = report_of(build(lambda x, w: x.add_(x.sin() @ w), given, "cuda", **options))
    assert "could not be timed" in report.native[0].reason
    assert not report.timings


def test_cpu_tensor_beside_gpu_tensors_is_named():
    x = torch.randn(8, device="cuda")
    with pytest.raises(RuntimeError, match=r"argument 1 \('b'\) is on cpu"):
        build(lambda a, b: a + b, (x, x + 1), "cuda")(x, x.cpu())


@needs_stand_in
def test_a_call_is_on_the_current_stream_and_never_waits():
    x, w = inputs()
    fast, side = build(block, (x, w), "cuda", native=["matmul"]), torch.cuda.Stream()
    with torch.cuda.stream(side):
        fast(x, w)
        library.take_log()
        with natively():
            fast(x, w)
    calls = library.take_log()
    assert {call.split()[0] for call in calls} >= {"cuLaunchKernelEx", "cublas"}
    assert all(call.endswith(f"on stream {side.cuda_stream:#x}") for call in calls)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_one_module_on_two_devices(cuda_graphs):
    fast = build(block, inputs(), "cuda", native=["matmul"], cuda_graphs=cuda_graphs)
    for device in ["cuda:1", "cuda:0"] * 3:
        x, w = (x.to(device) for x in inputs())
        with natively():
            found = fast(x, w)
        assert_same(found, block(x, w), atol=1e-3, rtol=1e-3)
        assert torch.cuda.current_device() == 0


@needs_stand_in
@pytest.mark.expects_fault
def test_the_stand_in_sees_freed_memory_and_illegal_calls():
    x, w = inputs()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        x @ w  # which allocates the stream's workspace
        graph.capture_begin()
        x @ w
        graph.capture_end()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    is_freed = torch.__version__ < "2.16"  # from there on, the graph's workspace outlives that
    with pytest.raises(RuntimeError) if is_freed else contextlib.nullcontext():
        graph.replay()
    stream = ctypes.c_void_p()
    library.cuda.cudaStreamCreate(ctypes.byref(stream))
    library.cuda.cudaStreamBeginCapture(stream, 0)
    assert library.cuda.cudaFree(None)
    assert library.cuda.cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
    library.cuda.cudaGetLastError()
    library.take_log()
    assert library.faults == [
        *(["fault: cublas uses memory that has been freed"] if is_freed else []),
        "fault: cudaFree is illegal during a capture",
    ]


@pytest.mark.parametrize("name", ["CUDA graphs", "scatters", "frozen quantised model"])
def test_steps_of_the_check(name):
    (step,) = (step for step in check.all_steps(check.Place("cuda")) if step.name == name)
    assert step.function()
