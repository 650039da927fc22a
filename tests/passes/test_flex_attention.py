"""`flex_attention` as an `attention` kernel, held against eager."""

import math

import pytest
import torch
from accuracy import HERE, MACHINES, on_machine, randn
from harness import assert_same, build, native_ops, report_of
from torch.export import Dim
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

import fxmlir
from fxmlir import targets
from fxmlir.dialects.core.target import SIMULATE
from fxmlir.runtime.kernel import kernels

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without|While compiling")
sweep = pytest.mark.sweep
TOLERANCES = {
    torch.float32: {"atol": 2e-5, "rtol": 1e-4},
    torch.float16: {"atol": 4e-3, "rtol": 4e-3},
    torch.bfloat16: {"atol": 3e-2, "rtol": 3e-2},
}
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
DOCUMENTS = torch.arange(2048) // 90
RELATIVE = randn(4, 4096)
BIAS = randn(4, 300, 300)


def causal(b, h, i, j):
    return i >= j


def window(b, h, i, j):
    return (i >= j) & (i - j < 40)


def documents(b, h, i, j):
    return (DOCUMENTS[i] == DOCUMENTS[j]) & (j % 7 != h) & (i != 3 + b)


def alibi(score, b, h, i, j):
    return score + SLOPES[h] * (j - i)


def soft_cap(score, b, h, i, j):
    return torch.where(i > j, 20 * torch.tanh(score / 20), torch.tensor(0.5))


def relative(score, b, h, i, j):
    return score + RELATIVE[h, i - j] + BIAS[h][i][j] * BIAS[h, -1, j]


def operands(queries, keys, dtype=torch.float32, batch=2):
    """The queries have their heads innermost, as a projection leaves them."""
    q = randn(batch, queries, 4, 32, dtype=dtype).transpose(1, 2)
    return q, randn(batch, 2, keys, 32, dtype=dtype), randn(batch, 2, keys, 48, dtype=dtype)


def attention(score_mod, mask_mod, queries, keys, block_size=128, batch=2, **options):
    mask = mask_mod and create_block_mask(mask_mod, batch, 4, queries, keys, "cpu", block_size)

    def attend(q, k, v):
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True, **options)

    return attend


