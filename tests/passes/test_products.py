"""`products="fused"`: matrix products and attention as kernels, held against float64."""

import inspect
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, build, device_of, duplicate, natively, report_of
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmlir import machine, targets
from fxmlir.backends.llvm import control
from fxmlir.backends.llvm.blocks import multiplies as instructions
from fxmlir.backends.llvm.lanes import Lanes, fma, make
from fxmlir.dialects.core import multiplies
from fxmlir.dialects.core.dtypes import F32, I32
from fxmlir.dialects.core.target import CPU
from fxmlir.runtime.kernel import kernels

HERE = machine.actual(CPU, torch.device("cpu"))
FLOATS = [torch.float32, torch.bfloat16]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def codes(*shape, dtype=torch.int8, low=None, high=None):
    info = torch.iinfo(dtype)
    low, high = info.min if low is None else low, high or info.max
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(1), dtype=dtype)


def in_float64(inputs):
    return tree_map_only(
        torch.Tensor,
        lambda x: x.double() if x.element_size() > 1 and x.is_floating_point() else x,
        inputs,
    )


def assert_as_accurate(fast, function, inputs, target="cpu"):
    """No further from float64 than twice eager, or than a rounding of the result."""
    results = fast(*duplicate(inputs, device_of(target))), function(*duplicate(inputs))
    truths = function(*in_float64(duplicate(inputs)))
    for got, want, truth in zip(*map(tree_leaves, (*results, truths)), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        ours, eagers = ((x.cpu().double() - truth).norm() for x in (got, want))
        rounding = torch.finfo(want.dtype).eps * truth.norm() if want.is_floating_point() else 0
        assert ours <= max(2 * eagers, 2 * rounding), (ours, eagers)


def check(function, *inputs, target="cpu", kernels=1, **options):
    traceable = function if inspect.isfunction(function) else lambda *x: function(*x)
    fast = build(traceable, inputs, target, kernels=kernels, products="fused", **options)
    assert_as_accurate(fast, function, inputs, target)
    return fast


def rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(1, 64, 96), (3, 37, 101), (7, 10, 5), (32, 19, 300)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_linear(dtype, shape, is_transposed):
    rows, columns, depth = shape
    weight = randn(columns, depth, dtype=dtype)
    weight = weight.t().contiguous().t() if is_transposed else weight
    check(F.linear, randn(rows, depth, dtype=dtype), weight, randn(columns, dtype=dtype))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, [(2, 40), (40, 24)]),
        (torch.mm, [(300, 40), (40, 2)]),
        (torch.mv, [(300, 40), (40,)]),
        (torch.bmm, [(5, 3, 40), (5, 40, 24)]),
        (torch.matmul, [(40,), (40,)]),
        (torch.matmul, [(40,), (3, 40, 9)]),
        (torch.matmul, [(2, 3, 40), (40, 9)]),
        (torch.matmul, [(2, 1, 3, 40), (5, 40, 9)]),
        (torch.matmul, [(3, 1), (1, 9)]),
        (torch.matmul, [(1, 40_000), (40_000, 9)]),
        (F.linear, [(2, 40_000), (9, 40_000)]),
        (F.linear, [(3, 40), (40,)]),
        (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), [(24,), (2, 40), (40, 24)]),
        (lambda c, a, b: torch.addmm(c / 0, a, b, beta=0), [(24,), (2, 40), (40, 24)]),
        (torch.baddbmm, [(3, 24), (5, 3, 40), (5, 40, 24)]),
        (lambda a, b: torch.einsum("bhqd,bhkd->bhqk", a, b), [(2, 3, 2, 16), (2, 3, 50, 16)]),
        (lambda a, b: torch.einsum("oi,...i", a, b), [(90, 16), (2, 3, 16)]),
        (lambda a, b: torch.einsum("bsx,ohs->hbo", a, b), [(2, 12, 1), (5, 7, 12)]),
        (lambda a, b: torch.einsum("bij,jio->ob", a, b), [(2, 6, 5), (5, 6, 20)]),
    ],
)
def test_each_op(function, shapes):
    check(function, *(randn(*shape) for shape in shapes))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [1, 4, 16])
