"""Random programs against eager: bit for bit, and on the CPU between guard pages."""

import contextlib
import functools
import operator
import os
import re
import tempfile
import warnings
import zlib
from unittest import mock

import hypothesis
import pytest
import torch
from guard_pages import SIDES, fenced, fenced_results
from harness import (
    assert_same,
    detours,
    device_of,
    duplicate,
    eager,
    has_strides_of,
    on_every_target,
    report_of,
)
from hypothesis.internal.conjecture import engine, providers
from programs import programs
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fxmlir
from fxmlir.api import as_module
from fxmlir.dialects.core.context import ir_context
from fxmlir.runtime.module.compiled import planned

SHRINKS = "FXMLIR_TEST_SHRINK" in os.environ  # which can take five minutes for each failure


class Recorder(TorchDispatchMode):
    """Makes the graph that `make_fx` would, with real tensors as its values, in far less time."""

    def __init__(self):
        super().__init__()
        self.graph, self.nodes = torch.fx.Graph(), {}

    def note(self, node, value):
        node.meta["val"] = value
        if isinstance(value, torch.Tensor):
            self.nodes[value] = node
            node.meta["val"] = value.detach()  # in case an op changes its shape in place
        for i, item in enumerate(value if isinstance(value, list | tuple) else ()):
            self.note(self.graph.call_function(operator.getitem, (node, i)), item)
        return value

    def as_nodes(self, values):
        return tree_map_only(torch.Tensor, self.nodes.__getitem__, values)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        node = self.graph.call_function(op, *self.as_nodes((args, kwargs)))
        return self.note(node, op(*args, **kwargs or {}))

    def trace(self, function, inputs):
        inputs = [self.note(self.graph.placeholder(f"v{i}"), x) for i, x in enumerate(inputs)]
        with self:
            results = function(*inputs)
        self.graph.output(self.as_nodes(results))
        return torch.fx.GraphModule({}, self.graph)


def outcome(function, program, target, arrange=lambda x: x):
    """What is promised exactly, with the inputs after the call, and what is only close."""
    inputs = [arrange(x) for x in duplicate(program.arguments(), device_of(target))]
    exact, close = function(*inputs)
    return (exact, inputs), close


def assert_agree(got, want, strides=True):
    assert_same(got[0], want[0], exact=True, strides=strides)
    assert_same(got[1], want[1], strides=strides)


def agree(fast, program, target, calls=4, strides=True):
    """A module learns quicker ways over its first calls, so each has values of its own."""
    function, other = eager(program.function, target), program
    with fenced_results() if target == "cpu" else contextlib.nullcontext() as results:
        for call in range(calls):
            arrange = lambda x: x  # noqa: E731
            if results is not None:
                results.side = SIDES[call % 2]
                arrange = functools.partial(fenced, side=results.side)
            given = other if other.first_unpromised() is None else program
            got = outcome(fast, given, target, arrange)
            assert_agree(got, outcome(function, given, target), strides)
            other = other.resized({})


# The reasons for which an op of these programs may stay PyTorch's.
EXCUSES = (
    "sort",
    "matrix product",
    "convolution",
    "resampling",
    "complex32",
    "its result has gaps",
    "indexes an empty dimension",
    "writes to an expanded",
    "control flow",  # a block
    "no node of the graph gives the size",  # ops inside one
    "its index may be too large",  # a gather, where dynamic sizes cannot be compared
    "scatter: a GPU",
    "scatter: it has no",
    "scan: a few long",
)


def assert_fused(fast):
    left = [entry for entry in report_of(fast).native if not entry.reason.startswith(EXCUSES)]
    # Eager's product with a vector ends in this change of shape, which computes nothing.
    left = [entry for entry in left if entry.op != "aten.squeeze_.dim"]
    assert not left, left
    return fast


def check_static(program, target):
    inputs = duplicate(program.arguments(), device_of(target))
    graph = Recorder().trace(program.function, inputs)
    fast, _ = fxmlir.fuse(graph, target=target, strict=True, **program.options)
    with detours() as left:
        agree(assert_fused(planned(fast) if program.seed % 4 else fast), program, target)
    # A GPU's launch leaves a misaligned view to Python, which copies it.
    assert set(left) <= (set() if target == "cpu" else {"launch"}), left


def larger_sizes(program):
    larger = program.resized({n: n + 12 for n in range(2, 99)})
    return [larger] * (max(torch.Size(x.shape).numel() for x in larger.inputs) < 40_000)


def small_sizes(program):
    """1 and 0, in place of each size and of all."""
    sizes = sorted({n for x in program.inputs for n in x.shape if n > 1})
    for chosen in [[n] for n in sizes[:3]] + [sizes] * (len(sizes) > 1):
        yield from (program.resized(dict.fromkeys(chosen, small)) for small in (1, 0))


def other_strides(program):
    yield program.with_inputs(lambda x: {"order": tuple(range(len(x.shape))), "layout": "dense"})
    yield program.with_inputs(lambda x: {"order": x.order[::-1], "layout": "dense"})
    yield program.with_inputs(lambda x: {"layout": "gaps"})


def raises(function, program, target):
    try:
        outcome(function, program, target)
    except Exception:
        return True
    return False


