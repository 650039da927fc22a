"""Each benchmark pattern is one kernel or a few, and gives eager's answer."""

import pytest
import torch
from harness import (
    assert_same,
    build,
    compare,
    device_of,
    duplicate,
    eager,
    host_steps,
    on_every_target,
    report_of,
)
from torch.utils._pytree import tree_map_only

import fxmlir
from fxmlir.tools.bench import more_patterns
from fxmlir.tools.bench.patterns import DTYPES, PATTERNS

QUANTISING = ("swiglu_fp8_per_token", "rms_norm_int8_per_group")


def assert_codes_agree(got, want):
    """A last-bit difference in a sum or an `exp` can tip a value over a rounding boundary."""
    gap = (got.view(torch.int8).int() - want.view(torch.int8).int()).abs()
    assert gap.max() <= 1
    assert gap.count_nonzero() <= gap.numel() // 1000


@on_every_target
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PATTERNS)
def test_is_one_kernel_with_eagers_answer(name, dtype, target):
    torch.manual_seed(0)
    function, inputs = PATTERNS[name](3, dtype)
    fast = build(function, inputs, target, kernels=1)
    if name in QUANTISING:
        inputs = duplicate(inputs, device_of(target))
        (codes, scale), (want_codes, want_scale) = fast(*inputs), eager(function, target)(*inputs)
        assert_codes_agree(codes, want_codes)
        torch.testing.assert_close(scale, want_scale)
    else:
        compare(fast, function, inputs, target)


@pytest.mark.parametrize("rows", [1, 128, 2048])
@pytest.mark.parametrize("name", PATTERNS)
def test_is_one_kernel_at_every_benchmark_size(name, rows):
    with torch.device("meta"):
        function, inputs = PATTERNS[name](rows, torch.bfloat16)
    for target in ("cpu", "auto"):  # each has its own cost of a launch
        report = fxmlir.compile(function, inputs, target=target, strict=True).meta["fxmlir_report"]
        assert (len(report.calls), report.native) == (1, ())


def as_bytes(tree):
    return tree_map_only(
        torch.Tensor, lambda x: x.view(torch.uint8) if x.itemsize == 1 else x, tree
    )


@on_every_target
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", more_patterns.PATTERNS)
def test_more_patterns(name, dtype, target):
    torch.manual_seed(0)
    function, inputs = more_patterns.PATTERNS[name](6, dtype)
    fast = build(function, inputs, target)
    assert len(report_of(fast).calls) <= more_patterns.LAUNCHES[name]
    assert all("C interface does not know" in reason for _, reason in host_steps(fast))
    ours, theirs = (duplicate(inputs, device_of(target)) for _ in range(2))
    assert_same(as_bytes((fast(*ours), ours)), as_bytes((eager(function, target)(*theirs), theirs)))


@pytest.mark.parametrize("name", more_patterns.PATTERNS)
def test_verify_checks_each_of_the_more_patterns(name):
    function, inputs = more_patterns.PATTERNS[name](6, torch.float32)
    fast = build(function, inputs, verify=True)
    fast(*inputs)
    assert all(module.runs for module in fast.children() if hasattr(module, "claim"))
