"""`register_pattern` and `register_pass`."""

import logging
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, native_ops, report_of
from torch.export import Dim, export
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fxmlir
from fxmlir.api import as_module
from fxmlir.diagnosis import verify
from fxmlir.dialects.core.bindings import ir
from fxmlir.passes import manager
from fxmlir.pipeline import registry
from fxmlir.tools import opt

randn = torch.randn
EXAMPLES = Path(__file__).parents[2] / "examples"
FUSION = "mlir_elementwise_fusion"
ROWS = {0: Dim("rows")}


@pytest.fixture(autouse=True)
def forget_registrations():
    known = dict(registry.TRANSFORMS), dict(manager.PASSES)
    yield
    for table, before in zip((registry.TRANSFORMS, manager.PASSES), known, strict=True):
        table.clear()
        table.update(before)


@torch.library.custom_op("extensions::add_norm", mutates_args=())
def add_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    return add_then_norm(x, residual, weight, eps)


add_norm.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty_like(x)))


def add_then_norm(x, residual, weight, eps):
    total = x + residual
    wide = total.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return total, weight * normed.to(x.dtype)


def register_add_norm(replacement=add_norm):
    example = randn(2, 8), randn(2, 8), randn(8), 1e-5
    return fxmlir.register_pattern(add_then_norm, replacement, example)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = torch.nn.ModuleList([LlamaRMSNorm(24, 1e-6), LlamaRMSNorm(24, 0.5)])

    def forward(self, x, residual):
        for norm in self.norms:
            residual = residual + x.sin()
            x = norm(residual)
        return x.cos() + residual


def applied(name, function, *inputs, dynamic_shapes=None, **keys):
    """The fused module and the number of matches, once it has given eager's answer."""
    module = function if isinstance(function, torch.nn.Module) else as_module(function)
    exported = export(module, tuple(x.clone() for x in inputs), dynamic_shapes=dynamic_shapes)
    keys = {"strict": True, **keys}
    fused, infos = fxmlir.Pipeline({"transforms": {name: keys, FUSION: keys}}).run(exported)
    assert infos[FUSION].num_matches
    with torch.no_grad():
        assert_same(fused(*[x.clone() for x in inputs]), function(*[x.clone() for x in inputs]))
    return fused, infos[name].num_matches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pattern_matches_at_other_sizes_dtypes_and_numbers(dtype):
    model, inputs = Layers().to(dtype), tuple(randn(2, 3, 5, 24, dtype=dtype))
    fast, count = applied(register_add_norm(), model, *inputs, dynamic_shapes=(ROWS, ROWS))
    assert (count, native_ops(fast)) == (2, ["extensions.add_norm.default"] * 2)
    for rows in (1, 7):
        inputs = randn(2, rows, 5, 24, dtype=dtype)
        assert_same(fast(*inputs), model(*inputs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pattern_under_torch_compile(dynamic, caplog):
    model, inputs = Layers().bfloat16(), tuple(randn(2, 3, 5, 24).bfloat16())
    options = {"transforms": {register_add_norm(): {}}, "strict": True}
    torch.compiler.reset()
    for x in inputs * dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    fast = torch.compile(model, backend="fxmlir", options=options)
    with torch.no_grad(), caplog.at_level(logging.DEBUG, "fxmlir"):
        assert_same(fast(*inputs), model(*inputs))
    (report,) = (record.report for record in caplog.records if hasattr(record, "report"))
    assert [entry.op for entry in report.native] == ["extensions.add_norm.default"] * 2


def test_verify_checks_a_pattern():
    inputs, name = tuple(randn(2, 3, 24)), register_add_norm()
    fused, _ = applied(name, Layers(), *inputs, dynamic_shapes=(ROWS, ROWS), verify=True)
    checks = [module for module in fused.modules() if isinstance(module, verify.Check)]
    assert "2 x the pattern add_then_norm  exact" in verify.summary(checks)
    register_add_norm(lambda x, residual, weight, eps: add_norm(x, residual, weight, 2 * eps))
    fast = fxmlir.compile(Layers(), inputs, transforms={name: {}}, verify=True, strict=True)
    with pytest.raises(
        fxmlir.CompileError, match=r"modeling_llama.*pattern add_then_norm diverges"
    ):
        fast(*inputs)


def gated(x, y):
    return x.sigmoid() * (y * 2).exp()


def shares_a_part(x, y):
    return (part := x.sigmoid()) * (y * 2).exp(), part


def writes_between(x, y):
    part = x.sigmoid()
    x.add_(1)
    return part * (y * 2).exp()


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, y: gated(x, y) + gated(y, y), 2),
        (lambda x, y: (y * 2).exp() * x.sigmoid(), 1),
        (lambda x, y: gated(gated(x, y), y), 2),
        (lambda x, y: torch.cond(x.sum() > 0, gated, lambda a, b: gated(b, a), (x, y)), 2),
        (lambda x, y: x.sigmoid() * (y * 3).exp(), 0),
        (lambda x, y: x.sigmoid().half() * (y * 2).exp(), 0),
        (shares_a_part, 0),
        (writes_between, 0),
    ],
)
def test_where_a_pattern_fires(function, count):
    name = fxmlir.register_pattern(
        gated, lambda x, y: y.exp().square() * x.sigmoid(), [randn(2)] * 2
    )
    assert applied(name, function, *randn(2, 3, 4))[1] == count


