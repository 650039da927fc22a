"""Import and export, and that `fuse` trusts the graph's metadata and propagates nothing."""

import copy
import types

import pytest
import torch
from harness import assert_same
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import fxmlir
from fxmlir.api import as_module
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import program
from fxmlir.frontend import exporter, importer
from fxmlir.frontend.copies import with_graph
from fxmlir.passes import manager

fake_calls = []


@torch.library.custom_op("fxmlir_tests::attention", mutates_args=())
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q @ k.mT).softmax(-1) @ v


@attention.register_fake
def _(q, k, v):
    fake_calls.append(q.shape)
    return torch.empty_like(q)


@torch.library.custom_op("fxmlir_tests::packed_attention", mutates_args=())
def packed_attention(qkv: torch.Tensor) -> torch.Tensor:
    return attention(*qkv.chunk(3, -1))


@torch.library.custom_op("math::bump", mutates_args=["x"])  # its namespace is an MLIR dialect's too
def bump(x: torch.Tensor, label: str) -> None:
    x += 1


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("steps", torch.zeros(4))
        self.constant = torch.arange(4.0)

    def forward(self, pair, *, options):
        x, y = pair
        bump(self.steps, 'a "label"\n')
        top = self.linear(x).topk(2)
        with torch.no_grad():
            z = torch.cond(x.sum() > 0, lambda v: v + 1, lambda v: v - 1, (y,))
        count = x.gt(0).sum().item()
        torch._check(count >= 0)
        spectrum = torch.fft.fft(x + self.constant) * 1j
        sizes = torch.zeros(count), x.shape[0] * 2
        return {
            "top": top.values,
            "rest": [z * options["scale"], spectrum, None, 3, *sizes, y.to(torch.uint16)],
        }


def everything():
    args, kwargs = (
        ((torch.randn(3, 4), torch.rand(3, 4)),),
        {"options": {"scale": torch.tensor(2.0)}},
    )
    rows = {0: Dim("rows")}
    shapes = {"pair": (rows, rows), "options": {"scale": None}}
    return export(Everything(), args, kwargs, dynamic_shapes=shapes).module(), args, kwargs


def test_round_trip_changes_nothing():
    original, args, kwargs = everything()
    with ir_context():
        module = importer.import_graph(original, program.Settings())
        text = ops.to_text(module.operation, locations=True)
        assert ops.to_text(ir.Module.parse(text).operation, locations=True) == text
        manager.run(module.operation, ["strip-debuginfo"])  # identity does not rest on locations
        exported = exporter.export_graph(program.graphs(module.operation)[0], original.graph)
        back = with_graph(original, exported.graph, {})
    assert back.code == original.code
    copies = {node.name: node for node in back.graph.nodes}
    assert len(copies) == len(original.graph.nodes)
    for before in original.graph.nodes:
        after = copies[before.name]
        assert after.meta is not before.meta
        changed = [key for key, value in before.meta.items() if after.meta[key] is not value]
        assert not changed, before
    assert_same(back(*args, **kwargs), original(*args, **kwargs))


def test_fuse_keeps_the_convention_the_attributes_and_the_input():
    original, args, kwargs = everything()
    original.note = {"kept": True}
    original.identity = types.MethodType(lambda self: self, original)
    codes = [m.code for m in original.modules() if isinstance(m, torch.fx.GraphModule)]
    fused, info = fxmlir.fuse(original, strict=True)
    assert info.num_matches >= 4
    assert codes == [m.code for m in original.modules() if isinstance(m, torch.fx.GraphModule)]
    assert fused.linear.weight is original.linear.weight
    assert fused.note is original.note
    assert fused.identity() is fused
    assert fused.state_dict().keys() == original.state_dict().keys()
    args = ((torch.randn(5, 4), torch.rand(5, 4)),)
    assert_same(fused(*args, **kwargs), original(*args, **kwargs))
    assert original.steps.tolist() == [2] * 4


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(2048, 6144, bias=False)

    def forward(self, x):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        mixed = attention(*self.qkv(normed).chunk(3, -1))
        return x + mixed.reshape(x.shape[0], 16, 128).tanh().flatten(1)


def test_packed_qkv_is_fused_without_propagating_shapes():
    module, x = Attention().requires_grad_(False), torch.randn(5, 2048)
    graph_module = export(module, (x,), dynamic_shapes=({0: Dim("tokens")},)).module()
    graph = graph_module.graph
    (linear,) = graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.fxmlir_tests.attention.default)
    node.args = (linear, linear, linear)  # the op that expects this arrives a stage later
    for each in graph.nodes:
        each.meta["_private"] = each.name
    graph_module.recompile()
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        FakeTensorProp(
            copy.deepcopy(graph_module), FakeTensorMode(allow_non_fake_inputs=True)
        ).propagate(x)

    fake_calls.clear()
    fused, info = fxmlir.fuse(graph_module, strict=True)
    assert fake_calls == []
    assert (info.num_matches, info.is_clean, info.has_valid_shapes) == (2, False, False)
    originals = {each.name: each for each in graph.nodes}
    for each in fused.graph.nodes:
        assert each.meta["_private"] == each.name
        assert each.meta.get("val") is originals[each.name].meta.get("val")
    assert isinstance(fused.graph.output_node().args[0][0].meta["val"].shape[0], torch.SymInt)

    (node,) = fused.graph.find_nodes(op="call_function", target=node.target)
    node.target, node.args = torch.ops.fxmlir_tests.packed_attention.default, node.args[:1]
    fused.recompile()
    x = torch.randn(7, 2048)
    torch.testing.assert_close(fused(x), module(x))


