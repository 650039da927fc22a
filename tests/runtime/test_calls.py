"""Calls that break what was compiled give eager's answer or an error, and never a crash.

Each follows a good call, so that it meets the quick path's guards and not only the full check.
"""

import re
from unittest import mock

import pytest
import torch
from guard_pages import SIDES, fenced, fenced_results
from harness import assert_same, build, duplicate
from torch.autograd import forward_ad
from torch.export import Dim, export
from torch.testing._internal.two_tensor import TwoTensor

import fxmlir
from fxmlir.api import as_module
from fxmlir.runtime.plan import steps

randn = torch.randn


def reads(x, y):
    return (x * y).amax(-1), x.flip(0) + y


def writes(x, y):
    x.mul_(2)
    before = y + 1
    x[1:].add_(y[:-1] * 3)
    y.sub_(x.amax(0))
    return before, x * y


@pytest.fixture(scope="module", params=["compile", "fuse"])
def warm(request):
    """Gives a function compiled for two float32[6, 40], and already called."""

    def compiled(function, **options):
        inputs = randn(6, 40), randn(6, 40)
        if request.param == "compile":
            fast = build(function, inputs, **options)
        else:
            fast, info = fxmlir.fuse(export(as_module(function), inputs, **options), strict=True)
            assert info.report.calls and not info.report.native
        fast(*inputs), fast(*inputs)
        return fast

    known = {}
    return lambda f, **options: known.get(f) or known.setdefault(f, compiled(f, **options))


def misaligned(x):
    raw = torch.frombuffer(bytearray(x.nbytes + 1), dtype=x.dtype, offset=1)
    return raw.view(x.shape).copy_(x)


# Two float32[6, 40], out of one float32[80, 80].
LAYOUTS = {
    "transposed": lambda m: (m[:40, :6].T, m[40:, :6].T.contiguous()),
    "offset": lambda m: (m.view(-1)[3:243].view(6, 40), m.view(-1)[-240:].view(6, 40)),
    "gaps": lambda m: (m[:12:2, ::2], m[20:26, :40]),
    "interleaved": lambda m: (m[:6, ::2], m[:6, 1::2]),
    "misaligned": lambda m: (misaligned(m[:6, :40]), misaligned(m[6:12, :40])),
    "negative bit": lambda m: (torch._neg_view(m[:3].view(6, 40)), m[3:6].view(6, 40)),
    "the same twice": lambda m: (m[:3].view(6, 40),) * 2,
    "overlapping": lambda m: (m[:3].view(6, 40), m.view(-1)[47:287].view(6, 40)),
    "parameters": lambda m: [torch.nn.Parameter(x.view(6, 40), False) for x in (m[:3], m[3:6])],
}
READ_ONLY = {
    "expanded": lambda m: (m[0, :40].expand(6, 40), m[:6, :1].expand(6, 40)),
    "sliding": lambda m: (m[0, :45].unfold(0, 40, 1), m[3:6].view(6, 40)),
    "zeros with no memory": lambda m: (torch._efficientzerotensor(6, 40), m[:3].view(6, 40).abs()),
}