def test_sizes_in_a_pattern_follow_the_graph():
    def halves(x):
        return x.view(x.shape[0], 2, x.shape[1] // 2).sum(1)

    name = fxmlir.register_pattern(halves, lambda x: torch.add(*x.chunk(2, 1)), [randn(3, 4)])
    fused, count = applied(name, lambda x: halves(x.sin()), randn(5, 12), dynamic_shapes=[ROWS])
    assert count == 1
    assert_same(fused(x := randn(9, 12)), halves(x.sin()))
    assert applied(name, lambda x: x.view(5, 3, 4).sum(1), randn(5, 12))[1] == 0


def test_a_replacement_that_branches_on_a_dynamic_size_is_not_applied(caplog):
    def if_short(x, y):
        return gated(x, y) if len(x) < 5 else x + y

    name, inputs = fxmlir.register_pattern(gated, if_short, [randn(2)] * 2), randn(2, 3, 4)
    assert applied(name, gated, *inputs)[1] == 1
    with caplog.at_level(logging.DEBUG, "fxmlir"):
        assert applied(name, gated, *inputs, dynamic_shapes=(ROWS, ROWS))[1] == 0
    assert "gated is not applied at 'mul_1': replacement cannot be traced" in caplog.text


def test_a_replacements_results_get_the_old_strides_and_their_own_storage():
    name = fxmlir.register_pattern(lambda x: x.neg().neg(), lambda x: x, [randn(2)], name="twice")
    assert applied(name, lambda x: (x.neg().neg().mul_(2), x), randn(3, 4))[1] == 1
    fxmlir.register_pattern(
        lambda x: x.neg().neg(), lambda x: x.contiguous(), [randn(2)], name=name
    )
    assert applied(name, lambda x: x.sin().t().neg().neg(), randn(3, 4))[1] == 1


WEIGHT = randn(2)


@pytest.mark.parametrize(
    ("search", "replacement", "message"),
    [
        (lambda x, n: x * n, lambda x, n: (x * n).double(), "replacement gives float64.* where"),
        (lambda x, n: x * n, lambda x, n: (x, x * n), r"gives 2 result\(s\) where search gives 1"),
        (lambda x, n: x * n, lambda x, n: x.mul_(n), "replacement writes to an input"),
        (lambda x, n: x * n, lambda x: x, "replacement cannot be traced: .*positional argument"),
        (lambda x, n: x * n, lambda x, n: n, "must return a tensor"),
        (lambda x, n: x * n * WEIGHT, torch.mul, "search (cannot be traced|holds a tensor)"),
        (lambda x, n: F.dropout(x * n), torch.mul, "may not write or draw random numbers"),
        (lambda x, n: x * (1 / n), torch.div, "input at position 1"),
        (lambda x, n: x.view(-1), torch.mul, "a view of, an input"),
    ],
)
def test_a_bad_pattern_is_refused_at_once(search, replacement, message):
    with pytest.raises(ValueError, match=f"(?s)the pattern 'bad': .*{message}"):
        fxmlir.register_pattern(search, replacement, (randn(2), 3.0), name="bad")
    assert "bad" not in registry.TRANSFORMS


def test_bad_arguments():
    with pytest.raises(TypeError, match="a tuple of tensors and numbers"):
        fxmlir.register_pattern(gated, gated, randn(2))
    with pytest.raises(TypeError, match="give name="):
        fxmlir.register_pattern(lambda x: -x, torch.neg, [randn(2)])
    with pytest.raises(TypeError, match=r"write @fxmlir\.register_pass"):
        fxmlir.register_pass(gated)
    for name, message in (("fuse", "fxmlir's passes"), (FUSION, "fxmlir's"), ("../x", "a flag")):
        with pytest.raises(ValueError, match=message):
            fxmlir.register_pass(name)


def test_the_pattern_example(capsys):
    fast = runpy.run_path(str(EXAMPLES / "my_pattern.py"))["fast"]
    assert native_ops(fast).count("example.add_rms_norm.default") == 2
    assert "matches eager" in capsys.readouterr().out


def test_the_pass_example_in_a_pipeline_the_dumps_and_fxmlir_opt(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FXMLIR_DUMP_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)  # so that what `--import` adds is taken back
    fast = runpy.run_path(example := str(EXAMPLES / "my_pass.py"), run_name="__main__")["fast"]
    assert report_of(fast).calls[0].ops == ("aten.silu.default", "aten.mul.Tensor")
    (dump,) = tmp_path.glob("graph-000/*-form-silu.mlir")
    assert "aten.silu" in dump.read_text()
    del manager.PASSES["form-silu"]
    capsys.readouterr()
    opt.main([str(dump.with_name("00-import.mlir")), "--form-silu", "--import", example])
    printed = capsys.readouterr().out
    assert "aten.silu" in printed and "aten.sigmoid" not in printed
    opt.main(["--import", example, "--list-passes"])
    assert "turn x * sigmoid(x) into silu(x)" in capsys.readouterr().out


def for_each(op_name, action):
    @fxmlir.register_pass("mine")
    def mine(module):
        for function in module.regions[0].blocks[0]:
            for op in [op for op in function.regions[0].blocks[0] if op.name == op_name]:
                with ir.InsertionPoint(op):
                    if (value := action(op)) is not None:
                        op.result.replace_all_uses_with(value)

    return "mine"


def create(name, op, *operands):
    return ir.Operation.create(name, [op.result.type], operands).result


def cube(op):
    square = create("aten.mul.Tensor", op, *[op.operands[0]] * 2)
    return create("aten.mul.Tensor", op, square, op.operands[0])


@pytest.mark.parametrize("keys", [{}, {"bypass_ops": ["mul"]}, {"verify": True}])
def test_a_pass_may_make_several_ops(keys):
    def f(x):
        return x.sin().pow(3).add_(1).pow(3)

    name = for_each("aten.pow.Tensor_Scalar", cube)
    fused, count = applied(name, f, randn(3, 4), dynamic_shapes=[ROWS], **keys)
    ops = [*native_ops(fused), *(op for call in report_of(fused).calls for op in call.ops)]
    assert count == 2 and "aten.pow.Tensor_Scalar" not in ops


def test_a_pass_may_only_remove_ops():
    name = for_each("aten.abs.default", lambda op: op.operands[0])
    fused, count = applied(name, lambda x: x.exp().abs(), randn(4))
    assert (count, report_of(fused).calls[0].ops) == (1, ("aten.exp.default",))


def test_a_new_view_is_known_to_alias():
    def f(x):
        y = x.sin()
        z = y.t()
        y.add_(1)
        return z * 2

    name = for_each("aten.t.default", lambda op: create("aten.numpy_T.default", op, *op.operands))
    assert applied(name, f, randn(3, 4))[1] == 1


def test_a_changed_attribute_reaches_a_native_op_and_verify():
    def approximate(op):
        op.attributes["approximate"] = ir.StringAttr.get("tanh")

    x, changes = randn(64), {for_each("aten.gelu.default", approximate): {}}
    keys = {"transforms": changes, "strict": True}
    fast = fxmlir.compile(lambda x: F.gelu(x) * 2, (x,), bypass_ops=["gelu"], **keys)
    assert report_of(fast).calls
    assert_same(fast(x), F.gelu(x, approximate="tanh") * 2, exact=True)
    with pytest.raises(fxmlir.CompileError, match="the rewrite mine diverges"):
        fxmlir.compile(lambda x: F.gelu(x) * 2, (x,), verify=True, **keys)(x)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda op: 1 / 0, "the pass 'mine' failed: ZeroDivisionError"),
        (lambda op: create("aten.sine.default", op, *op.operands), "is not registered with torch"),
        (lambda op: create("aten.sin_.default", op, *op.operands), "writes to an operand"),
        (lambda op: op.operands[0], "in the place of a tensor"),
    ],
)
def test_a_bad_pass_is_an_error(action, message, tmp_path):
    changes = {for_each("aten.sin.default", action): {}}
    with pytest.raises(fxmlir.CompileError, match=message):
        fxmlir.compile(
            lambda x: x.sin() * 2, (torch.arange(3),), transforms=changes, dump_dir=tmp_path
        )
