"""Compiles for GPUs that are not there, and reads what comes out."""

import re
import subprocess
from pathlib import Path
from types import FunctionType, SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses.fake_tensor import FakeTensorMode

import fxmlir
from fxmlir.backends.triton import device, emulation, internals
from fxmlir.tools.bench.patterns import PATTERNS

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def compile_fake(function, examples, arch, folder, **options):
    with FakeTensorMode():
        inputs = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in examples]
    fast = fxmlir.compile(function, inputs, arch=arch, dump_dir=folder, strict=True, **options)
    report = fast.meta["fxmlir_report"]
    assert (len(report.calls), report.native) == (1, ())
    return lambda extension: "".join(p.read_text() for p in folder.glob(f"*/*.{extension}"))


def compile_pattern(name, arch, folder, **options):
    with torch.device("meta"):
        function, examples = PATTERNS[name](2048, torch.bfloat16)
    # Exported on meta tensors: indexing a fake CUDA tensor needs a driver.
    fast = fxmlir.compile(
        function, examples, target="cuda", arch=arch, dump_dir=folder, strict=True, **options
    )
    assert len(fast.meta["fxmlir_report"].calls) == 1
    return lambda extension: "".join(p.read_text() for p in folder.glob(f"*/*.{extension}"))


@pytest.mark.parametrize("name", PATTERNS)
def test_sm90_code_is_vectorised_exact_and_unspilled(name, tmp_path):
    ptx = compile_pattern(name, "sm_90", tmp_path)("ptx")
    assert re.search(r"ld\.global[.\w:]*\.v4\.b32", ptx)
    assert not re.search(r"div\.(full|approx)|\batom\.|\bred\.", ptx)
    assert not re.search(r"\b(add|sub|mul|div|sqrt|cvt)(\.\w+)*\.ftz", ptx)
    for cubin in tmp_path.glob("*/*.cubin"):
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", cubin], text=True)
        assert "STACK:0 " in usage
        assert "LOCAL:0 " in usage


@pytest.mark.parametrize("name", ["add_layer_norm", "gelu_bias_grad", "swiglu_fp8_per_token"])
def test_code_for_amd_is_vectorised_and_unspilled(name, tmp_path):
    assembly = compile_pattern(name, "gfx942", tmp_path)("amdgcn")
    assert re.search("(global|buffer)_load_dwordx4", assembly)
    assert ".vgpr_spill_count: 0" in assembly


def test_float8_is_vectorised_on_a_chip_that_lacks_it(tmp_path):
    ptx = compile_pattern("swiglu_fp8_per_token", "sm_80", tmp_path)("ptx")
    assert re.search(r"st\.global[.\w:]*\.v[24]\.b32", ptx)
    assert "e4m3" not in ptx


@pytest.mark.parametrize("shape", [(64, 128), (33, 65), (8, 2048), (2048, 8), (16, 16, 64)])
def test_nested_sums_keep_a_block_spread_over_its_threads(shape, tmp_path):
    """Were every thread to hold the whole block, it would have an addition for each element."""

    def f(x):
        while x.dim():
            x = x.norm(dim=-1)
        return x

    ptx = compile_fake(f, [torch.empty(shape)], "sm_90", tmp_path)("ptx")
    assert ptx.count("add.rn.f32") <= 300


def test_scratch_that_the_launcher_does_not_pass_is_refused(monkeypatch):
    compile_ = triton.compile

    def wanting_scratch(*args):
        compiled = compile_(*args)
        compiled.metadata = compiled.metadata._replace(global_scratch_size=128)
        return compiled

    monkeypatch.setattr(triton, "compile", wanting_scratch)
    with pytest.raises(fxmlir.CompileError, match="global_scratch_size of 128"):
        fxmlir.compile(lambda x: x + 128.5, (torch.ones(3),), target="simulate", strict=True)


def test_fake_cuda_graph_dumps_every_stage(tmp_path):
    read = compile_fake(
        lambda x: x / x.sum(-1, keepdim=True), [torch.empty(8, 512)], "sm_90", tmp_path
    )
    assert "device.divide_by_shared" in read("py")
    assert "tt.func" in read("ttir")
    assert "define" in read("llir")
    assert "div.rn.f32" in read("ptx")