@pytest.mark.parametrize(
    ("function", "name"),
    [(reads, name) for name in LAYOUTS | READ_ONLY] + [(writes, name) for name in LAYOUTS],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_layouts_give_eagers_values(warm, function, name, mode):
    fast, outcomes, memory = warm(function), [], randn(80, 80)
    with mode():
        for call in (fast, function):
            inputs = (LAYOUTS | READ_ONLY)[name](held := memory.clone())
            outcomes.append([x + 0 for x in (*call(*inputs), *inputs, held)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_write_to_an_expanded_input_raises_as_in_eager(warm):
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        warm(writes)(randn(40).expand(6, 40), randn(6, 40))


class Tagged(torch.Tensor):
    pass


def freed():
    x = randn(6, 40)
    x.untyped_storage().resize_(0)
    return x


WRONG = {
    "longer": lambda: randn(7, 40),
    "shorter": lambda: randn(6, 39),
    "empty": lambda: randn(0, 40),
    "broadcast": lambda: randn(1, 40),
    "lower rank": lambda: randn(40),
    "higher rank": lambda: randn(6, 40, 1),
    "narrower type": lambda: randn(6, 40).half(),
    "as wide a type": lambda: randn(6, 40).int(),
    "complex": lambda: randn(6, 40, dtype=torch.complex32),
    "meta": lambda: randn(6, 40, device="meta"),
    "sparse": lambda: randn(6, 40).to_sparse(),
    "compressed": lambda: randn(6, 40).to_sparse_csr(),
    "mkldnn": lambda: randn(6, 40).to_mkldnn(),
    "subclass": lambda: randn(6, 40).as_subclass(Tagged),
    "wrapper subclass": lambda: TwoTensor(randn(6, 40), randn(6, 40)),
    "freed": freed,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("position", [0, 1])
def test_wrong_argument_gives_eagers_answer_or_is_named(warm, name, position):
    fast, inputs = warm(reads), [randn(6, 40), randn(6, 40)]
    good = duplicate(inputs)
    inputs[position] = WRONG[name]()
    try:
        result = fast(*inputs)
    except (RuntimeError, AssertionError) as error:
        assert re.search(rf"argument {position} |Guard failed: {'xy'[position]}\.", str(error))
    else:
        torch.testing.assert_close(result, reads(*inputs))
    assert_same(fast(*good), reads(*good), exact=True)


def test_dynamic_sizes_that_disagree_are_refused():
    rows = Dim("rows", max=64)
    inputs = randn(6, 40), randn(6, 40)
    fused, _ = fxmlir.fuse(export(as_module(reads), inputs, dynamic_shapes=[{0: rows}] * 2))
    (kernel,) = (n.target for n in fused.graph.nodes if "fxmlir" in str(n.target))
    kernel(*inputs)
    with pytest.raises(RuntimeError, match=r"argument 1 has shape \[5, 40\]"):
        kernel(randn(6, 40), randn(5, 40))
    with pytest.raises(RuntimeError, match=r"is 65, but the graph was exported for 0\.\.64"):
        kernel(randn(65, 40), randn(65, 40))


def test_vmap_gives_eagers_answer(warm):
    inputs = randn(3, 6, 40), randn(3, 6, 40)
    torch.testing.assert_close(torch.vmap(warm(reads))(*inputs), torch.vmap(reads)(*inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_derivatives_are_refused(warm):
    fast, x = warm(reads), randn(6, 40)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(fast, (x, x), (x, x))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        fast(x, x)
        fast(forward_ad.make_dual(x, x), x)


@pytest.mark.parametrize("target", ["cpu", "simulate", "interpret"])
@pytest.mark.parametrize("index", [5, -6, 2**31, -(2**40), 2**63 - 1, -(2**63)])
def test_wild_index_raises_and_reads_nothing_outside(index, target):
    def f(x, i):
        return x[i] * 2, x.T.gather(1, i.expand(37, -1).abs())

    x, i = randn(5, 37), torch.tensor([0, 4, 2])
    fast = build(f, (x, i), target)
    i[1] = index
    with fenced_results(alignment=16 if target == "simulate" else 1):  # as a GPU allocates
        for side in SIDES:
            with pytest.raises(IndexError):
                fast(fenced(x, side), fenced(i, side))


def test_a_repeated_call_with_dynamic_sizes_is_only_its_native_call():
    def f(x):
        return x, x * 2 + x.shape[0]

    given = [torch.randn(rows, 5) for rows in (4, 9, 4)]
    fast = build(f, given[:1], dynamic_shapes=({0: Dim.DYNAMIC},))
    fast(given[0])
    for x in given:
        assert_same(fast(x), f(x), exact=True)
        with mock.patch.object(steps.Table, "run", side_effect=AssertionError):
            assert_same(fast(x + 1), f(x + 1), exact=True)