def test_a_norm_and_swiglu_are_in_the_kernel(dtype, rows):
    def mlp(x, norm, gate, up):
        x = rms_norm(x, norm)
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    shapes = (1, rows, 96), (96,), (160, 96), (160, 96)
    check(mlp, *(randn(*shape, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize("dtype", FLOATS)
def test_rope_and_a_residual_are_in_the_kernel(dtype):
    def rope(x, weight, cos, sin):
        q = F.linear(x, weight).view(2, 1, 3, 32).transpose(1, 2)
        return q * cos + torch.cat([-q[..., 16:], q[..., :16]], -1) * sin

    check(rope, *(randn(*shape, dtype=dtype) for shape in [(2, 1, 64), (96, 64), (32,), (1, 32)]))
    square = [randn(*shape, dtype=dtype) for shape in [(2, 64), (64, 64)]]
    check(lambda x, weight: x + F.linear(x, weight), *square)


def test_a_product_may_update_a_tensor_in_place():
    def update(residual, x, weight):
        return residual.add_(F.linear(x, weight))

    check(update, randn(7, 13), randn(7, 24), randn(13, 24))
    check(lambda x, weight: update(x, x, weight), randn(3, 24), randn(24, 24), kernels=2)


def test_dependent_products_are_kernels_of_their_own():
    def mlp(x, a, b):
        return F.linear(F.gelu(F.linear(x, a)), b)

    check(mlp, randn(2, 32), randn(48, 32), randn(32, 48), kernels=2)


def _scaled(q, scale):
    groups = q.to(scale.dtype).view(q.shape[0], scale.shape[1], -1)
    return ((groups - 8) * scale[..., None]).view(q.shape)


def _halves_of_groups(w):
    w = w.view(w.shape[0], -1, 16)
    return torch.cat([w & 15, w >> 4], -1).flatten(1)


QUANTISED = {
    "int8": (lambda w, s: w.to(s.dtype) * s[:, :1], lambda: codes(40, 128)),
    "int8 in groups": (_scaled, lambda: codes(40, 128)),
    "int8 transposed": (lambda w, s: w.t().to(s.dtype) * s[:, :1], lambda: codes(128, 40)),
    "fp8": (
        lambda w, s: w.to(s.dtype) * s[:, :1],
        lambda: randn(40, 128).to(torch.float8_e4m3fn),
    ),
    "int4 in halves": (
        lambda w, s: _scaled(torch.cat([w & 15, w >> 4], -1), s),
        lambda: codes(40, 64, dtype=torch.uint8),
    ),
    "int4 in halves of groups": (
        lambda w, s: _scaled(_halves_of_groups(w), s),
        lambda: codes(40, 64, dtype=torch.uint8),
    ),
    "int4 interleaved": (
        lambda w, s: _scaled(torch.stack([w & 15, w >> 4], -1).flatten(1), s),
        lambda: codes(40, 64, dtype=torch.uint8),
    ),
    "int4 in int32": (
        lambda w, s: _scaled(
            (w[..., None] >> torch.arange(0, 32, 4, device=w.device).int() & 15).flatten(1), s
        ),
        lambda: codes(40, 16, dtype=torch.int32),
    ),
}


def kernel_of(fast):
    (call,) = report_of(fast).calls
    return kernels.named(call.kernel)


def scratch_bytes(fast):
    found = targets.interface(kernel_of(fast).text, HERE)
    scratch = (t for t, role in zip(found.buffers, found.roles, strict=True) if role == "scratch")
    return sum(t.numel * t.dtype.bytes for t in scratch)


@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.parametrize(
    ("target", "dtype", "rows"),
    [
        ("cpu", torch.float32, 1),
        ("cpu", torch.bfloat16, 5),
        ("simulate", torch.bfloat16, 2),
        pytest.param("cuda", torch.bfloat16, 2, marks=pytest.mark.gpu),
    ],
)
def test_quantised_weights_are_unpacked_in_registers(name, target, dtype, rows):
    if target == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    unpack, weight = QUANTISED[name]
    inputs = randn(rows, 128, dtype=dtype), weight(), randn(40, 4, dtype=dtype)
    fast = check(lambda x, w, s: F.linear(x, unpack(w, s)), *inputs, target=target)
    assert scratch_bytes(fast) < 40 * 128


@pytest.mark.parametrize("target", ["cpu", "simulate"])
@pytest.mark.parametrize("depth", [64, 1003])
def test_integer_products_are_exact(target, depth):
    inputs = codes(3, depth), codes(21, depth).t()
    check(torch._int_mm, *inputs, target=target)
    check(torch._int_mm, inputs[0], inputs[1].contiguous(), target=target)


def test_weight_int8pack_mm():
    inputs = randn(2, 64, dtype=torch.bfloat16), codes(24, 64), randn(24, dtype=torch.bfloat16)
    fast = build(lambda *x: torch._weight_int8pack_mm(*x), inputs, kernels=1, products="fused")
    assert_as_accurate(fast, lambda x, w, s: F.linear(x, w.to(x.dtype)) * s, inputs)


def reasons(function, inputs, target="cpu", **options):
    fast = build(lambda *x: function(*x).sin(), inputs, target, native=None, **options)
    return [entry.reason for entry in report_of(fast).native]


def test_what_stays_native_says_why():
    few, many = (randn(2, 32), randn(40, 32)), (randn(3, 33, 32), randn(3, 32, 40))
    assert reasons(F.linear, few) == ["matrix product: PyTorch has a better kernel"]
    assert "more than 32 rows" in reasons(torch.bmm, many, products="fused")[0]
    assert "quantised" in reasons(F.linear, few, "simulate", products="fused")[0]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("example", [2, 100])
@pytest.mark.parametrize("name", ["plain", "int4 interleaved"])
def test_a_dynamic_row_count_chooses_at_run_time(dtype, example, name):
    plain = (lambda w, s: w, lambda: randn(40, 128, dtype=dtype))
    unpack, weight = QUANTISED.get(name, plain)

    def layer(x, w, s):
        return F.silu(F.linear(rms_norm(x, 2), unpack(w, s), s[:, 0]))

    held = weight(), randn(40, 4, dtype=dtype)
    shapes = ({1: Dim("rows")}, None, None)
    fast = check(layer, randn(1, example, 128, dtype=dtype), *held, dynamic_shapes=shapes)
    x = randn(1, 70, 128, dtype=dtype)
    for rows in (1, 2, 3, 9, 32, 33, 70, 1):
        with natively():
            assert_as_accurate(fast, layer, (x[:, :rows].clone(), *held))
        program = kernel_of(fast).code().program(HERE, frozenset(), {"s0": rows})
        assert ("aoti_torch" in program.listings()["vector.mlir"]) == (rows > 32)
    assert torch.equal(fast(x[:, :1].clone(), *held), fast(x[:, :9].clone(), *held)[:, :1])
    assert fast(x[:, :0].clone(), *held).shape == (1, 0, 40)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mask", [None, "bool", "float", "causal"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 256), (3, 77), (1, 1)])
def test_attention_is_one_kernel(dtype, mask, queries, keys):
    def attend(q, k, v, allowed):
        given = {"bool": allowed > 0, "float": allowed}.get(mask)
        return F.scaled_dot_product_attention(
            q, k, v, given, is_causal=mask == "causal", enable_gqa=True
        )

    shapes = (2, 6, queries, 32), (2, 2, keys, 32), (2, 2, keys, 48), (2, 1, queries, keys)
    inputs = [randn(*shape, dtype=dtype) for shape in shapes]
    inputs[-1][0, 0, 0] = -1  # a query that may see no key
    check(attend, *inputs)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="it cannot export a named length here")
def test_attention_over_a_growing_cache_with_repeated_heads():
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, scale=0.3)

    def inputs(batch, keys):
        return randn(batch, 6, 1, 16), randn(batch, 2, keys, 16), randn(batch, 2, keys, 16) + 1

    batch, keys = Dim("batch"), Dim("keys")
    shapes = {0: batch}, {0: batch, 2: keys}, {0: batch, 2: keys}
    fast = check(attend, *inputs(2, 9), dynamic_shapes=shapes)
    for sizes in [(1, 1), (3, 130), (1, 1027)]:
        assert_as_accurate(fast, attend, inputs(*sizes))


def as_dpbf16ps(name, result, total, a, b):
    """What Intel's manual says of the instruction, but for subnormal operands."""
    assert name == "llvm.x86.avx512bf16.dpbf16ps.512"
    assert list(map(str, (result, a.type, b.type))) == ["vector<16xf32>", *["vector<32xbf16>"] * 2]
    a, b = (make("vector.bitcast", I32, 16, x) for x in (a, b))
    total = fma((a & 0xFFFF0000).as_float(), (b & 0xFFFF0000).as_float(), Lanes(total, F32, 16))
    return fma((a << 16).as_float(), (b << 16).as_float(), total).ir


@pytest.mark.parametrize(
    ("bits", "rows", "prefetches"), [(256, 4, True), (512, 4, False), (512, 8, True)]
)
def test_one_pass_over_whole_cache_lines_is_not_prefetched(bits, rows, prefetches, tmp_path):
    that_machine = replace(HERE, vector_bits=bits, features=())
    with mock.patch.object(machine, "actual", lambda *_: that_machine):
        check(F.linear, randn(rows, 256), randn(64, 256), dump_dir=tmp_path)
    assert ("llvm.prefetch" in next(tmp_path.rglob("*.ll")).read_text()) == prefetches


@pytest.mark.parametrize("rows", [1, 5])
def test_the_bfloat16_dot_instruction_emulated(rows):
    """It runs on any CPU, since LLVM splits vectors that are too wide."""
    wide = replace(HERE, vector_bits=512, features=(products.BFLOAT16_DOT,))
    emulated = mock.Mock(wraps=control, intrinsic=mock.Mock(side_effect=as_dpbf16ps))
    inputs = randn(rows, 160, dtype=torch.bfloat16), randn(53, 160, dtype=torch.bfloat16)
    on_that_machine = mock.patch.object(machine, "actual", lambda *_: wide)
    with on_that_machine, mock.patch.object(dots, "control", emulated):
        check(F.linear, *inputs)
    assert emulated.intrinsic.called


@pytest.mark.parametrize("rows", [1, 5, 48])
def test_a_product_of_one_column_that_gates_a_row_as_long_as_its_depth(rows):
    """As a mixture's shared expert is gated. The store runs along the product's own inner axis."""

    def f(x, gate, y):
        return x + F.linear(x, gate).sigmoid() * y

    given = torch.randn(rows, 256), torch.randn(1, 256) / 16, torch.randn(rows, 256)
    assert_same(build(f, given, products="fused", kernels=1)(*given), f(*given))


@pytest.mark.parametrize("wrong", [3, 250])
def test_every_index_along_a_products_depth_is_checked(wrong):
    def f(x, index, weight):
        return F.linear(x[:, index], weight)

    x, index, weight = torch.randn(1, 300), torch.randint(300, (256,)), torch.randn(8, 256) / 16
    fast = build(f, (x, index, weight), products="fused")
    assert_same(fast(x, index, weight), f(x, index, weight))
    index[wrong] = 300
    with pytest.raises(IndexError):
        fast(x, index, weight)
