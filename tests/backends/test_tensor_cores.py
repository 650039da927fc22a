"""Products on a GPU's tensor cores: simulated from their PTX, interpreted, and compiled."""

import re

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_as_accurate, check, codes, randn
from harness import assert_same, build, native_ops, natively, report_of
from torch.export import Dim

import fxmlir
from fxmlir import targets
from fxmlir.backends import disassembly
from fxmlir.dialects.core.target import CUDA
from fxmlir.runtime.kernel import kernels
from fxmlir.tools.check import probes

BF16 = torch.bfloat16
SM_80 = {"target": "simulate", "arch": "sm_80"}
FORCED = {"autotune": True}  # the simulator times nothing, so it keeps each product of ours
sweep = pytest.mark.sweep


def sweeps(*cases):
    return [pytest.param(*case, marks=sweep) for case in cases]


def listings(folder, suffix):
    return [path.read_text() for path in sorted(folder.rglob(f"*.{suffix}"))]


def int4(words, scales):
    """Two codes to a byte, in groups of 32."""
    groups = torch.stack([words & 15, words >> 4], -1).view(*scales.shape, 32)
    return ((groups.to(scales.dtype) - 8) * scales[..., None]).flatten(1)


def looked_up(words, scales):
    table = torch.linspace(-1, 1, 16, device=words.device).pow(3).to(scales.dtype)
    groups = torch.stack([words >> 4, words & 15], -1).view(*scales.shape, 32)
    return (table[groups.long()] * scales[..., None]).flatten(1)


def per_column(weight, scales):
    return weight.to(scales.dtype) * scales[:, :1]


