"""The launcher for AMD's GPUs, on a stand-in for HIP."""

from types import SimpleNamespace

import pytest
import torch
from accuracy import codes, randn
from harness import assert_same, build, report_of
from stand_in import hip
from torch.export import Dim

from fxmlir import machine, targets
from fxmlir.dialects.core.target import CUDA
from fxmlir.runtime.kernel import kernels, memory
from fxmlir.runtime.kernel.launches import SingleLaunch

HOST = torch.device("cpu")


@pytest.fixture
def library(monkeypatch):
    return hip.install(monkeypatch)


def launch(function, inputs, arch, sizes, **options):
    """The result of the function's one kernel, and the warps of each of its phases."""
    (call,) = report_of(build(function, inputs, "interpret", **options)).calls
    program = targets.build(kernels.named(call.kernel).text, CUDA.with_arch(arch), (), sizes)
    made = program.interface.buffers[len(inputs) :]
    buffers = [*inputs, *(memory.allocator(type_, sizes, HOST)() for type_ in made)]
    single = SingleLaunch(program.interface, program.bind(sizes, HOST), sizes, HOST)
    assert single.execute(buffers) == ()
    code, _ = program.compile(program.variant(sizes))
    return buffers[len(inputs)], [phase.warps for phase in code.phases]


@pytest.mark.parametrize(("arch", "warp_size"), [("gfx942", 64), ("gfx1100", 32)])
def test_each_phase_has_the_threads_of_its_target(arch, warp_size, library):
    x = randn(3, 20_000)
    options = {"dynamic_shapes": ({0: Dim("rows")},)}
    result, warps = launch(lambda x: x.softmax(-1), (x,), arch, {"s0": 3}, **options)
    assert_same(result, x.softmax(-1))
    assert len(warps) == 2
    assert [each.threads for each in library.launches] == [warp_size * n for n in warps]
    assert {each.stream for each in library.launches} == {hip.STREAM}


def test_a_product_gets_its_shared_memory(library):
    inputs = codes(20, 128), codes(128, 24)
    result, _ = launch(lambda a, b: torch._int_mm(a, b), inputs, "gfx942", {}, products="fused")
    assert torch.equal(result, torch._int_mm(*inputs))
    assert "v_mfma" in library.modules[-1].assembly
    assert library.launches[0].shared_bytes > 0


def test_a_launch_that_fails_raises_hips_error(library):
    library.refuses_launches = True
    with pytest.raises(RuntimeError, match="HIP error: invalid argument"):
        launch(lambda x: x + 1, (randn(8),), "gfx942", {})


def test_the_target_is_the_devices_own(monkeypatch):
    properties = SimpleNamespace(gcnArchName="gfx90a:sramecc+:xnack-")
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(machine, "gpu_arch", machine.gpu_arch.__wrapped__)
    target = machine.actual(CUDA, torch.device("cuda:0"))
    assert (target.arch, target.warp_size) == ("gfx90a", 64)
