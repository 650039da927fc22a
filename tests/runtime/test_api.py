"""The public surface: options, errors, and how the compiled module behaves."""

import copy
import io
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from harness import assert_same, build, compare, native_ops, on_every_target, report_of
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim, export
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import fxmlir
from fxmlir import targets
from fxmlir.api import as_module
from fxmlir.backends.llvm import host
from fxmlir.runtime.kernel import memory

randn = torch.randn


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)

    def forward(self, x, *, gain=None):
        y = self.norm(torch.nn.functional.silu(self.linear(x)) + x)
        return y if gain is None else {"y": y * gain}


def test_import_loads_neither_torch_nor_mlir():
    script = "import sys, fxmlir; assert not {'torch', 'torch_mlir'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"numeric": "fast"}, TypeError, "unknown option 'numeric'. Did you mean 'numerics'"),
        ({"target": "gpu"}, ValueError, "target='gpu'.*'cuda'"),
        ({"arch": "h100"}, ValueError, "arch='h100'"),
        ({"bypass_ops": ["aten.sliu"]}, ValueError, "there is no op aten.sliu"),
        ({"bypass_ops": [torch.sin]}, ValueError, "is not an op"),
        ({"bypass_ops": "aten.silu"}, ValueError, "bypass_ops='aten.silu'"),
    ],
)
def test_bad_option(options, error, message):
    with pytest.raises(error, match=message):
        fxmlir.compile(Mlp(), (randn(2, 8),), **options)


def test_bad_arguments_say_what_to_do():
    with pytest.raises(TypeError, match=r"not a Mlp.*fxmlir\.compile"):
        fxmlir.fuse(Mlp())
    with pytest.raises(ValueError, match=r'meta\["val"\].*torch\.export'):
        fxmlir.fuse(torch.fx.symbolic_trace(lambda x: x + 1))
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        fxmlir.compile(Mlp(), randn(2, 8))


@pytest.mark.parametrize(
    "op",
    ["aten.silu", "aten::silu", "silu.default", torch.ops.aten.silu, torch.ops.aten.silu.default],
    ids=repr,
)
def test_bypass_ops(op):
    module, x = Mlp(), randn(2, 8)
    fast = build(module, (x,), native=["linear", "silu"], bypass_ops=[op])
    assert "is in bypass_ops" in str(report_of(fast))
    assert native_ops(fast) == ["aten.linear.default", "aten.silu.default"]
    assert_same(fast(x), module(x))


def test_kernel_that_fails_to_compile(monkeypatch):
    def f(x):
        return ((x * 1.75).tan() + 2).msort() * 2.75

    def refuse_tan(text, *rest, build=targets.build):
        if "fx.tan" in text:
            raise RuntimeError("no tan today")
        return build(text, *rest)

    monkeypatch.setattr(targets, "build", refuse_tan)
    x = randn(7)
    with pytest.raises(fxmlir.CompileError, match="mul, tan, add did not compile: no tan today"):
        fxmlir.compile(f, (x,), strict=True)
    with pytest.warns(UserWarning, match="no tan today") as caught:
        fast = fxmlir.compile(f, (x,))
    assert len(caught) == 1
    assert [op.split(".")[1] for op in native_ops(fast)] == ["mul", "tan", "add", "msort"]
    assert_same(fast(x), f(x))


def test_grad_enabled_works_and_backward_raises():
    module, x = Mlp(), randn(2, 8)
    for fast in (fxmlir.compile(module, (x,)), fxmlir.fuse(export(module, (x,)))[0]):
        with torch.no_grad():
            assert not fast(x).requires_grad
        result = fast(x)
        assert_same(result, module(x))
        with pytest.raises(RuntimeError, match="no backward"):
            result.sum().backward()
        with torch.inference_mode():
            assert_same(fast(x), module(x))


def test_backward_through_a_fused_write_raises():
    fast = build(lambda a, b: a.add_(b * 2), (randn(3), randn(3)))
    with pytest.raises(RuntimeError, match="no backward"):
        fast(randn(3), randn(3, requires_grad=True)).sum().backward()


