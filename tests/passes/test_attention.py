"""The `attention` kind, held against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from accuracy import HERE, MACHINES, assert_as_accurate, check, codes, on_machine, randn
from harness import assert_same, build, report_of
from profiling import reports
from torch.export import Dim

import fxmlir
from fxmlir import targets
from fxmlir.runtime.kernel import kernels

FLOATS = [torch.float32, torch.bfloat16]


def masked(mask):
    def attend(q, k, v, allowed):
        given = {"bool": allowed > 0, "float": allowed}.get(mask)
        is_causal = mask == "causal"
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=is_causal, enable_gqa=True)

    return attend


def operands(queries, keys, dtype=torch.float32):
    shapes = (2, 6, queries, 32), (2, 2, keys, 32), (2, 2, keys, 40), (2, 1, queries, keys)
    found = [randn(*shape, dtype=dtype) for shape in shapes]
    found[-1][0, 0, 0] = -1  # a query that may see no key
    return found


def assert_holds_no_scores(fast):
    (call,) = report_of(fast).calls
    assert "scratch" not in targets.build(kernels.named(call.kernel).text, HERE).interface.roles


def count_dots(fast):
    count = 0
    for call in report_of(fast).calls:
        with targets._scheduled(kernels.named(call.kernel).text, HERE, (), {}) as scheduled:
            count += str(scheduled).count('"kernel.dot"')
    return count


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mask", [None, "bool", "float", "causal"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 256), (1, 1), (150, 301)])
def test_attention_is_one_kernel(dtype, mask, queries, keys):
    assert_holds_no_scores(check(masked(mask), *operands(queries, keys, dtype)))


@pytest.mark.parametrize("name", list(MACHINES)[1:4])
def test_the_schedules_of_other_machines(name):
    with on_machine(name):
        check(masked("bool"), *operands(37, 141))


@pytest.mark.parametrize("mask", ["bool", "causal"])
def test_the_triton_back_end_interpreted(mask):
    check(masked(mask), *operands(3, 45), target="interpret")


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (9, 8), (9, 3)],
        [(2, 5, 8), (9, 8), (1, 9, 3)],
        [(1, 3, 5, 8), (2, 1, 9, 8), (2, 3, 9, 1)],
        [(2, 2, 3, 5, 1), (2, 2, 3, 9, 1), (2, 2, 3, 9, 300)],
    ],
)
def test_any_rank_and_broadcast(shapes):
    check(F.scaled_dot_product_attention, *(randn(*shape).double() for shape in shapes))


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_that_is_written_out_with_a_soft_cap(dtype):
    def attend(q, k, v, bias):
        scores = torch.tanh(q @ k.mT / 30) * 30 + bias
        return (
            scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v
        ).transpose(1, 2)

    shapes = (2, 3, 70, 16), (2, 3, 150, 16), (2, 3, 150, 24), (70, 150)
    assert_holds_no_scores(check(attend, *(randn(*shape, dtype=dtype) for shape in shapes)))


def test_a_softmax_of_nothing_is_nan_as_in_eager_and_its_weights_may_be_returned():
    def attend(q, k, v, hidden):
        weights = (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1)
        return weights @ v, weights

    given = randn(2, 9, 16), randn(2, 140, 16), randn(2, 140, 8), randn(9, 140) > 0
    given[-1][3] = True
    for function in (attend, lambda *x: attend(*x)[0]):
        assert_same(build(function, given, products="fused")(*given), function(*given))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("operand", [0, 1, 2, 3])
def test_what_is_not_finite_spreads_as_in_eager(operand, value):
    given = operands(20, 140)
    given[operand][1, 0, 5, 7] = value
    attend = masked("float")
    got = build(attend, given, products="fused")(*given)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same(got, attend(*given), strides=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mask", ["bool", "causal", "float"])
def test_blocks_that_the_mask_hides_are_not_read(mask):
    q, k, v, allowed = operands(20, 600)
    allowed[..., 20:] = -math.inf
    fast = build(masked(mask), (q, k, v, allowed), products="fused")
    clean = fast(q, k, v, allowed)
    k[:, :, 256:] = v[:, :, 256:] = math.nan
    assert torch.equal(fast(q, k, v, allowed), clean)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="it cannot export a named length here")
def test_a_growing_cache_with_repeated_heads_after_saving(tmp_path):
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, scale=0.3)

    def inputs(batch, queries, keys):
        return (
            randn(batch, 6, queries, 16),
            randn(batch, 2, keys, 16),
            randn(batch, 2, keys, 16) + 1,
        )

    batch = Dim("batch")
    cache = {0: batch, 2: Dim("keys")}
    shapes = {0: batch, 2: Dim("queries")}, cache, cache
    fxmlir.save(check(attend, *inputs(2, 5, 9), dynamic_shapes=shapes), tmp_path / "attend.pt2")
    fast = fxmlir.load(tmp_path / "attend.pt2")
    for sizes in [(1, 1, 1), (3, 2, 130), (1, 70, 1027)]:
        assert_as_accurate(fast, attend, inputs(*sizes))
    q, k, v = inputs(1, 70, 300)
    assert torch.equal(fast(q[:, :, :1].clone(), k, v), fast(q, k, v)[:, :, :1])


def test_a_log_sum_exp_that_is_used_comes_from_the_same_loop():
    def attend(q, k, v):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)

    assert count_dots(check(attend, *[randn(1, 2, 9, 16)] * 3)) == 2


def check_gradients(mask, grad, q, k, v, allowed, scale=None, **options):
    """Of the op that AOTAutograd calls, from the results of eager's forward pass."""
    aten = torch.ops.aten

    def call(op, allowed, *given):
        bias = allowed if mask == "float" else None
        return op(*given, 0.0, mask == "causal", attn_mask=bias, scale=scale)

    def backward(*given):
        return call(aten._scaled_dot_product_flash_attention_for_cpu_backward, *given)

    saved = call(aten._scaled_dot_product_flash_attention_for_cpu, allowed, q, k, v)
    given = allowed, grad, q, k, v, *saved
    if q.dtype is not torch.float64:
        return check(backward, *given, kernels=None, **options)
    fast = build(backward, given, products="fused")
    assert_same(fast(*given), backward(*given))
    return fast


