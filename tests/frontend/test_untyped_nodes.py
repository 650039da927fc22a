"""Nodes with no `meta["val"]`, as `replace_pattern` leaves them."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same
from torch.export import Dim, export

import fxmlir
from fxmlir.api import as_module

aten = torch.ops.aten
FAKE_CALLS = []


@torch.library.custom_op("untyped::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(lambda x: FAKE_CALLS.append(x) or torch.empty_like(x))


def with_sine_replaced(replacement):
    shapes = [{0: Dim("rows")}]
    module = export(as_module(lambda x: x.cos().sin()), (torch.randn(3, 4),), dynamic_shapes=shapes)
    module = module.module()
    assert torch.fx.replace_pattern(module, lambda x: aten.sin.default(x), replacement)
    return module


def fused(module, **options):
    result, info = fxmlir.fuse(module, strict=True, **options)
    assert info.num_matches
    assert_same(result(x := torch.randn(7, 4)), module(x))
    return info.report


def test_aten_ops_get_their_types_and_are_fused():
    module = with_sine_replaced(
        lambda x: aten.mul.Tensor(aten.exp.default(x), aten.var_mean.correction(x, [0])[1])
    )
    report = fused(module, implicit_fallbacks=False)
    assert not report.native
    assert {"exp", "mul", "var_mean"} <= {op.split(".")[1] for c in report.calls for op in c.ops}
    assert "val" not in module.graph.find_nodes(op="call_function", target=aten.exp.default)[0].meta


def test_python_calls_are_reported_and_their_users_fused():
    module = with_sine_replaced(lambda x: aten.exp.default(F.gelu(torch.tanh(x)).abs() + 1))
    report = fused(module)
    assert [e.op for e in report.native] == ["py.tanh", "py.gelu", "py.call_method", "py.add"]
    assert report.calls[-1].ops == ("aten.exp.default",)
    with pytest.raises(fxmlir.CompileError, match=r"py\.tanh .* would run unfused"):
        fused(module, implicit_fallbacks=False)


def test_a_custom_op_is_not_run_and_is_reported_with_the_remedy():
    FAKE_CALLS.clear()
    module = with_sine_replaced(lambda x: aten.exp.default(torch.ops.untyped.twice.default(x)))
    report = fused(module)
    assert [entry.op for entry in report.native] == ["untyped.twice.default", "aten.exp.default"]
    assert "2 ops left to PyTorch" in str(report) and "requires_shape_prop" in str(report)
    with pytest.raises(fxmlir.CompileError, match=r'untyped\.twice.* has no meta\["val"\]'):
        fused(module, implicit_fallbacks=False)
    assert fused(module, implicit_fallbacks=False, bypass_ops=["untyped.twice", "exp"]).native
    assert not FAKE_CALLS
    keys = {"mlir_elementwise_fusion": {"requires_shape_prop": True, "strict": True}}
    report = fxmlir.Pipeline({"transforms": keys}).run(module)[0].meta["fxmlir_report"]
    assert [entry.op for entry in report.native] == ["untyped.twice.default"]


@pytest.mark.parametrize("op", [aten.nonzero.default, aten.t_.default])
def test_no_type_is_made_up_or_changed(op):
    module = with_sine_replaced(lambda x: op(x))
    assert [entry.op for entry in fused(module).native] == [str(op)]
    (cosine,) = module.graph.find_nodes(op="call_function", target=aten.cos.default)
    assert cosine.meta["val"].shape[1] == 4