@torch.no_grad()
def test_keywords_structure_and_shared_parameters():
    module, x, gain = Mlp(), randn(2, 8), randn(8)
    fast = fxmlir.compile(module, (x,), {"gain": gain}, strict=True)
    module.norm.weight.mul_(3)
    assert_same(fast(x, gain=gain)["y"], module(x, gain=gain)["y"])
    fast.norm.bias = module.norm.bias = torch.nn.Parameter(randn(8))
    assert_same(fast(x, gain=gain)["y"], module(x, gain=gain)["y"])
    with pytest.raises(ValueError, match="gain"):
        fast(x)


@torch.no_grad()
def test_compiled_module_stays_an_fx_graph():
    module, x, shapes = Mlp(), randn(2, 8), ({0: Dim("rows")},)
    fast = fxmlir.compile(module, (x,), dynamic_shapes=shapes, strict=True)
    other = randn(5, 8)
    retraced = export(fast, (x,), dynamic_shapes=shapes).module()
    for again in (
        copy.deepcopy(fast),
        retraced,
        torch.compile(fast, backend="eager", fullgraph=True),
    ):
        assert_same(again(other), module(other))
    assert "torch.ops.fxmlir" in retraced.code
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fast(torch.empty(3, 8)).shape == (3, 8)
    assert FakeTensorProp(fast, FakeTensorMode(allow_non_fake_inputs=True)).propagate(
        other
    ).shape == (5, 8)
    with torch.profiler.profile() as profile:
        fast(x)
    assert any(event.name.startswith("fxmlir::kernel_") for event in profile.events())

    output = fast.graph.output_node()
    with fast.graph.inserting_before(output):
        output.args = ((fast.graph.call_function(torch.neg, tuple(output.args[0])),),)
    fast.recompile()
    fast.register_forward_hook(lambda module, args, result: result * 2)
    assert_same(fast(x), module(x) * -2)


def scale_rows(x, w):
    return (x * w).softmax(-1)


@on_every_target
def test_other_strides_give_the_same_answer(target):
    w = randn(6)
    for example in (randn(5, 6), randn(6).expand(5, 6), randn(5, 12)[:, ::2]):
        fast = build(scale_rows, (example, w), target)
        for x in (
            randn(5, 6),
            randn(6, 5).T,
            randn(5, 1).expand(5, 6),
            randn(40)[3:33].view(5, 6),
            example,
        ):
            compare(fast, scale_rows, (x, w), target)


def test_negative_bit_is_resolved():
    x, w = randn(5, 6), randn(6)
    assert_same(build(scale_rows, (x, w))(torch._neg_view(x), w), scale_rows(-x, w))


def test_write_to_an_input_with_other_strides():
    def f(x):
        x.mul_(2)

    compare(build(f, (randn(5, 6),)), f, (randn(6, 10)[:, ::2].T,))


def freed():
    x = randn(5, 6)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: randn(5, 6).double(),
            r"argument 0 is float64\[5, 6\], but the kernel was compiled for float32",
        ),
        (lambda: randn(5, 7), r"argument 0 is float32\[5, 7\]"),
        (lambda: randn(30), r"argument 0 is float32\[30\]"),
        (lambda: randn(5, 6).to_sparse(), "argument 0 is not a plain dense tensor"),
        (freed, "argument 0 has had its storage freed"),
    ],
)
def test_kernel_refuses_what_it_was_not_compiled_for(make, message):
    x, w = randn(5, 6), randn(6)
    fused, _ = fxmlir.fuse(export(as_module(scale_rows), (x, w)), strict=True)
    (kernel,) = (node.target for node in fused.graph.nodes if node.op == "call_function")
    kernel(x, w)
    with pytest.raises(RuntimeError, match=message):
        kernel(make(), w)


def test_input_guards_run_again_on_other_inputs():
    x = randn(4, 4)
    fast = build(lambda x: x @ x + 1, (x,), native=["matmul"])
    fast(x)
    with pytest.raises(AssertionError, match="Guard failed"):
        fast(randn(5, 5))


