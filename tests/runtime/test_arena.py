"""Where a run's intermediates lie, and how long that memory is held."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from guard_pages import SIDES, fenced_results
from harness import assert_same, build, natively, on_every_target
from torch.export import Dim

import fxmlir
from fxmlir.runtime.kernel import memory
from fxmlir.runtime.plan import assembly

randn = torch.randn
ROWS = ({0: Dim.DYNAMIC}, None)


def layers(count, between=F.gelu):
    def f(x, weight):
        for _ in range(count):
            x = x + between(x @ weight) @ weight.T
        return (x @ weight) @ weight.T

    return f


def arena_bytes(fast, *args):
    """For sizes that are new to it."""
    with mock.patch.object(memory, "special_allocator", return_value=None) as asked, natively():
        fast(*args)
    (size,) = {call.args[1][assembly.ARENA_SIZE] for call in asked.call_args_list}
    return size


@pytest.mark.parametrize("target", ["cpu", "simulate"])
def test_the_arena_follows_the_sizes_and_not_the_depth(target):
    weight, found = randn(64, 256), []
    for depth in (3, 9):
        fast = build(
            layers(depth), (randn(8, 64), weight), target, native=None, dynamic_shapes=ROWS
        )
        found.append([arena_bytes(fast, randn(rows, 64), weight) for rows in (4, 40)])
    assert found[0] == found[1]
    assert found[0][1] == 10 * found[0][0]


def test_a_kernel_writes_over_a_dead_input_where_it_may():
    given, wide = (randn(8, 16), randn(16, 1024)), 8 * 1024 * 4
    in_place, reversing = (
        arena_bytes(build(layers(3, between), given, native=None), *given)
        for between in (F.gelu, lambda x: x.flip(-1))
    )
    assert in_place < 1.1 * wide
    assert reversing >= 2 * wide


BETWEEN_PRODUCTS = {
    "pointwise": lambda x: x.tanh() * x,
    "softmax": lambda x: x.softmax(-1),
    "columns": lambda x: x - x.amax(0),
    "norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "first element": lambda x: x - x[:, :1],
    "first row": lambda x: x * x[0],
    "rolled": lambda x: x.roll(1, -1) + x,
    "halves": lambda x: torch.cat([x[:, 5:], -x[:, :5]], -1),
    "whole": lambda x: x / x.abs().amax(),
    "gathered": lambda x: x.gather(1, (x > 0).long()) + x,
}


@pytest.mark.parametrize("width", [37, 64, pytest.param(5000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", BETWEEN_PRODUCTS)
def test_planned_memory_changes_no_bit(name, width):
    f = layers(2, BETWEEN_PRODUCTS[name])
    weight = randn(8, width) / width
    with fenced_results(alignment=64) as results:  # torch's own: a BLAS's bits may depend on it
        fast = build(f, (randn(6, 8), weight), native=None, dynamic_shapes=ROWS)
        for results.side, rows in zip(SIDES * 2, (6, 6, 131, 2), strict=True):
            with natively():
                found = fast(x := randn(rows, 8), weight)
            assert_same(found, torch.fx.Interpreter(fast).run(x, weight), exact=True)
            assert_same(found, f(x, weight), rtol=1e-3, atol=1e-3)


@on_every_target
def test_results_are_the_callers(target):
    def f(x):
        y = (x @ x).sin()
        z = (y @ x).cos()
        return y[1:], z, z.t(), (z @ y).cumsum(0)

    device = "cuda" if target == "cuda" else "cpu"
    fast = build(f, (randn(8, 8),), target, native=None)
    with natively():
        kept = [(x := randn(8, 8, device=device), fast(x)) for _ in range(3)]
    for x, results in kept:
        assert_same(results, f(x), rtol=1e-4, atol=1e-4)
        assert {result.untyped_storage().nbytes() for result in results} == {8 * 8 * 4}


@pytest.mark.parametrize("rows", [16, 1500], ids=["from torch", "from the pool"])
def test_concurrent_calls_have_an_arena_each(rows):
    weight = randn(16, 1024) / 32
    fast = build(layers(3), (randn(8, 16), weight), native=None, dynamic_shapes=ROWS)
    given = [randn(rows + number % 2, 16) for number in range(4)]
    expected = [fast(x, weight) for x in given]
    with natively(), ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda x: [fast(x, weight) for _ in range(8)], given))
    for results, want in zip(found, expected, strict=True):
        for result in results:
            assert_same(result, want)


def test_an_idle_arena_is_reused_and_can_be_released():
    given, storages, take = (randn(1500, 16), randn(16, 1024)), [], memory.pool.take

    def watched(*layout):
        tensor = take(*layout)
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    fxmlir.release_memory()
    with mock.patch.object(memory.pool, "take", watched):
        fast = build(layers(3), given, native=None)
        for _ in range(3):
            fast(*given)
    assert len(storages) >= 3
    assert 1 <= len({id(storage()) for storage in storages if storage() is not None}) <= 2
    fxmlir.release_memory()
    assert not any(storage() is not None for storage in storages)
