"""`cuda_graphs=True`, through torch's CUDA build."""

import copy
import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from harness import assert_same, build, needs_cuda_host
from stand_in import library
from torch import nn
from torch.export import Dim

import fxmlir
from fxmlir.runtime.plan import replay

pytestmark = [*needs_cuda_host, pytest.mark.filterwarnings("error:.*without a CUDA graph")]


class Counts:
    """Of captures and replays: by the stand-in's log. On a GPU only the answers are checked."""

    def __enter__(self):
        library.take_log()
        return self

    def __exit__(self, *_):
        self.log = library.take_log()
        self.captures = self.log.count("capture")
        self.replays = sum(line.startswith("replay") for line in self.log)

    def are(self, captures, replays):
        return not library.IS_PRESENT or (self.captures, self.replays) == (captures, replays)


def randn(*shape):
    return torch.randn(shape, device="cuda")


def graphed(function, *inputs, **options):
    return build(function, inputs, "cuda", native=None, cuda_graphs=True, **options)


def mlp(x, weight):
    return ((x @ weight).tanh() @ weight.T).softmax(-1)


def assert_close(found, expected):
    assert_same(found, expected, rtol=1e-4, atol=1e-4)


def in_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_inputs_may_move_and_results_may_be_kept():
    given = [(randn(4, 8), randn(8, 16)) for _ in range(5)]
    fast = graphed(mlp, *given[0])
    with Counts() as counts:
        found = [fast(*inputs) for inputs in given]
    assert_close(found, [mlp(*inputs) for inputs in given])
    assert counts.are(1, 3)


def test_an_input_that_stays_and_then_moves():
    x, weight = randn(4, 8), randn(8, 16)
    fast = graphed(mlp, x, weight)
    with Counts() as counts:
        for given in (x, x, x, randn(4, 8), randn(4, 8), x):
            assert_close(fast(given.normal_(), weight), mlp(given, weight))
    assert counts.are(2, 3)


def test_it_is_off_by_default():
    given = randn(4, 8), randn(8, 16)
    fast = build(mlp, given, "cuda", native=None)
    with Counts() as counts:
        assert_close([fast(*given) for _ in range(3)], [mlp(*given) for _ in range(3)])
    assert counts.are(0, 0)


def test_a_cache_is_written_in_place_once_in_each_call():
    def step(x, cache):
        cache += x.sin()
        return cache @ x.T

    caches = [randn(4, 8) for _ in range(2)]
    copies = [x.clone() for x in caches]
    fast = graphed(step, randn(4, 8), caches[0])
    with Counts() as counts:
        for ours, theirs in [*zip(caches, copies, strict=True)] * 4:
            x, version = randn(4, 8), ours._version
            assert_close((fast(x, ours), ours), (step(x, theirs), theirs))
            assert ours._version > version
    assert counts.are(2, 4)
    assert_close(fast(caches[0], caches[0]), step(copies[0], copies[0]))


def test_weights_that_are_written_or_replaced_are_followed():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).cuda()
    fast = graphed(model.requires_grad_(False), x := randn(4, 8))
    with Counts() as counts:
        for _ in range(2):
            for _ in range(4):
                model[0].weight.mul_(1.5)
                assert_close(fast(x), model(x))
            model[0].weight.data = randn(8, 8)
    assert counts.are(2, 4)


def test_sets_of_sizes_past_the_bound_run_as_usual():
    weight = randn(8, 16)
    fast = graphed(mlp, randn(4, 8), weight, dynamic_shapes=({0: Dim.DYNAMIC}, None))
    message = f"captured for {replay.MAX_GRAPHS} sets of sizes"
    with Counts() as counts, pytest.warns(UserWarning, match=message):
        for x in [randn(2 + number, 8) for number in range(replay.MAX_GRAPHS + 1)] * 2:
            assert_close(fast(x, weight), mlp(x, weight))
    assert counts.are(replay.MAX_GRAPHS, 0)


def test_an_input_with_other_strides_is_not_replayed():
    fast = graphed(mlp, x := randn(4, 8), weight := randn(8, 16))
    with Counts() as counts:
        for given in (x, x, x, randn(8, 4).T):
            assert_close(fast(given, weight), mlp(given, weight))
    assert counts.are(1, 1)


def test_views_among_the_inputs_and_results():
    def f(x):
        y = x.sin()
        return x.t()[1:], y, y[2], (y * 2)[:, ::2]

    given = [randn(4, 16)[:, 4:12] for _ in range(4)]
    fast = graphed(f, given[0])
    with Counts() as counts:
        found = [(fast(x), x) for x in given]
    assert_close(found, [(f(x), x) for x in given])
    assert counts.are(1, 2)


@pytest.mark.parametrize("way", ["load", "torch.compile"])
def test_it_serves(way, tmp_path):
    given = randn(4, 8), randn(8, 16)
    if way == "load":
        fxmlir.save(graphed(mlp, *given), tmp_path / "mlp.pt2")
        fast = fxmlir.load(tmp_path / "mlp.pt2")
    else:
        torch.compiler.reset()
        fast = torch.compile(mlp, backend="fxmlir", options={"cuda_graphs": True, "strict": True})
    assert_close([fast(*given) for _ in range(3)], [mlp(*given) for _ in range(3)])
    with Counts() as counts:
        assert_close(fast(*given), mlp(*given))
    assert counts.are(0, 1)