WEIGHTS = {
    "int4": (int4, lambda n, k: codes(n, k // 2, dtype=torch.uint8)),
    "table": (looked_up, lambda n, k: codes(n, k // 2, dtype=torch.uint8)),
    "int8": (per_column, codes),
    "fp8": (per_column, lambda n, k: randn(n, k).to(torch.float8_e4m3fn)),
}


def quantised(name, rows, columns, depth, dtype=BF16):
    """A layer, and its inputs."""
    unpack, weight = WEIGHTS[name]
    scales = randn(columns, depth // 32, dtype=dtype) / 8
    inputs = randn(rows, depth, dtype=dtype), weight(columns, depth), scales
    return lambda x, w, s: F.silu(F.linear(x, unpack(w, s), s[:, 0])), inputs


@pytest.mark.parametrize(
    ("name", "rows", "arch"),
    [
        ("int4", 70, "sm_80"),
        ("int8", 40, "sm_90"),
        *sweeps(*((n, r, a) for n in WEIGHTS for r in (1, 33, 130) for a in ("sm_80", "sm_90"))),
    ],
)
def test_quantised_weights_at_any_row_count(name, rows, arch, tmp_path):
    layer, inputs = quantised(name, rows, 72, 288)
    check(layer, *inputs, target="simulate", arch=arch, dump_dir=tmp_path)
    instruction = "wgmma.mma_async" if arch == "sm_90" and rows > 16 else "mma.sync"
    assert instruction in "".join(listings(tmp_path, "ptx"))


@pytest.mark.parametrize(
    ("dtype", "shape", "is_transposed", "arch"),
    [
        (BF16, (70, 40, 200), False, "sm_80"),
        (BF16, (50, 48, 136), True, "sm_90"),
        (torch.float16, (3, 21, 37), True, "sm_80"),
        *sweeps(
            *(
                (dtype, shape, is_transposed, arch)
                for dtype in (BF16, torch.float16, torch.float32, torch.float64)
                for shape in [(1, 9, 1), (5, 130, 1003), (60, 64, 128), (200, 144, 80)]
                for is_transposed in (False, True)
                for arch in ("sm_80", "sm_90")
            ),
            (BF16, (70, 40, 200), False, "sm_86"),
            (BF16, (70, 40, 200), False, "sm_120"),
            (torch.float16, (70, 40, 200), False, "sm_75"),
        ),
    ],
)
def test_plain_weights_with_our_route_forced(dtype, shape, is_transposed, arch):
    rows, columns, depth = shape
    # Nothing is more exact than float64 to hold it against, so there the sums must be exact.
    draw = codes if dtype is torch.float64 else randn
    weight = draw(columns, depth).to(dtype)
    weight = weight.t().contiguous().t() if is_transposed else weight
    inputs = draw(rows, depth).to(dtype), weight, draw(columns).to(dtype)
    check(F.linear, *inputs, target="simulate", arch=arch, **FORCED)


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_90", marks=sweep)])
def test_int8_by_int8_is_exact(arch, tmp_path):
    inputs = codes(40, 272), codes(24, 272).t()
    check(torch._int_mm, *inputs, target="simulate", arch=arch, dump_dir=tmp_path)
    assert ".s32.s8.s8" in listings(tmp_path, "ptx")[0]


def test_loads_are_pipelined_through_shared_memory(tmp_path):
    inputs = randn(64, 256, dtype=BF16), randn(64, 256, dtype=BF16)
    check(F.linear, *inputs, **SM_80, **FORCED, dump_dir=tmp_path)
    (ptx,) = listings(tmp_path, "ptx")
    assert "ld.global" not in ptx
    assert re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)
    assert "ldmatrix" in ptx


def test_what_lies_past_the_depth_does_not_count():
    """An infinite scale times a padded code would be a NaN."""
    x = randn(3, 40, dtype=BF16).abs()
    weight = codes(24, 40, low=1)
    scales = torch.full((24, 1), torch.inf, dtype=BF16)
    fast = build(
        lambda x, w, s: F.linear(x, per_column(w, s)),
        (x, weight, scales),
        **SM_80,
        products="fused",
    )
    assert fast(x, weight, scales).isposinf().all()


@pytest.mark.parametrize(
    "options", [SM_80, *sweeps(({"target": "interpret"},))], ids=["sm_80", "interpret"]
)
def test_split_k_gives_a_row_the_bits_that_it_has_among_many(options):
    layer, (x, *held) = quantised("int4", 20, 24, 1024, torch.float16)
    shapes = ({0: Dim("rows")}, None, None)
    fast = check(layer, x[:3], *held, dynamic_shapes=shapes, **options)
    assert report_of(fast).after.launches == 2
    with natively():
        whole = fast(x, *held)
        assert torch.equal(fast(x[:5].clone(), *held), whole[:5])
    assert_as_accurate(fast, layer, (x, *held))
    assert fast(x[:0].clone(), *held).shape == (0, 24)


def test_split_k_of_a_batch_with_two_products_that_update_a_tensor():
    def gated(total, x, gate, up):
        return total.add_(F.silu(x @ gate) * (x @ up))

    shapes = (2, 3, 20), (2, 3, 512), (2, 512, 20), (2, 512, 20)
    fast = check(gated, *(randn(*shape, dtype=BF16) for shape in shapes), **SM_80, **FORCED)
    assert report_of(fast).after.launches == 2


@pytest.mark.parametrize(("precision", "is_allowed"), [("highest", False), ("high", True)])
def test_tf32_follows_torch(precision, is_allowed, tmp_path, request):
    before = torch.get_float32_matmul_precision()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision(before))
    torch.set_float32_matmul_precision(precision)
    inputs = torch.full((2, 32), 1 + 2**-12), torch.eye(32)
    options = {**SM_80, **FORCED, "products": "fused", "dump_dir": tmp_path}
    fast = build(lambda x, weight: x @ weight, inputs, **options)
    assert ("f32.tf32.tf32" in listings(tmp_path, "ptx")[0]) == is_allowed
    assert torch.equal(fast(*inputs), inputs[0].floor() if is_allowed else inputs[0])


class Linear(torch.nn.Module):
    def __init__(self, depth, columns, *, in_int4):
        super().__init__()
        words = torch.randint(256, (columns, depth // 2), dtype=torch.uint8)
        scales = (torch.rand(columns, depth // 32) / 4 / depth**0.5).to(BF16)
        self.register_buffer("weight", words if in_int4 else int4(words, scales))
        self.register_buffer("scales", scales if in_int4 else None)

    def forward(self, x):
        return F.linear(x, self.weight if self.scales is None else int4(self.weight, self.scales))


def llama_block(*, in_int4):
    """That of transformers, with our linear layers."""
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    config = llama.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    config._attn_implementation = "sdpa"
    block = llama.LlamaDecoderLayer(config, 0).to(BF16).eval()
    for name, layer in list(block.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            block.set_submodule(
                name, Linear(layer.in_features, layer.out_features, in_int4=in_int4)
            )
    return block


@pytest.mark.parametrize(
    ("in_int4", "tokens", "freeze"),
    [(True, 12, False), (False, 12, False), *sweeps((True, 80, True), (False, 80, True))],
)
@torch.no_grad()
def test_a_llama_block(in_int4, tokens, freeze, tmp_path):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = llama_block(in_int4=in_int4)

        def forward(self, x, cos, sin):
            return self.block(x, position_embeddings=(cos, sin))

    model = Block()
    angles = randn(1, tokens, 32)
    inputs = randn(1, tokens, 128, dtype=BF16), angles.cos().to(BF16), angles.sin().to(BF16)
    options = {"products": "fused", "freeze": freeze, "autotune": not in_int4}
    fast = build(model, inputs, **SM_80, **options, native=None, dump_dir=tmp_path)
    assert all("attention" in op for op in native_ops(fast))
    assert sum("mma.sync" in ptx for ptx in listings(tmp_path, "ptx")) >= 4
    got = fast(*inputs)
    want = model(*inputs)
    truth = model.double()(*(x.double() for x in inputs))
    assert (got - truth).norm() <= 1.25 * (want - truth).norm()
    assert_same(got, want, atol=0.03, rtol=0.02)


@sweep
def test_an_archive_keeps_the_route(tmp_path):
    layer, inputs = quantised("int4", 20, 24, 64)
    fast = check(layer, *inputs, **SM_80)
    fxmlir.save(fast, tmp_path / "layer.pt2")
    assert torch.equal(fxmlir.load(tmp_path / "layer.pt2")(*inputs), fast(*inputs))


@pytest.mark.parametrize("name", ["int4", *sweeps(("table",), ("int8",), ("fp8",))])
def test_many_rows_in_the_interpreter(name):
    layer, inputs = quantised(name, 150, 72, 288)
    check(layer, *inputs, target="interpret")


@sweep
@pytest.mark.parametrize("name", WEIGHTS)
def test_verify_accepts_a_product(name):
    layer, inputs = quantised(name, 20, 24, 1024)
    check(layer, *inputs, **SM_80, verify=True)


@sweep
def test_the_step_of_the_check():
    assert probes.tensor_cores(probes.Place("simulate"))


@sweep
@pytest.mark.parametrize("rows", [1, 64, 2048])
@pytest.mark.parametrize("name", ["int4", "int8"])
@pytest.mark.parametrize(
    ("arch", "instruction"),
    [("sm_75", ""), ("sm_86", "mma"), ("sm_90", "mma"), ("sm_100", "mma"), ("gfx942", "v_mfma")],
)
def test_a_large_layer_compiles_for_each_gpu(arch, instruction, name, rows):
    layer, inputs = quantised(name, rows, 4096, 4096, torch.float16)
    (call,) = report_of(build(layer, inputs, **SM_80, products="fused")).calls
    found = targets.build(kernels.named(call.kernel).text, CUDA.with_arch(arch)).listings()
    assert instruction in (found.get("ptx") or found["amdgcn"])
    if "cubin" in found and instruction:
        assert not disassembly.resources(found["cubin"])["STACK"]