def eagerly(function, *inputs):
    """Without the call of `torch.compile` that eager makes for each function, which takes long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
        return function(*inputs)


def check(function, *inputs, target="cpu", **options):
    fast = build(function, inputs, target, products="fused", **options)
    assert_same(fast(*inputs), eagerly(function, *inputs), **TOLERANCES[inputs[0].dtype])
    return fast


def texts(fast):
    return [kernels.named(call.kernel).text for call in report_of(fast).calls]


def listings(fast, target=HERE):
    (text,) = (text for text in texts(fast) if "fx.attend" in text)
    return targets.build(text, target).listings()


def assert_linear(fast, queries, keys):
    """No kernel stores anything with an element for each query and key."""
    stores = (x for text in texts(fast) for x in text.splitlines() if "fx.materialize" in x)
    assert not [line for line in stores if f"{queries}x{keys}x" in line]


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "block_size", "dtype"),
    [
        (alibi, window, 128, torch.float32),
        (relative, documents, (24, 40), torch.float32),
        (soft_cap, None, 128, torch.bfloat16),
        pytest.param(None, None, 128, torch.float32, marks=sweep),
        pytest.param(None, causal, 16, torch.float16, marks=sweep),
        pytest.param(soft_cap, documents, 64, torch.bfloat16, marks=sweep),
    ],
)
def test_it_is_a_kernel_that_stores_no_scores(score_mod, mask_mod, block_size, dtype):
    attend = attention(score_mod, mask_mod, 150, 290, block_size)
    assert_linear(check(attend, *operands(150, 290, dtype)), 150, 290)


def test_the_log_sum_exp_comes_from_the_same_loop(tmp_path):
    attend = attention(alibi, documents, 150, 700, return_aux=AuxRequest(lse=True))
    check(attend, *operands(150, 700), dump_dir=tmp_path)
    (scheduled,) = tmp_path.glob("*/*-schedule.mlir")
    assert scheduled.read_text().count('"kernel.dot"') == 2


@sweep
@pytest.mark.parametrize("used", [slice(0, 3), slice(1, 2), slice(2, 3)])
def test_any_of_its_results_alone(used, monkeypatch):
    options = flex._apply_kernel_options  # which refuses `max_scores` on a CPU
    monkeypatch.setattr(flex, "_apply_kernel_options", lambda *x: options(*x[:-1], None))
    both = attention(alibi, documents, 20, 700, return_aux=AuxRequest(lse=True, max_scores=True))

    def attend(*inputs):
        result, statistics = both(*inputs)
        return (result, *statistics)[used]

    check(attend, *operands(20, 700))


def test_only_the_blocks_that_a_mask_lists_are_read():
    """With no `mask_mod`, eager would attend to every key."""
    counts = torch.tensor([[[1, 2, 0]]], dtype=torch.int32)
    indices = torch.tensor([[[[2, 1, 0], [2, 0, 1], [1, 1, 1]]]], dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=64)
    q, k, v = operands(192, 192)
    listed = torch.tensor([[0, 0, 1], [1, 0, 1], [0, 0, 0]]).bool()
    dense = listed.repeat_interleave(64, 0).repeat_interleave(64, 1)
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, dense, enable_gqa=True)
    k[:, :, 64:128] = v[:, :, 64:128] = math.nan

    def attend(q, k, v):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)

    got = build(attend, (q, k, v), products="fused")(q, k, v)
    assert_same(got, want, strides=False, **TOLERANCES[torch.float32])


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(64, 64)
        self.slopes = torch.nn.Parameter(SLOPES.clone())
        self.mask = create_block_mask(documents, 1, 4, 200, 200, "cpu")

    def forward(self, x):
        def biased(score, b, h, i, j):
            return score + self.slopes[h] * (j - i).abs().float().log1p()

        for _ in range(2):
            q = self.projection(x).unflatten(2, (4, 16)).transpose(1, 2)
            x = flex_attention(q, q, q, biased, self.mask).transpose(1, 2).flatten(2)
        return x


@torch.no_grad()
@pytest.mark.parametrize("freeze", [pytest.param(False, marks=sweep), True])
def test_layers_share_their_block_table_and_can_be_saved(tmp_path, freeze):
    model = Layers().eval()
    x = randn(1, 200, 64)
    fast = check(model, x, freeze=freeze)
    assert_linear(fast, 200, 200)
    assert sum("fx.scatter" in text for text in texts(fast)) == (not freeze)
    assert max(x.numel() for x in (*fast.buffers(), *fast.parameters())) < 200 * 200
    fxmlir.save(fast, tmp_path / "layers.pt2")
    assert torch.equal(fxmlir.load(tmp_path / "layers.pt2")(x), fast(x))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="it cannot export a named length here")
def test_decoding_splits_a_growing_cache_and_keeps_each_rows_bits():
    def attend(q, k, v, start):
        def recent(score, b, h, i, j):
            return torch.where(j >= start, score + SLOPES[h] * j / 64, -math.inf)

        return flex_attention(q, k, v, recent, enable_gqa=True)

    start = torch.tensor(600)
    keys = {2: Dim("keys")}
    shapes = {2: Dim.DYNAMIC}, keys, keys, None
    q, k, v = operands(70, 1700, batch=1)
    fast = check(attend, q, k, v, start, dynamic_shapes=shapes)
    one = q[:, :, :1].contiguous()
    with on_machine("512 bits"):
        split = check(attend, one, k, v, start)
        whole = build(attend, (q, k, v, start), products="fused")
        assert torch.equal(split(one, k, v, start), whole(q, k, v, start)[:, :, :1])
    assert "scratch" in targets.build(texts(split)[-1], MACHINES["512 bits"]).interface.roles
    for sizes in [(2, 5), (2, 2100)]:
        inputs = (*operands(*sizes, batch=1), start)
        assert_same(fast(*inputs), eagerly(attend, *inputs), **TOLERANCES[torch.float32])


@torch.no_grad()
def test_torch_compile_with_dynamic_lengths_and_a_captured_size():
    def attend(q, k, v, mask):
        offset = k.shape[2] - q.shape[2]

        def biased(score, b, h, i, j):
            return alibi(score, b, h, i + offset, j)

        return flex_attention(q, k, v, biased, mask, enable_gqa=True).sin()

    options = {"products": "fused", "strict": True, "implicit_fallbacks": False}
    fast = torch.compile(attend, backend="fxmlir", dynamic=True, options=options)
    for queries, keys in [(260, 400), (300, 700)]:
        mask = create_block_mask(window, None, None, queries, keys, "cpu")
        inputs = (*operands(queries, keys), mask)
        assert_same(fast(*inputs), eagerly(attend, *inputs), **TOLERANCES[torch.float32])
    with torch.profiler.profile() as profile:
        fast(*inputs)
    assert not {"aten::bmm", "aten::where"} & {event.name for event in profile.events()}


@sweep
def test_a_block_mask_that_the_model_makes(tmp_path):
    def attend(q, k, v, ids):
        mask = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 200, 200, "cpu")
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)

    fast = check(attend, *operands(200, 200), DOCUMENTS[:200].clone(), native=["argsort"])
    fxmlir.save(fast, tmp_path / "attend.pt2")
    inputs = (*operands(200, 200), torch.arange(200) // 128)
    got = fxmlir.load(tmp_path / "attend.pt2")(*inputs)
    assert_same(got, eagerly(attend, *inputs), **TOLERANCES[torch.float32])


@sweep
def test_under_autocast():
    with torch.autocast("cpu"):
        attend = attention(alibi, causal, 50, 60)
        inputs = operands(50, 60)
        fast = build(attend, inputs, products="fused")
        assert_same(fast(*inputs), attend(*inputs), **TOLERANCES[torch.bfloat16])


def test_a_captured_tensor_that_is_too_short_raises():
    def attend(q, k, v, shift):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x + SLOPES[h + shift], enable_gqa=True)

    fast = check(attend, *operands(9, 9), torch.tensor(-2))
    with pytest.raises(IndexError):
        fast(*operands(9, 9), torch.tensor(1))


def test_by_default_it_stays_native_and_says_why():
    attend = attention(alibi, None, 9, 9)
    fast = build(lambda *x: attend(*x).sin(), operands(9, 9), native=None)
    (entry,) = (entry for entry in report_of(fast).native if "flex" in entry.op)
    assert 'products="fused"' in entry.reason


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "dtype", "queries", "keys"),
    [
        pytest.param(None, causal, torch.bfloat16, 70, 70, marks=sweep),
        pytest.param(None, window, torch.float16, 150, 150, marks=sweep),
        (alibi, causal, torch.bfloat16, 20, 70),
        pytest.param(alibi, None, torch.float16, 1, 1100, marks=sweep),
    ],
)
def test_a_simulated_sm_80_uses_its_tensor_cores(score_mod, mask_mod, dtype, queries, keys):
    attend = attention(score_mod, mask_mod, queries, keys, 64, batch=1)
    fast = check(attend, *operands(queries, keys, dtype, batch=1), target="simulate", arch="sm_80")
    assert_on_tensor_cores(fast)


def assert_on_tensor_cores(fast):
    assert not native_ops(fast)
    found = listings(fast, SIMULATE.with_arch("sm_80"))
    assert any("mma.sync" in text for name, text in found.items() if name.endswith("ptx"))


@sweep
def test_a_simulated_sm_80_takes_attention_that_is_written_out():
    def attend(q, k, v, bias):
        scores = torch.tanh(q @ k.mT / 30) * 30 + bias
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    shapes = (1, 2, 20, 32), (1, 2, 70, 32), (1, 2, 70, 24), (20, 70)
    inputs = [randn(*shape, dtype=torch.bfloat16) for shape in shapes]
    fast = check(attend, *inputs, target="simulate", arch="sm_80", kernels=1)
    assert_on_tensor_cores(fast)
    assert_linear(fast, 20, 70)


@sweep
@pytest.mark.parametrize(("queries", "keys"), [(70, 600), (1, 1100)])
def test_the_triton_back_end_interpreted(queries, keys):
    attend = attention(alibi, documents, queries, keys, return_aux=AuxRequest(lse=True))
    check(attend, *operands(queries, keys), target="interpret")