def addresses_nothing(program, value, target):
    """Whether an op fails only for an index or a stride of a tensor that has no elements."""
    line = program.lines[value - len(program.inputs)]
    ((operand,), _), _ = outcome(program.up_to(line.x).function, program, target)
    try:
        outcome(program.up_to(value).function, program, target)
    except (IndexError, RuntimeError) as error:
        return not operand.numel() and re.search("out of (DATA )?(bounds|range)|stride", str(error))
    return False


def divides_by_zero_on_a_gpu(program, value, target):
    """Eager raises for that only on the CPU, where the simulator's reference runs."""
    try:
        outcome(program.up_to(value).function, program, target)
    except Exception as error:
        return target == "simulate" and "ZeroDivisionError" in str(error)
    return False


def is_faithful(graph, program, target):
    """Whether the exported graph takes these inputs, and gives eager's answer."""
    for node, given in zip(graph.graph.find_nodes(op="placeholder"), program.inputs, strict=True):
        sizes = zip(node.meta["val"].shape, given.shape, strict=True)
        if any(is_concrete_int(n) and n != m for n, m in sizes):
            return False  # export has fixed a size, though its guards may let another pass
    try:
        assert_agree(*(outcome(f, program, target) for f in (graph, program.function)), False)
    except Exception:
        return False
    return True


def saved_and_loaded(fast):
    with tempfile.TemporaryDirectory() as folder:
        fxmlir.save(fast, f"{folder}/program.pt2")
        return fxmlir.load(f"{folder}/program.pt2")


def check_dynamic(program, target):
    """One compile, and calls with other sizes, strides and autocast. Some are saved first."""
    inputs = duplicate(program.arguments(), device_of(target))
    sizes = [{dim: Dim.AUTO for dim, n in enumerate(x.shape) if n > 1} for x in inputs]
    try:
        graph = torch.export.export(as_module(program.function), inputs, dynamic_shapes=sizes)
        graph = graph.module()
        expected = program.function(*duplicate(inputs, device_of(target)))
        assert_same(graph(*duplicate(inputs, device_of(target))), expected, exact=True)
        recorded = [node.meta["val"] for node in tree_leaves(graph.graph.output_node().args)]
        assert all(map(has_strides_of, recorded, tree_leaves(expected)))
    except Exception:
        hypothesis.reject()  # export itself fails on it, changes it, or records other strides
    way = zlib.crc32(repr(program).encode()) % 3
    if way == 0:
        fast = fxmlir.fuse(graph, target=target, strict=True, **program.options)[0]
    else:
        options = {"dynamic_shapes": sizes, "target": target, "strict": True, **program.options}
        fast = fxmlir.compile(program.function, inputs, **options)
    fast = assert_fused(saved_and_loaded(fast) if way == 2 else fast)
    agree(fast, program, target)
    larger, small = larger_sizes(program), list(small_sizes(program))
    for other in [*larger, *small, *other_strides(program)]:
        hypothesis.note(f"called with {other.inputs}, seed {other.seed}")
        if (stop := other.first_unpromised()) is None:
            if is_faithful(graph, other, target):
                agree(fast, other, target, calls=1, strides=other in larger)
        elif (
            other in small
            and other.needs(stop)
            and raises(other.up_to(stop).function, other, target)
            and not addresses_nothing(other, stop, target)
            and not divides_by_zero_on_a_gpu(other, stop, target)
        ):
            assert raises(fast, other, target)
    with torch.autocast(device_of(target), torch.bfloat16):
        if program.first_unpromised() is None and is_faithful(graph, program, target):
            agree(fast, program, target, calls=1, strides=False)


def fuzz(check, target, count, seed, large=False):
    """Returns how many different programs ran."""
    seen = set()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * SHRINKS],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(large))
    def run(program):
        with warnings.catch_warnings(action="ignore"):
            check(program, target)
        seen.add(repr(program))

    # Left alone, Hypothesis spends most examples on slight variations of the others, and draws
    # on constants in whatever source is imported, so that a seed would not fix the programs.
    with (
        mock.patch.object(engine.ConjectureRunner, "generate_mutations_from", create=True),
        mock.patch.object(providers, "_get_local_constants", providers.Constants, create=True),
        ir_context(),  # one for all, to save loading the dialects for each
    ):
        run()
    return len(seen)


@on_every_target
@pytest.mark.parametrize(("check", "count"), [(check_static, 60), (check_dynamic, 8)])
def test_sample(check, count, target):
    assert fuzz(check, target, count, seed=0) > count // 2


@pytest.mark.sweep
@on_every_target
@pytest.mark.parametrize("number", range(1, 51))
def test_sweep(number, target):
    parts = [(check_static, 170), (check_dynamic, 35)]
    counts = [fuzz(check, target, n, seed=3 * number + i) for i, (check, n) in enumerate(parts)]
    print(f"round {number} on {target}: {sum(counts)} different programs {counts}", flush=True)
    assert sum(counts) >= 200


@pytest.mark.sweep
@on_every_target
@pytest.mark.parametrize("number", range(1, 6))
def test_large_tensors(number, target):
    parts = [(check_static, 40 if target == "simulate" else 120), (check_dynamic, 20)]
    counts = [
        fuzz(check, target, n, seed=2 * number + i, large=True)
        for i, (check, n) in enumerate(parts)
    ]
    print(f"round {number} on {target}: {sum(counts)} different programs {counts}", flush=True)
    assert sum(counts) >= 50
