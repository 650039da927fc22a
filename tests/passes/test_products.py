"""`products="fused"`: matrix products as kernels, held against float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accuracy import HERE, MACHINES, assert_as_accurate, check, codes, on_machine, randn
from harness import assert_same, build, natively, report_of
from torch.export import Dim

import fxmlir
from fxmlir import machine, targets
from fxmlir.backends.llvm import jit
from fxmlir.dialects.core import multiplies, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.runtime.kernel import kernels

FLOATS = [torch.float32, torch.bfloat16]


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


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float16])
def test_many_rows_and_a_long_depth(dtype):
    x = randn(131, 801, dtype=dtype)
    weight = randn(43, 801, dtype=dtype)
    check(lambda x, a, b: (F.linear(x, a), x @ b), x, weight, weight.t().contiguous())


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
    found = targets.build(kernel_of(fast).text, HERE).interface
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
    few = randn(2, 32), randn(40, 32)
    assert reasons(F.linear, few) == ["matrix product: PyTorch has a better kernel"]
    assert "quantised" in reasons(F.linear, few, "simulate", products="fused")[0]


@pytest.mark.parametrize(
    ("dtype", "rows", "is_ours"),
    [(torch.bfloat16, 40, False), (torch.bfloat16, 4, True), (torch.float32, 40, True)],
)
def test_a_machine_with_amx_keeps_its_large_narrow_products(dtype, rows, is_ours):
    layer = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Tanh()).to(dtype)
    x = randn(rows, 32, dtype=dtype)
    features = *HERE.features, multiplies.MATRIX_UNIT
    with mock.patch.object(machine, "features", lambda: features), torch.no_grad():
        fast = build(layer, (x,), native=None, freeze=True)
        assert_same(fast(x), layer(x), atol=0.02, rtol=0.02)
    report = report_of(fast)
    assert ["AMX" in entry.reason for entry in report.native] == ([] if is_ours else [True])
    assert bool(report.packed_bytes) == is_ours


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "example"), [("plain", 2), ("int4 interleaved", 100)])
def test_a_dynamic_row_count(dtype, example, name):
    plain = (lambda w, s: w, lambda: randn(40, 128, dtype=dtype))
    unpack, weight = QUANTISED.get(name, plain)

    def layer(x, w, s):
        return F.silu(F.linear(rms_norm(x, 2), unpack(w, s), s[:, 0]))

    held = weight(), randn(40, 4, dtype=dtype)
    shapes = ({1: Dim("rows")}, None, None)
    fast = check(layer, randn(1, example, 128, dtype=dtype), *held, dynamic_shapes=shapes)
    x = randn(1, 201, 128, dtype=dtype)
    whole = fast(x, *held)
    for rows in (1, 2, 3, 9, 97, 201, 1):
        with natively():
            assert_as_accurate(fast, layer, (x[:, :rows].clone(), *held))
        assert torch.equal(fast(x[:, :rows].clone(), *held), whole[:, :rows])
    assert fast(x[:, :0].clone(), *held).shape == (1, 0, 40)


class Quantised(torch.nn.Module):
    def __init__(self, columns, depth, limit, dtype):
        super().__init__()
        self.register_buffer("codes", codes(columns, depth, low=-limit, high=limit))
        self.register_buffer("scales", randn(columns, depth // 32, 1, dtype=dtype) / limit)

    def forward(self, x):
        groups = self.codes.view(*self.scales.shape[:2], 32).to(x.dtype)
        return F.linear(x, (groups * self.scales).flatten(1))


LAYERS = {
    "float32": lambda: torch.nn.Linear(1000, 83),
    "bfloat16": lambda: torch.nn.Linear(1000, 83).bfloat16(),
    "float16": lambda: torch.nn.Linear(1000, 83).half(),
    "int8": lambda: Quantised(83, 992, 127, torch.bfloat16),
    "int4": lambda: Quantised(83, 992, 8, torch.float32),
}


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_one_packed_copy_gives_a_row_the_same_bits_in_any_batch_and_on_any_threads(name):
    layer = LAYERS[name]()
    weight, *others = layer.state_dict().values()
    x = randn(150, weight.shape[1], dtype=others[0].dtype)
    fast = build(layer, (x,), kernels=1, freeze=True, dynamic_shapes=({0: Dim("rows")},))
    held = sum(tensor.nbytes for tensor in fast.state_dict().values())
    assert 0 < report_of(fast).packed_bytes <= held
    assert held <= 96 / 83 * sum(tensor.nbytes for tensor in (weight, *others))
    whole = fast(x)
    truth = LAYERS[name]().double()
    truth.load_state_dict(layer.state_dict())
    ours, eagers = ((y.double() - truth(x.double())).norm() for y in (whole, layer(x)))
    assert ours <= 2 * eagers
    assert torch.equal(build(layer, (x[:7],), freeze=True)(x[:7].clone()), whole[:7])
    before = torch.get_num_threads()
    try:
        for rows, threads in [(1, 1), (4, 3), (150, 3), (150, 1)]:
            torch.set_num_threads(threads)
            assert torch.equal(fast(x[:rows].clone()), whole[:rows])
    finally:
        torch.set_num_threads(before)


@torch.no_grad()
def test_a_tied_embedding_is_read_from_the_packed_head(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(200, 64), torch.nn.Linear(64, 200, bias=False))
    model[1].weight = model[0].weight
    tokens = torch.tensor([[0, 17, 199]])
    fxmlir.save(build(model, (tokens,), freeze=True), tmp_path / "tied.pt2")
    loaded = fxmlir.load(tmp_path / "tied.pt2")
    assert [tuple(x.shape) for x in loaded.state_dict().values()] == [(13, 64, 16)]
    assert_same(loaded(tokens), model(tokens), atol=1e-4, rtol=1e-4)
    with pytest.raises(IndexError):
        loaded(tokens + 1)


@torch.no_grad()
def test_a_weight_that_something_else_reads_is_not_packed():
    class Penalised(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x), (self.weight * x).sum()

    model = Penalised(32, 48)
    x = randn(1, 32)
    fast = build(model, (x,), freeze=True)
    assert not report_of(fast).packed_bytes
    assert_same(fast(x), model(x))


@pytest.mark.parametrize("name", list(MACHINES)[1:])
@pytest.mark.parametrize("rows", [1, 29])
@torch.no_grad()
def test_the_schedules_of_other_machines(name, rows):
    layer = torch.nn.Linear(420, 150).bfloat16()
    layer_x = randn(rows, 420, dtype=torch.bfloat16)
    with on_machine(name) as dot:
        check(
            F.linear, randn(rows, 161, dtype=torch.bfloat16), randn(53, 161, dtype=torch.bfloat16)
        )
        for weight in (codes(70, 75), codes(800, 75), codes(75, 803).t()):
            check(torch._int_mm, codes(rows, len(weight)), weight)
        got = build(layer, (layer_x,), freeze=True)(layer_x)
    assert_same(got, layer(layer_x), atol=0.02, rtol=0.02)
    used = {call.args[0] for call in dot.call_args_list}
    assert len(used) == (2 if name == "dot instructions" else 0)


@pytest.mark.parametrize("rows", [1, 50])
def test_a_frozen_bfloat16_weight_takes_the_dot_instruction(rows):
    layer = torch.nn.Linear(96, 80).bfloat16().requires_grad_(False)
    x = randn(rows, 96, dtype=torch.bfloat16)
    with on_machine("dot instructions") as dot:
        assert_same(build(layer, (x,), freeze=True)(x), layer(x), atol=0.02, rtol=0.02)
    assert dot.called


@pytest.mark.parametrize(
    ("dtype", "instruction"), [(torch.int8, "vpdpbusd"), (torch.bfloat16, "vdpbf16ps")]
)
def test_llvm_selects_the_dot_instructions(dtype, instruction, monkeypatch, tmp_path):
    """The kernel is compiled for such a processor, and not run."""
    lower = jit.lower

    def for_that_processor(module):
        lower(module)
        for function in (op for op in ops.children(module.operation) if op.name == "llvm.func"):
            features = '#llvm.target_features<["+avx512bw", "+avx512vnni", "+avx512bf16"]>'
            function.attributes["target_features"] = ir.Attribute.parse(features)

    monkeypatch.setattr(jit, "lower", for_that_processor)
    monkeypatch.setattr(machine, "actual", lambda *_: MACHINES["dot instructions"])
    product = torch._int_mm if dtype is torch.int8 else torch.mm
    inputs = codes(50, 256).to(dtype), codes(256, 128).to(dtype)
    build(lambda a, b: product(a, b), inputs, products="fused", dump_dir=tmp_path)
    assert next(tmp_path.rglob("*.s")).read_text().count(instruction) >= 20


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


@pytest.mark.parametrize("target", ["cpu", "interpret"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_size_may_be_dynamic_or_empty(target, is_transposed):
    def product(a, b):
        return torch.bmm(a, b.mT if is_transposed else b) + 1

    def inputs(batch, rows, columns, depth):
        right = (columns, depth) if is_transposed else (depth, columns)
        return codes(batch, rows, depth).float(), codes(batch, *right, low=-3, high=4).float()

    shapes = (dict.fromkeys(range(3), Dim.DYNAMIC),) * 2
    fast = build(product, inputs(2, 9, 20, 33), target, products="fused", dynamic_shapes=shapes)
    sizes = [
        (2, 9, 20, 33),
        (1, 7, 1, 1),
        (2, 5, 3, 0),
        (0, 5, 3, 2),
        (2, 6, 0, 4),
        (1, 11, 37, 530),
    ]
    for each in sizes + ([(3, 101, 530, 2100)] if target == "cpu" else []):
        assert_same(fast(*inputs(*each)), product(*inputs(*each)), exact=True)


def test_an_index_that_a_product_gives_is_checked():
    def look_up(a, b, table):
        return table[torch._int_mm(a, b).long()]

    given = codes(5, 8, low=0, high=2), codes(8, 24, low=0, high=2), randn(9)
    fast = build(look_up, given, products="fused")
    assert_same(fast(*given), look_up(*given), exact=True)
    with pytest.raises(IndexError):
        fast(given[0] + 5, *given[1:])