def gradient_operands(queries, keys, kv_heads=2, dtype=torch.float32):
    shapes = (queries, 4), (queries, 4), (keys, kv_heads), (keys, kv_heads)
    found = [torch.randn(2, *shape, 24).to(dtype).transpose(1, 2) for shape in shapes]
    allowed = torch.randn(2, 1, queries, keys).to(dtype)
    allowed[1, :, :, keys // 2 :] = -math.inf
    allowed[0, 0, 0] = -math.inf  # a query that may see no key
    return *found, allowed


@pytest.mark.parametrize(
    ("mask", "sizes", "dtype"),
    [
        ("causal", (150, 150), torch.float32),
        ("float", (70, 141, 4), torch.bfloat16),
        *(
            pytest.param(mask, sizes, dtype, marks=pytest.mark.sweep)
            for mask in (None, "causal", "float")
            for sizes in ((1, 40, 1), (33, 2, 4), (600, 530, 2))
            for dtype in (torch.float32, torch.float16, torch.float64)
        ),
    ],
)
def test_gradients_take_seven_products_of_blocks(mask, sizes, dtype):
    fast = check_gradients(mask, *gradient_operands(*sizes, dtype=dtype), scale=0.3)
    assert count_dots(fast) == 7 or 1 in sizes[:2]


@pytest.mark.parametrize(
    "where",
    ["interpret", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("simulate", *MACHINES))],
)
def test_gradients_elsewhere(where):
    given = gradient_operands(20, 37)
    if where in MACHINES:
        with on_machine(where):
            check_gradients("float", *given)
    else:
        check_gradients("causal", *given, target=where, autotune=True)


def test_training_with_dynamic_sizes_leaves_nothing_native():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    torch.compiler.reset()
    fast = torch.compile(attend, backend="fxmlir", options={"strict": True, "products": "fused"})
    with reports() as found:
        for tokens in (9, 140):
            given = gradient_operands(tokens, tokens)[:4]
            for x in given:
                torch._dynamo.mark_dynamic(x, 2)
            qkv = [x.requires_grad_() for x in given[1:]]
            got, want = (torch.autograd.grad(f(*qkv), qkv, given[0]) for f in (fast, attend))
            torch.testing.assert_close(got, want)
    assert [report.native for report in found] == [(), ()]


def test_a_softmax_over_no_keys_mixes_to_zeros():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def inputs(keys):
        return randn(2, 5, 8), randn(2, keys, 8), randn(2, keys, 8)

    keys = {1: Dim("keys")}
    fast = check(attend, *inputs(7), dynamic_shapes=(None, keys, keys))
    assert_same(fast(*inputs(0)), attend(*inputs(0)))


def test_a_simulated_gpu_attends_over_quantised_values():
    def attend(scores, values, hidden):
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ (values.to(scores.dtype) / 64)

    check(attend, randn(2, 3, 70), codes(2, 70, 24), torch.arange(70) > 20, target="simulate")