def test_a_graph_outlives_the_one_that_made_the_cublas_workspace():
    given = randn(4, 8), randn(8, 16)
    with torch.cuda.stream(torch.cuda.Stream()):  # on which nothing has been captured
        first, second = graphed(mlp, *given), graphed(mlp, *given)
        for _ in range(3):
            first(*given)
            second(*given)
        del first
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # as Inductor does
        torch.cuda.empty_cache()
        assert_close(second(*given), mlp(*given))


def test_two_streams_replay_at_once():
    """So their graphs may share no memory, not even a workspace."""
    x, weight = randn(4, 8), randn(8, 16)
    fast = graphed(mlp, x, weight)
    torch.cuda.synchronize()
    with Counts() as counts:
        for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
            with torch.cuda.stream(stream):
                assert_close(fast(x, weight), mlp(x, weight))
    assert counts.are(2, 2)
    assert len({line for line in counts.log if line.startswith("replay")}) == counts.replays


def test_a_capture_from_a_thread_that_has_not_used_cublas():
    given = randn(4, 8), randn(8, 16)
    fast = graphed(mlp, *given)
    fast(*given)
    barrier = threading.Barrier(8)

    def call(at):
        """Torch gives an ended thread's handle to the next, so the others hold those."""
        if at:
            torch.cuda.current_blas_handle()
        barrier.wait()
        try:
            return None if at else [fast(*given) for _ in range(2)]
        finally:
            barrier.wait()

    with Counts() as counts, ThreadPoolExecutor(8) as pool:
        found, *_ = pool.map(call, range(8))
    assert_close(found[1], mlp(*given))
    assert counts.are(1, 1)
    assert not torch.equal(randn(8), randn(8))


def during_capture(fast, inputs, action):
    """Calls a module until it has been captured, and does something in the middle of that."""
    fast(*inputs)
    (run,) = fast.native_runs
    (binding,) = run._states[0].bindings.values()
    execute = binding.execute
    done = []

    def interrupted(operands):
        if torch.cuda.is_current_stream_capturing():
            done.append(action())
        return execute(operands)

    with mock.patch.object(binding, "execute", interrupted):
        return fast(*inputs), done


def test_another_thread_draws_during_a_capture():
    given = randn(4, 8), randn(8, 16)
    result, (drawn,) = during_capture(graphed(mlp, *given), given, lambda: in_new_thread(randn, 9))
    assert_close(result, mlp(*given))
    assert drawn.std() > 0


@pytest.mark.expects_fault
def test_a_failed_capture_costs_a_warning_and_nothing_else():
    given = randn(4, 8), randn(8, 16)
    fast = graphed(mlp, *given)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        result, _ = during_capture(fast, given, lambda: given[0].sum().item())
    assert_close([result, fast(*given)], [mlp(*given), mlp(*given)])
    assert not torch.equal(randn(8), randn(8))
    torch.cuda.empty_cache()
    other = graphed(mlp, *given)
    with Counts() as counts:
        assert_close([other(*given) for _ in range(3)], [mlp(*given) for _ in range(3)])
    assert counts.are(1, 1)


def test_an_op_that_waits_for_the_gpu_is_never_captured():
    def f(x, mask, values):
        return x.sin().index_put((mask,), values) * 2

    given = randn(6), torch.arange(6, device="cuda") % 2 == 0, randn(3)
    fast = graphed(f, *given)
    with Counts() as counts, pytest.warns(UserWarning, match="index_put.* may wait for the GPU"):
        assert_close([fast(*given) for _ in range(3)], [f(*given) for _ in range(3)])
    assert counts.are(0, 0)


@pytest.mark.parametrize("numerics", ["eager", "fast"])
def test_each_call_draws_new_numbers(numerics):
    fast = graphed(lambda x: torch.rand_like(x) * 2 + x, x := randn(64), numerics=numerics)
    with Counts() as counts, warnings.catch_warnings(record=True, action="always") as caught:
        results = [fast(x) for _ in range(4)]
    assert len({result.sum().item() for result in results}) == 4
    is_declined = any("draws random numbers" in str(each.message) for each in caught)
    assert is_declined == (torch.__version__ < "2.12") or "2.12" <= torch.__version__ < "2.14"
    assert counts.are(0, 0) if is_declined else counts.are(1, 2)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 24)
        self.second = nn.Linear(24, 8)
        self.register_buffer("shift", torch.randn(5, 24))

    def forward(self, x):
        return self.second((self.first(x) * self.shift).tanh())


def test_a_training_step_is_two_replays_and_copies_no_weight_or_buffer():
    theirs = Shifted().cuda()
    ours = copy.deepcopy(theirs)
    torch.compiler.reset()
    fast = torch.compile(ours, backend="fxmlir", mode="reduce-overhead")
    for _ in range(5):
        x = randn(5, 8)
        theirs(x).square().sum().backward()
        copy_each = mock.patch.object(torch, "_foreach_copy_", wraps=torch._foreach_copy_)
        with Counts() as counts, copy_each as copies:
            fast(x).square().sum().backward()
        for found, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(found.grad, expected.grad)
            found.data -= found.grad / 100
            expected.data -= expected.grad / 100
    assert counts.are(0, 2)
    copied = {x.untyped_storage().data_ptr() for c in copies.call_args_list for x in c.args[1]}
    assert copied and copied.isdisjoint(x.data_ptr() for x in ours.state_dict().values())