def test_op_whose_types_disagree_stays_native():
    graph_module = make_fx(lambda x, y: (x.view(4, 2) + y).relu(), tracing_mode="fake")(
        torch.ones(8), torch.ones(2)
    )
    x, y = graph_module.graph.find_nodes(op="placeholder")
    x.meta["val"], y.meta["val"] = (x.meta["val"].new_empty(n) for n in (24, 3))
    fused, info = fxmlir.fuse(graph_module, strict=True)
    assert [call.nodes for call in info.report.calls] == [("relu",)]
    assert "cannot broadcast [4, 2] with [3]" in info.report.native[0].reason
    assert fused(torch.ones(8), torch.ones(2)).tolist() == [[2, 2]] * 4


def test_python_callables_are_barriers():
    def scale_in_place(x):
        x.mul_(10)

    graph_module = make_fx(lambda x: (x + 1) * (x + 1).sin(), tracing_mode="fake")(torch.ones(3))
    x, first = list(graph_module.graph.nodes)[:2]
    with graph_module.graph.inserting_after(first):
        graph_module.graph.call_function(scale_in_place, (x,))
    graph_module.recompile()
    fused, info = fxmlir.fuse(graph_module, strict=True)
    assert info.num_matches == 2
    assert_same(fused(torch.ones(3)), graph_module(torch.ones(3)))


def test_intermediates_between_kernels_get_symbolic_values():
    def f(x):
        return (x - x.mean(0)).softmax(1)

    traced = make_fx(f, tracing_mode="symbolic")(torch.randn(40, 50))
    fused, _ = fxmlir.fuse(traced, strict=True)
    values = [n.meta["val"] for n in fused.graph.nodes if n.op == "call_function"]
    assert len(values) == 2
    assert all(isinstance(value.shape[1], torch.SymInt) for value in values)
    x = torch.randn(3, 9)
    assert_same(fused(x), f(x))


def test_users_text_stays_text(tmp_path):
    traced = make_fx(lambda x: x.exp() * 2, tracing_mode="fake")(torch.ones(3))
    for node in traced.graph.nodes:
        node.meta["stack_trace"] = 'File "a\'""" \r\x0cimport os; é\\.py", line 7, in f\n  x'
    fused, _ = fxmlir.fuse(traced, target="interpret", strict=True, dump_dir=tmp_path)
    assert_same(fused(torch.ones(3)), traced(torch.ones(3)))
    lines = next(tmp_path.glob("*/*.py")).read_text().splitlines()
    assert [line.lstrip()[0] for line in lines if "import os" in line] == ["#"]


def test_a_tensor_that_is_set_to_another_sees_its_writes():
    def f(x):
        y, z = x * 2, x + 1
        y.set_(z)
        z.add_(1)
        return y * 3

    fused, info = fxmlir.fuse(make_fx(f)(torch.ones(4)), strict=True)
    assert info.num_matches and fused(torch.ones(4)).tolist() == [9] * 4


@pytest.mark.parametrize("verify", [False, True])
def test_a_sliced_example_with_dynamic_sizes_is_fused(verify):
    def f(x):
        return (x * 2).softmax(-1), x.T[1:] + 1

    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    example = (torch.randn(6, 20)[:, :7],)
    fast = fxmlir.compile(f, example, dynamic_shapes=shapes, strict=True, verify=verify)
    assert not fast.meta["fxmlir_report"].native
    for x in (*example, torch.randn(9, 50)[1:, :11], torch.randn(5, 9)[:, 1:].detach()):
        torch.testing.assert_close(fast(x), f(x))


def test_an_example_that_is_a_view_does_not_demand_views():
    shapes, x = ({0: Dim.DYNAMIC},), torch.randn(9, 4)
    fast = fxmlir.compile(lambda x: x.exp() * 2, (x[:5],), dynamic_shapes=shapes, strict=True)
    torch.testing.assert_close(fast(x), x.exp() * 2)


@pytest.mark.parametrize(
    "view",
    [
        torch.cartesian_prod,
        torch.ops.aten.conj_physical,
        torch.Tensor.to_dense,
        lambda x: torch.einsum("i->i", x),
    ],
)
def test_views_that_no_schema_declares_survive_a_saved_program(view, tmp_path):
    """Loading gives every fake tensor a storage of its own."""

    def f(x):
        y = x * 2
        alias = view(y)
        y.add_(1)
        return alias * 3

    x = torch.randn(8)
    torch.export.save(torch.export.export(as_module(f), (x,)), tmp_path / "f.pt2")
    fast, info = fxmlir.fuse(torch.export.load(tmp_path / "f.pt2"), strict=True)
    assert info.num_matches
    assert torch.equal(fast(x), f(x))
