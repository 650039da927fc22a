"""How GPU kernels are chosen, compiled and called, shown in the simulator."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import CUDA, assert_same, build, check, compare, on_every_target, report_of
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim

import fxmlir
from fxmlir.backends.triton import driver, internals
from fxmlir.backends.triton.tuning import CANDIDATES
from fxmlir.diagnosis.cuda_eager import CudaArithmetic
from fxmlir.dialects.core.target import SIMULATE
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.kernel.launches import SingleLaunch
from fxmlir.runtime.kernel.signature import Signature
from fxmlir.tools import cli, opt
from fxmlir.tools.bench.patterns import PATTERNS

randn = torch.randn


@contextlib.contextmanager
def counting(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


def as_fake_cuda(tensors):
    with FakeTensorMode():
        return [
            torch.empty(x.shape, dtype=x.dtype, device="cuda" if x.dim() else "cpu")
            for x in tensors
        ]


def test_it_runs_the_very_ptx_of_a_gpu(tmp_path):
    function, inputs = PATTERNS["vocab_log_softmax"](64, torch.bfloat16)
    fxmlir.compile(function, as_fake_cuda(inputs), arch="sm_90", dump_dir=tmp_path / "gpu")
    build(function, inputs, "simulate", dump_dir=tmp_path / "simulated")
    real, simulated = (
        {path.name: path.read_text() for path in (tmp_path / name).glob("*/*.ptx")}
        for name in ("gpu", "simulated")
    )
    assert len(real) == 2
    assert real == simulated


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
@pytest.mark.parametrize("name", ["add_layer_norm", "qk_norm_rope", "gelu_bias_grad"])
def test_other_chips(name, arch, tmp_path):
    torch.manual_seed(0)
    function, inputs = PATTERNS[name](3, torch.bfloat16)
    fast = build(function, inputs, "simulate", arch=arch, dump_dir=tmp_path)
    assert f".target {arch}" in next(tmp_path.glob("*/*.ptx")).read_text()
    with counting(internals, "compile_for") as compiles:
        compare(fast, function, inputs, "simulate")
    assert not compiles.called


def test_only_ptx_can_be_simulated():
    with pytest.raises(ValueError, match=r"arch='gfx942': .* only NVIDIA"):
        fxmlir.compile(lambda x: x + 1, (randn(3),), target="simulate", arch="gfx942")


def test_an_archive_keeps_its_chip(tmp_path):
    x, shapes = randn(3, 48), ({1: Dim.DYNAMIC},)
    fast = build(lambda x: x / 7, (x,), "simulate", arch="sm_80", dynamic_shapes=shapes)
    fxmlir.save(fast, tmp_path / "model.pt2")
    loaded = fxmlir.load(tmp_path / "model.pt2")
    assert "arch = 'sm_80'" in loaded.code
    assert torch.equal(loaded(x), x * (1 / 7))


@pytest.mark.parametrize("length", [64, 37])
def test_the_first_call_compiles_nothing(length):
    def f(x):
        return (x * length).softmax(-1)

    fast = build(f, (randn(3, length),), "simulate", dynamic_shapes=({1: Dim.DYNAMIC},))
    with counting(internals, "compile_for") as compiles:
        compare(fast, f, (randn(3, length),), "simulate")
    assert not compiles.called
    compare(fast, f, (randn(3, 101 - length),), "simulate")


@pytest.mark.parametrize("layout", ["misaligned", "transposed"])
def test_an_input_that_must_be_copied_is_checked_and_bound_once(layout):
    def f(x):
        return x.mul_(2)

    x = randn(65)[1:].view(8, 8) if layout == "misaligned" else randn(8, 8).T
    fast = build(f, (randn(8, 8),), "simulate")
    with counting(driver.Gpu, "bind") as binds, counting(Signature, "check") as checks:
        counts = []
        for _ in range(4):
            theirs = x.clone()
            torch.testing.assert_close((fast(x), x), (f(theirs), theirs), rtol=0, atol=0)
            counts.append((binds.call_count, checks.call_count))
    assert counts == [(2, 2)] * 4  # once for the native run, which declines it, and once for the op


def beside_a_host_scalar(x, s):
    y = F.relu(x + s) * s
    return y / s, y.div(s, rounding_mode="trunc"), s - y, torch.where(y > s, y, s).amax(-1)


@pytest.mark.parametrize("target", ["simulate", CUDA])
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.int32, torch.uint8], ids=str
)
def test_a_0d_cpu_tensor_goes_into_the_kernel_by_value(dtype, target):
    x, s = randn(5, 64).bfloat16() * 50, torch.tensor(3.3).to(dtype)
    x = x.cuda() if target == "cuda" else x
    examples = (x, s) if target == "cuda" else as_fake_cuda((x, s))
    fast = fxmlir.compile(beside_a_host_scalar, examples, target=target, strict=True)
    assert (len(report_of(fast).calls), report_of(fast).native) == (1, ())
    for value in (3.3, 7.001, 130, 1.7):
        s = torch.tensor([0, value]).to(dtype)[1]
        with CudaArithmetic([s]) if target == "simulate" else contextlib.nullcontext():
            expected = beside_a_host_scalar(x, s)
        assert_same(fast(x, s), expected, exact=True)


def test_what_computes_a_0d_cpu_tensor_stays_on_the_cpu():
    def f(x, s):
        return torch.ones_like(x) * (s / 3)

    x, s = randn(8), torch.tensor(5.0)
    fast = fxmlir.compile(f, (x.to("meta"), s), strict=True)
    assert [call.ops for call in report_of(fast).calls] == [
        ("aten.div.Tensor",),
        ("aten.mul.Tensor",),
    ]
    assert fast(x.to("meta"), s).is_meta
    assert_same(fast(x, s), f(x, s), exact=True)


@pytest.mark.parametrize("target", ["simulate", CUDA])
def test_bfloat16_beyond_the_range_of_float16_is_not_narrowed_early(target):
    x = torch.tensor([torch.inf, 1, -torch.inf, 6e4] * 32).half()
    y = torch.tensor([1e30, 1e30, -1e30, 7e4] * 32).bfloat16()
    check(lambda x, y: (x - y).half(), x, y, target=target, exact=True)


@pytest.mark.parametrize("target", ["simulate", CUDA])
def test_a_sum_over_axes_whose_warps_lie_in_another_order(target):
    check(lambda x: F.layer_norm(x.transpose(2, 0), (2, 32, 33)), randn(33, 32, 2), target=target)


@on_every_target
@pytest.mark.parametrize("shift", [-1, -7, 2])
def test_parts_whose_sizes_are_remainders_of_negative_numbers(shift, target):
    def f(x):
        return x.roll(shift, 0), x.amax(1)

    shapes = ({0: Dim("rows"), 1: Dim("columns")},)
    fast = build(f, (torch.randn(4, 32),), target, kernels=1, dynamic_shapes=shapes)
    for shape in [(4, 32), (5, 600), (2, 3)]:
        compare(fast, f, (torch.randn(shape),), target, exact=True)


def test_every_tile_that_autotuning_tries_gives_the_same_bits():
    x = randn(3001).bfloat16()
    fast = check(lambda x: x * x + 1, x, target="simulate", exact=True)
    kernel = kernels.named(report_of(fast).calls[0].kernel)
    program = kernel.code().program(SIMULATE, frozenset(), {})
    for tuning in CANDIDATES:
        variant, result = dataclasses.replace(program.variant({}), tuning=tuning), x * 0
        launch = program.bind_variant(variant, {}, x.device)
        single = SingleLaunch(program.interface, launch, {}, x.device)
        assert single.execute([x, result]) == ()
        assert torch.equal(result, x * x + 1)


class Scaled(torch.nn.Module):
    def forward(self, x):
        return (x / 3 + 0.1234567).round(decimals=1), x.float().softmax(-1)


def test_verify_holds_a_simulated_kernel_to_the_gpus_arithmetic(tmp_path, capsys):
    torch.export.save(torch.export.export(Scaled(), (randn(9, 70).half(),)), tmp_path / "m.pt2")
    cli.main(["verify", str(tmp_path / "m.pt2"), "--target", "simulate", "--arch", "sm_80"])
    assert "no divergence from eager in 1 kernel call" in capsys.readouterr().out


def test_a_gpus_dump_replays_without_one(tmp_path, capfd):
    examples = as_fake_cuda((randn(5, 64).bfloat16(), torch.tensor(0.0)))
    fxmlir.compile(beside_a_host_scalar, examples, arch="sm_90", dump_dir=tmp_path, strict=True)
    imported, fused = (str(next(tmp_path.glob(f"*/*-{n}.mlir"))) for n in ("import", "fuse"))
    opt.main([imported, "--target=simulate", "--verify-numerics"])
    assert "no divergence from eager in 1 kernel call" in capfd.readouterr().out
    opt.main([fused, "--target=simulate", "--run"])
    simulated = capfd.readouterr().out
    assert "result 3: bfloat16[5]" in simulated
    opt.main([imported, "--target=simulate", "--arch=sm_80", "--run"])
    assert capfd.readouterr().out == simulated