def test_only_fast_numerics_contract_and_approximate(tmp_path):
    def f(a, b):
        return (a * b + a) / b

    examples = [torch.empty(4096)] * 2
    exact = compile_fake(f, examples, "sm_90", tmp_path / "eager")("ptx")
    fast = compile_fake(f, examples, "sm_90", tmp_path / "fast", numerics="fast")("ptx")
    assert "fma.rn" not in exact
    assert "fma.rn" in fast
    assert "div.full" in fast


@pytest.mark.parametrize(
    ("shape", "dim"), [((1, 37), 1), ((19, 1001), 1), ((2, 5, 12), (1, 2)), ((300, 45), 0)]
)
def test_no_sum_leaves_its_order_to_the_layout(shape, dim, tmp_path):
    """Triton lays blocks out by their alignment, which the number of rows can change."""
    read = compile_fake(lambda x: x.sum(dim), [torch.empty(shape)], "sm_90", tmp_path)
    reductions = r'"tt.reduce".*?axis = (\d+).*?\}\) : \(tensor<([\dx]+)xf32'
    found = re.findall(reductions, read("ttir"), re.DOTALL)
    assert {sizes.split("x")[int(axis)] for axis, sizes in found} - {"1"} == {"2"}


@pytest.mark.parametrize(
    "arguments", [(1, 2, 1 << 14, 1), (1, 2, 1 << 14, 4), (1, 1, 4, 2), (0, 0, 2, 1), (2, 2, 1, 1)]
)
def test_the_gpus_tree_has_the_order_of_its_emulation(arguments):
    helpers = ("_kept", "_volume", "_levels", "_long_axis", "_halved")
    names = {name: getattr(device, name).fn for name in helpers} | {"tl": tl}

    def add_pairs(x, axis):
        return internals.from_array(internals.to_array(x).sum(axis), x.dtype)

    level = {**names, "tl": SimpleNamespace(sum=add_pairs)}
    names["_level"] = FunctionType(device._level.fn.__code__, level)
    results = []

    def kernel():
        x = internals.from_array(torch.randn(4, 16, 8).numpy(), tl.float32)
        for tree in (FunctionType(device.tree.fn.__code__, names), emulation.tree):
            results.append(internals.to_array(tree(x, "sum", *arguments)).tolist())

    internals.interpret(kernel, 1, {})
    assert results[0] == results[1]


def test_a_cast_out_of_range_is_not_poison(tmp_path):
    def f(x, y):
        return x.int(), x.long(), y.int(), y.long(), x.sum().short(), x.half().byte()

    read = compile_fake(f, [torch.empty(8), torch.empty(8).double()], "sm_90", tmp_path)
    assert "fptosi" not in read("llir")
    assert len(set(re.findall(r"cvt\.rzi\.s\d+\.f\d+", read("ptx")))) == 4


def test_sizes_that_divide_the_tile_need_no_mask(tmp_path):
    listing = compile_fake(lambda x: x.softmax(-1), [torch.empty(64, 4096)], "sm_90", tmp_path)
    assert "mask" not in listing("py")


@pytest.mark.parametrize(("rows", "wide"), [(2**18, False), (2**19 + 1, True)])
def test_offsets_are_64_bit_only_past_two_to_the_31(rows, wide, tmp_path):
    examples = [torch.empty(rows, 4096, device="meta")]
    read = compile_fake(lambda x: x * x.sum(-1, keepdim=True), examples, "sm_90", tmp_path)
    assert ("tl.program_id(0).to(tl.int64)" in read("py")) == wide
    assert ("xi64>" in read("ttir")) == wide
    assert "%ctaid.y" not in read("ptx")  # only the x axis of a grid goes past 65,535


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_target_without_a_gpu_says_so():
    with pytest.raises(fxmlir.CompileError, match="needs a GPU"):
        fxmlir.compile(lambda x: x + 1, (torch.ones(3),), target="cuda")