def test_pool_reuses_only_what_nothing_refers_to():
    x = torch.zeros(1 << 22)
    fast = build(lambda x: x + 1, (x,))
    memory.pool.clear()
    addresses = {fast(x).data_ptr() for _ in range(3)}
    assert addresses == {storage.data_ptr() for storage in memory.pool._storages}
    assert len(addresses) == 1
    holders = [fast(x)[5:], fast(x).numpy(), fast(x).untyped_storage(), fast(x).detach()]
    fast(x + 1), fast(x + 1)
    holders[2] = torch.empty(0).set_(holders[2])
    assert all((holder == 1).all() for holder in holders)


def test_pool_is_bounded():
    pool = memory.Pool(3 << 20)
    first = pool.take(1 << 20, (1 << 18,), (1,), torch.float32).untyped_storage()
    held = [pool.take(1 << 20, (1 << 18,), (1,), torch.float32) for _ in range(5)]
    assert sum(storage.nbytes() for storage in pool._storages) == 3 << 20
    assert len({first.data_ptr(), *(tensor.data_ptr() for tensor in held)}) == 6


def test_calls_from_several_threads():
    fast = build(
        scale_rows, (randn(64, 4096), randn(4096)), dynamic_shapes=({0: Dim("rows")}, None)
    )
    agreed = []

    def work(rows):
        x, w = randn(rows, 4096), randn(4096)
        agreed.extend(torch.allclose(fast(x, w), scale_rows(x, w)) for _ in range(20))

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (1, 70, 70, 90)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 80


def test_without_sleef_or_openmp(monkeypatch):
    """As on a build of torch that exports neither."""
    monkeypatch.setattr(host, "sleef", lambda *_: None)
    monkeypatch.setattr(host, "address", lambda _: None)

    def f(x):
        y = x * 0.371
        return (
            y.sin() + y.erfc() + y.expm1() + y.atan2(x) + y.fmod(0.7) + y.asinh() + y.abs().log1p()
        )

    compare(build(f, (randn(300, 301),)), f, (randn(300, 301),))


def test_compile_takes_an_exported_program():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.randn(3, 4)
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    for args in ((), ((x,),)):
        fast = fxmlir.compile(exported, *args, strict=True)
        assert fast.meta["fxmlir_report"].calls
        torch.testing.assert_close(fast(y := torch.randn(7, 4)), model(y))
    with pytest.raises(TypeError, match="has its sizes already"):
        fxmlir.compile(exported, dynamic_shapes=[None])
    with pytest.raises(TypeError, match="needs example inputs"):
        fxmlir.compile(model)


@pytest.mark.parametrize("layer", [torch.nn.Dropout(), torch.nn.BatchNorm1d(4)])
def test_eval_works_unless_the_graph_trains(layer):
    model, x = torch.nn.Sequential(layer, torch.nn.GELU()), torch.randn(3, 4)
    with pytest.raises(RuntimeError, match=r"call eval\(\) on the model, and then compile"):
        torch.nn.Sequential(fxmlir.compile(model, (x,), strict=True)).eval()
    fast = fxmlir.compile(model.eval(), (x,), strict=True)
    assert fast.eval() is fast and fast.meta["fxmlir_report"].calls
    torch.testing.assert_close(torch.nn.Sequential(fast).eval()(x), model(x))


def test_pickling_names_save():
    fast = fxmlir.compile(lambda x: x.sin() + 1, (torch.randn(3),), strict=True)
    for write in (
        pickle.dumps,
        lambda module: torch.save(torch.nn.Sequential(module), io.BytesIO()),
    ):
        with pytest.raises(TypeError, match=r"fxmlir\.save\(module, file\)"):
            write(fast)


@pytest.mark.parametrize(
    ("option", "hint"),
    [
        ("freezing", "Did you mean 'freeze'"),
        ("triton.cudagraphs", "Did you mean 'cuda_graphs'"),
        ("dynamic", "takes dynamic_shapes"),
        ("epilogue_fusion", "'epilogue_fusion'. The options are"),
        ("device", "'device'. The options are"),
    ],
)
def test_a_hint_is_near_or_absent(option, hint):
    with pytest.raises(TypeError, match=hint):
        fxmlir.compile(torch.sin, (torch.randn(3),), **{option: True})
