"""The `torch.compile` back end."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, device_of, on_every_target
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention

from fxmlir import pipeline
from fxmlir.driver import Compilation
from fxmlir.tools.bench import zoo

randn = torch.randn


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """What the pipeline said of each graph that it was given."""
    seen, run = [], pipeline.Pipeline._run

    def record(self, *args):
        result, infos = run(self, *args)
        seen.append(infos)
        return result, infos

    monkeypatch.setattr(pipeline.Pipeline, "_run", record)
    torch.compiler.reset()
    return seen


def compiled(function, dynamic=None, fullgraph=True, **options):
    options = {"strict": True, **options}
    return torch.compile(
        function, backend="fxmlir", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def reports(graphs):
    return [infos["mlir_elementwise_fusion"].report for infos in graphs]


def native(report):
    return {entry.op.split(".")[1] for entry in report.native}


def test_options(graphs):
    x = randn(8)
    assert_same(compiled(lambda x: x.sin().exp() + 1, bypass_ops=["sin"])(x), x.sin().exp() + 1)
    assert [(native(r), len(r.calls)) for r in reports(graphs)] == [({"sin"}, 1)]
    with pytest.raises(Exception, match="Did you mean 'numerics'"):
        compiled(lambda x: x + 1, numeric="fast")(x)


def test_dynamic_shapes_and_numbers(graphs):
    def f(x, shift, scale):
        return (x * scale + shift).softmax(-1)[1:], x.shape[0] * 2

    fast = compiled(f, dynamic=True)
    for rows, columns, shift in ((3, 5, 7), (9, 40, 2), (4, 17, 30)):
        x = randn(rows, columns)
        assert_same(fast(x, shift, 0.5), f(x, shift, 0.5))
    assert [(native(r), len(r.calls)) for r in reports(graphs)] == [(set(), 1)]
    assert_same(fast(x, shift, 0.25), f(x, shift, 0.25))


def test_graph_breaks_and_mutation(graphs):
    def f(x, total):
        total.add_(x.sin())
        return x.cos() * 2 if total.sum() > 0 else x.exp() - total

    fast = compiled(f, fullgraph=False)
    for start in (9.0, -9.0):
        x, ours, theirs = randn(4), torch.full((4,), start), torch.full((4,), start)
        assert_same((fast(x, ours), ours), (f(x, theirs), theirs))
    assert [(native(r), len(r.calls)) for r in reports(graphs)] == [(set(), 1)] * 3


def gradients(model, parameters, *inputs):
    result = model(*inputs).float()
    weights = torch.linspace(-1, 1, result.numel(), device=result.device).view_as(result)
    return result, *torch.autograd.grad((result * weights).sum(), parameters, allow_unused=True)


def in_float64(module, inputs):
    module = copy.deepcopy(module).double()
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    return gradients(module, list(module.parameters()), *wide)


def assert_same_gradients(module, fast, inputs, steps=64, dtype=torch.float32):
    parameters = list(module.requires_grad_().parameters())
    ours, theirs = gradients(fast, parameters, *inputs), gradients(module, parameters, *inputs)
    # A key's bias has no true gradient, only rounding errors, so each is held to the largest.
    scales = theirs[0].abs().max(), max(g.abs().max() for g in theirs[1:] if g is not None)
    for at, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        if want is not None:
            assert got.dtype == want.dtype
            scale = max(want.abs().max(), scales[at > 0] / 100)
            if not (got - want).abs().max() <= steps * torch.finfo(dtype).eps * scale:
                truth = in_float64(module, inputs)[at]  # eager adds some long sums up one by one
                assert (got - truth).abs().max() < (want - truth).abs().max(), at


def test_autocast(graphs):
    module = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
    x = randn(4, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(module)(x).dtype == module(x).dtype
        assert_same_gradients(module, compiled(module), (x,), 2, torch.bfloat16)
    assert all(report.calls and native(report) <= {"addmm", "mm"} for report in reports(graphs))


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm(16), torch.nn.GroupNorm(2, 4)])
def test_a_norm_with_float32_weights_saves_float32_statistics(norm, graphs):
    x = (randn(3, 4, 16) + 100).bfloat16()  # a mean in bfloat16 would be off by up to a quarter
    ours, truth = gradients(compiled(norm), list(norm.parameters()), x), in_float64(norm, [x])
    torch.testing.assert_close(ours[1:], truth[1:], rtol=2**-8, atol=2**-6, check_dtype=False)
    assert [native(report) for report in reports(graphs)] == [set(), set()]


@pytest.mark.parametrize("name", ["llama_eager", "gpt2", "vit"])
def test_gradients(name, graphs):
    module, inputs = zoo.MODELS[name]()
    assert_same_gradients(module, compiled(module), inputs)
    allowed = ("mm", "matmul", "attention", "convolution")
    for report in (forward_and_backward := reports(graphs)):
        assert len(report.calls) >= 6
        assert all(any(part in op for part in allowed) for op in native(report)), report
    assert len(forward_and_backward) == 2


@on_every_target
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.sweep] * (n != "bert")) for n in zoo.MODELS]
)
def test_gradients_of_the_whole_zoo(name, target, graphs):
    module, inputs = zoo.MODELS[name]()
    module, inputs = module.to(device_of(target)), [x.to(device_of(target)) for x in inputs]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same_gradients(module, compiled(module, fullgraph=False, target=target), inputs)
    assert sum(len(report.calls) for report in reports(graphs)) >= 10


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 2, 3)

    def forward(self, x):
        x = F.silu(self.first(F.pad(x, (1, 1, 1, 1), mode="reflect")))
        x = F.interpolate(x, scale_factor=1.5, mode="bilinear").tanh()
        x = torch.ops.aten.upsample_bilinear2d.vec(x, [11, 13], True, None) * 2
        return self.last(F.pad(x, (1, 1, 1, 1), mode="reflect")).sigmoid()


@pytest.mark.parametrize("dynamic", [False, True])
def test_spatial_ops_stay_whole_both_ways(dynamic, graphs):
    module = Decoder()
    fast = compiled(module, dynamic, implicit_fallbacks=False)
    for size in (6, 9)[: 1 + dynamic]:
        assert_same_gradients(module, fast, (randn(2, 3, size, size + 1),))
    forward, backward = reports(graphs)
    spatial = {"reflection_pad2d", "upsample_bilinear2d", "convolution"}
    # No type can say 1.5 times a dynamic size.
    assert native(forward) == (spatial if dynamic else spatial - {"upsample_bilinear2d"})
    assert native(backward) == {f"{op}_backward" for op in spatial}
    assert forward.calls and backward.calls


def test_other_back_ends_still_get_upsampling_decomposed():
    module, x, seen = Decoder(), randn(2, 3, 6, 6), []
    compiled(module)(x)
    other = aot_autograd(fw_compiler=lambda graph, _: seen.append(graph.code) or graph)
    torch.compile(copy.deepcopy(module), backend=other)(x)
    assert "aten._unsafe_index" in seen[0] and "aten.upsample_bilinear2d" not in seen[0]


@pytest.mark.parametrize("name", ["llama_eager", "llama_sdpa"])
def test_generate_with_a_static_cache(name, graphs):
    module, (tokens, _) = zoo.MODELS[name]()
    model = module.model
    settings = {"max_new_tokens": 6, "cache_implementation": "static", "disable_compile": True}
    expected = model.generate(tokens[:1], **settings)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(tokens[:1], **settings), expected)
    decode = graphs[-1]
    assert len(graphs) <= 2
    assert decode["reinplace_scatters"].num_matches == 4
    assert decode["fold_repeated_kv"].num_matches == (4 if name == "llama_eager" else 2)


def upsampled(x):
    return F.interpolate(x.sin(), scale_factor=2, mode="bilinear").square()


def second_derivative(x):
    (slope,) = torch.autograd.grad(upsampled(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


def tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(upsampled(forward_ad.make_dual(x, x * 2))).tangent


def mapped_op(x):
    op = torch.ops.aten.upsample_bicubic2d.default
    return torch.vmap(lambda one: op(one[None].sin(), [4, 5], False))(x)


@pytest.mark.parametrize("function", [second_derivative, tangent, mapped_op])
def test_upsampling_under_other_transforms(function, graphs):
    x = randn(2, 2, 3, 3, requires_grad=function is second_derivative)
    if function is second_derivative and not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        pytest.skip("this torch cannot trace autograd.grad")
    settings = {"trace_autograd_ops": True} if function is second_derivative else {}
    with torch._dynamo.config.patch(settings):
        torch.testing.assert_close(compiled(function)(x), function(x), rtol=1e-4, atol=1e-4)
    assert reports(graphs)[0].calls


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("default", (False, False, "native")),
        ("reduce-overhead", (True, False, "native")),
        ("max-autotune", (True, True, "fused")),
        ("max-autotune-no-cudagraphs", (False, True, "fused")),
    ],
)
def test_modes(mode, expected, graphs):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()), randn(1, 64)
    spy = mock.patch.object(Compilation, "fuse", autospec=True, side_effect=Compilation.fuse)
    with torch.no_grad(), spy as fuse:
        assert_same(torch.compile(model, backend="fxmlir", mode=mode)(x), model(x))
    options, (report,) = fuse.call_args.args[-2], reports(graphs)
    assert (options.cuda_graphs, options.autotune, options.products) == expected
    assert report.calls and native(report) == ({"addmm"} if "native" in expected else set())


def test_an_unknown_mode():
    with pytest.raises(Exception, match=r"mode 'max_autotune'\. Did you mean 'max-autotune'"):
        torch.compile(lambda x: x + 1, backend="fxmlir", mode="max_autotune")(randn(2))


def test_the_compile_config_of_transformers(graphs):
    from transformers import CompileConfig

    module, (tokens, _) = zoo.MODELS["llama_sdpa"]()
    settings = {"max_new_tokens": 4, "cache_implementation": "static"}
    expected = module.model.generate(tokens[:1], **settings, disable_compile=True)
    config = CompileConfig(backend="fxmlir")
    config._compile_all_devices = True  # otherwise it compiles only on a GPU
    assert torch.equal(
        module.model.generate(tokens[:1], **settings, compile_config=config), expected
    )
    assert reports(graphs)[0].calls


def test_flex_attention_stays_native(graphs):
    def f(q):
        return flex_attention(q.sin(), q, q, lambda score, b, h, i, j: score + (i - j) / 8).tanh()

    assert_same(compiled(f)(q := randn(1, 2, 16, 16)), f(q))
    (report,) = reports(graphs)
    assert "flex_attention" in native(report) and report.calls[-1].ops == ("aten.tanh.default",)
