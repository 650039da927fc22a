"""Large graphs, large tensors, many threads and long runs."""

import ctypes
import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_same, build, report_of
from torch.export import Dim

import fxmlir
from fxmlir.runtime.kernel import kernels, memory

aten = torch.ops.aten


def repeated(steps, count, shape=(8, 8)):
    """A graph of `count` ops, each of which takes the last one's result and the input."""
    graph, val = torch.fx.Graph(), torch.empty(shape)
    x = first = graph.placeholder("x")
    for i in range(count):
        op, *rest = steps[i % len(steps)]
        x = graph.call_function(op, (x, *(first if a is ... else a for a in rest)))
    for node in graph.nodes:
        node.meta["val"] = val
    graph.output(x)
    return torch.fx.GraphModule({}, graph)


GRAPHS = {
    "pointwise": [(aten.add.Tensor, ...), (aten.mul.Tensor, 0.5)],
    "views": [(aten.flip.default, [0]), (aten.alias.default,), (aten.neg.default,)],
    "in place": [(aten.clone.default,), *[(aten.add_.Tensor, 1)] * 99],
    "reductions": [(aten._softmax.default, 1, False)],
    "layers": [(aten.mm.default, ...), (aten.relu.default,), (aten._softmax.default, 1, False)],
}


def python_calls(graph):
    """How many functions `fuse` calls: its work, in a measure that does not depend on the load."""
    count = 0

    def tally(frame, event, _):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(tally)
    try:
        fxmlir.fuse(graph, strict=True)
    finally:
        sys.setprofile(None)
    return count


def fuses_and_agrees(graph):
    """Returns the processor time that fusing took."""
    start = time.process_time()
    fast, info = fxmlir.fuse(graph, strict=True)
    took = time.process_time() - start
    assert {entry.op for entry in info.report.native} <= {"aten.mm.default"}
    x = torch.rand(8, 8)
    assert_same(fast(x), graph(x))
    return took


@pytest.mark.sweep
@pytest.mark.parametrize("name", GRAPHS)
def test_work_is_linear_in_the_graph(name):
    """Each further stretch costs what the last did, once the window of open groups is full."""
    stretch = 120 if name in ("reductions", "layers") else 400  # a softmax is many primitives
    graphs = [repeated(GRAPHS[name], n * stretch) for n in (1, 2, 3)]
    for graph in graphs:  # so that no count includes compiling a kernel
        fuses_and_agrees(graph)
    first, second, third = map(python_calls, graphs)
    assert third - second < 1.1 * (second - first)


@pytest.mark.sweep
@pytest.mark.parametrize("count", [1000, 10_000, 100_000])
@pytest.mark.parametrize("name", ["pointwise", "layers"])
def test_large_graph(name, count):
    print(
        f"{name}, {count} nodes: {fuses_and_agrees(repeated(GRAPHS[name], count)):.1f} CPU seconds"
    )


@pytest.mark.parametrize(("name", "count"), [("pointwise", 1500), ("reductions", 60)])
def test_chain_deeper_than_the_stack(name, count):
    fuses_and_agrees(repeated(GRAPHS[name], count))


def test_repeated_squaring_of_a_scalar_compiles():
    inputs = torch.tensor(3, dtype=torch.int32), torch.tensor(19, dtype=torch.int32)
    assert build(lambda a, b: a**b, inputs)(*inputs).item() == 3**19


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
def test_tensors_past_two_to_the_31_elements(dynamic):
    def check(function, x):
        shapes = ({0: Dim.DYNAMIC},) if dynamic else None
        fast = fxmlir.compile(function, (x,), dynamic_shapes=shapes, strict=True)
        assert report_of(fast).calls and not report_of(fast).native
        return fast(x)

    rows, width = 2**19 + 3, 4096
    flat = torch.zeros(rows * width, dtype=torch.int8)
    marks = torch.tensor([5, 2**31 - 1, 2**31, len(flat) - 1])
    flat[marks] = values = torch.tensor([1, 2, 3, 4], dtype=torch.int8)
    x = flat.view(rows, width)

    def is_marked(result, places):
        return result.count_nonzero() == 4 and torch.equal(result.view(-1)[places], values)

    assert is_marked(check(lambda x: x.abs(), flat), marks)
    assert is_marked(check(lambda x: x.flip(0), flat), len(flat) - 1 - marks)
    assert is_marked(check(lambda x: x.T.contiguous(), x), marks % width * rows + marks // width)
    assert is_marked(check(lambda x: torch.cat([x[:3] * 0, x]), flat), marks + 3)
    assert is_marked(check(lambda x: x.amax(1), x), marks // width)
    assert check(lambda x: x.sum(0), x)[[0, 5, width - 1]].tolist() == [3, 1, 6]
    assert [n.item() for n in check(lambda x: (x.sum(), x.argmax()), flat)] == [10, len(flat) - 1]
    assert torch.equal(check(lambda x: x[marks], flat), values)
    assert torch.equal(check(lambda x: x.add_(1), flat)[marks], values + 1)
    memory.pool.clear()


@pytest.mark.parametrize("target", ["cpu", "interpret"])
def test_compiling_and_calling_from_several_threads(target):
    start = threading.Barrier(4)

    def work(number):
        def f(x):
            return (x * (number // 2 + 2)).amax(-1) + 1  # two threads for each kernel

        start.wait()
        fast = build(f, (torch.randn(4, 33),), target, dynamic_shapes=({0: Dim("rows")},))
        for rows in range(2, 12):
            x = torch.randn(33, rows).T if rows % 2 else torch.randn(rows, 33)
            assert_same(fast(x), f(x), exact=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def growth(action, times):
    """In Python objects and in resident bytes, once the first few runs have filled the caches."""

    def measure(runs):
        for i in runs:
            action(i)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Pages that are free again are no leak.
        with open("/proc/self/statm") as status:
            return len(gc.get_objects()), int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before, after = measure(range(times // 10)), measure(range(times // 10, times + times // 10))
    print(f"{times} times: {after[0] - before[0]} objects, {after[1] - before[1]} bytes")
    return after[0] - before[0], after[1] - before[1]


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
def test_ten_thousand_calls_leak_nothing():
    fast = build(lambda x: x.softmax(-1), (torch.randn(4, 256),), dynamic_shapes=({0: Dim("n")},))
    x = torch.randn(300, 256)
    # A leak shows in each round. The pages that earlier tests left behind come and go.
    rounds = [growth(lambda i: fast(x[: 1 + i // 3 % 300]), 10_000) for _ in range(3)]
    objects, size = max(count for count, _ in rounds), min(size for _, size in rounds)
    assert objects < 10_000 and size < 8 << 20  # a call site remembers 256 sets of sizes


@on_linux
@pytest.mark.sweep
def test_thousand_compiles_keep_only_their_kernels():
    x, kept = torch.rand(8, 8), len(kernels._kernels)

    def compile_and_call(scale):
        graph = repeated([(aten.mul.Tensor, scale), *GRAPHS["reductions"]], 2)
        assert_same(fxmlir.fuse(graph, strict=True)[0](x), graph(x))

    # FX itself keeps the source of every module, and a compile here makes two.
    theirs, _ = growth(lambda i: repeated(GRAPHS["pointwise"], 2), 1000)
    objects, size = growth(lambda i: compile_and_call(0.3), 1000)
    assert len(kernels._kernels) == kept + 1
    assert objects < 2 * theirs + 100 and size < 16 << 20
    _, size = growth(lambda i: compile_and_call(1.5 + i), 100)
    assert size < 100 * (256 << 10)  # each of these is a new kernel, whose op and text stay
