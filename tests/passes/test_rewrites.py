"""The graph rewrites, through the default pipeline: where each must fire, and where it must not."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, compare, native_ops, report_of
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxmlir
from fxmlir import pipeline
from fxmlir.api import as_module
from fxmlir.frontend import graphs

randn = torch.randn
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def exported(function, inputs, shapes=None):
    return export(as_module(function), inputs, dynamic_shapes=shapes)


def lowered(function, inputs, shapes=None):
    """As AOTAutograd gives it: `mm` and `bmm` between views."""
    return make_fx(function, tracing_mode="symbolic" if shapes else "fake")(*inputs)


FORMS = pytest.mark.parametrize("form", [exported, lowered])


def matches(name, form, function, inputs, shapes=None, also=(), tolerance=CLOSE, **options):
    """In one of the forms `verify` is on, and must find no fault."""
    steps = pipeline.for_options({"strict": True, "verify": form is exported, **options}, None)
    graph = form(function, tuple(inputs), shapes)
    fused, infos = steps.run(graph)
    for arguments in (inputs, *also):
        compare(fused, function, arguments, **tolerance)
    return infos[name].num_matches


def written_between(a, b, c):
    product = a @ b
    a.add_(1)
    return product + c


ADDMM = {
    "bias": (lambda a, b, c: a @ b + c, (4, 8), (6,), 1),
    "bias first": (lambda a, b, c: c + a.mm(b), (4, 8), (4, 6), 1),
    "alpha on the addend": (lambda a, b, c: torch.add(a @ b, c, alpha=3), (4, 8), (4, 1), 1),
    "alpha on the product": (lambda a, b, c: torch.add(c, a @ b, alpha=0.5), (4, 8), (), 1),
    "through a view": (lambda a, b, c: a.mm(b).view(2, 2, 6) + c, (4, 8), (6,), 1),
    "batched input": (lambda a, b, c: a @ b + c, (2, 3, 8), (1, 6), 1),
    "linear": (lambda a, b, c: F.linear(a, b.T) + c, (2, 3, 8), (6,), 1),
    "in place": (lambda a, b, c: (a @ b).add_(c), (4, 8), (6,), 1),
    "into a native op": (lambda a, b, c: (a @ b + c).T.msort(), (4, 8), (6,), 1),
    "two users": (lambda a, b, c: ((p := a @ b) + c, p), (4, 8), (6,), 0),
    "added to itself": (lambda a, b, c: (p := a @ b) + p, (4, 8), (6,), 0),
    "addend of rank 3": (lambda a, b, c: a @ b + c, (4, 8), (1, 1, 6), 0),
    "product is broadcast": (lambda a, b, c: a @ b + c, (1, 8), (4, 6), 0),
    "view moves the rows": (lambda a, b, c: a.mm(b).view(2, 2, 6) + c, (4, 8), (2, 6), 0),
    "view moves the columns": (lambda a, b, c: a.mm(b).view(4, 2, 3) + c, (4, 8), (3,), 0),
    "transposed product": (lambda a, b, c: (a @ b).T + c, (6, 8), (6,), 0),
    "transposed result": (lambda a, b, c: c.T + a @ b, (4, 8), (6, 4), 0),
    "other dtype": (lambda a, b, c: a @ b + c.double(), (4, 8), (6,), 0),
    "zero alpha": (lambda a, b, c: torch.add(a @ b, c / 0, alpha=0), (4, 8), (6,), 0),
    "rides in the next kernel": (lambda a, b, c: (a @ b + c).T.relu(), (4, 8), (6,), 0),
    "rides with its addend": (lambda a, b, c: a @ b + c.sin(), (4, 8), (4, 6), 0),
    "operand is overwritten": (written_between, (4, 8), (6,), 0),
}


@FORMS
@pytest.mark.parametrize("case", ADDMM)
def test_addmm(case, form):
    function, left, addend, count = ADDMM[case]
    inputs = randn(left), randn(8, 6), randn(addend)
    assert matches("fuse_addmm", form, function, inputs) == count


def test_addmm_does_not_cross_a_detach():
    inputs = randn(4, 8), randn(8, 6), randn(6)
    assert matches("fuse_addmm", exported, lambda a, b, c: (a @ b).detach() + c, inputs) == 0


@FORMS
def test_addmm_with_dynamic_sizes(form):
    rest, shapes = (randn(8, 6), randn(6)), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None, None)
    function, inputs, other = ADDMM["bias"][0], (randn(2, 3, 8), *rest), (randn(5, 7, 8), *rest)
    assert matches("fuse_addmm", form, function, inputs, shapes, [other]) == 1


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 0), ({"numerics": "fast"}, 1), ({"numerics": "fast", "bypass_ops": ["add"]}, 0)],
)
def test_addmm_in_16_bits_needs_fast_numerics(options, count):
    inputs = [torch.randint(5, shape).bfloat16() for shape in ((4, 8), (8, 6), (6,))]
    assert matches("fuse_addmm", exported, ADDMM["bias"][0], inputs, **options) == count


@FORMS
def test_addmm_leaves_a_float32_bias_under_autocast(form):
    def f(a, b, c):
        with torch.autocast("cpu", torch.bfloat16):
            return a @ b + c

    inputs = randn(4, 8), randn(8, 6), randn(6)
    assert matches("fuse_addmm", form, f, inputs, numerics="fast") == 0


def test_a_rewrite_can_be_switched_off():
    function, inputs = ADDMM["bias"][0], (randn(4, 8), randn(8, 6), randn(6))
    assert native_ops(fxmlir.compile(function, inputs)) == ["aten.addmm.default"]
    plain = fxmlir.compile(function, inputs, transforms={"fuse_addmm": {"enabled": False}})
    compare(plain, function, inputs, exact=True)
    assert native_ops(plain) == ["aten.matmul.default"]


def repeat_kv(x, times=3):
    batch, heads, length, width = x.shape
    stretched = x[:, :, None, :, :].expand(batch, heads, times, length, width)
    return stretched.reshape(batch, heads * times, length, width)


def attend(repeat):
    def attention(q, k, v):
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
        return (q @ repeat(k).transpose(2, 3) * 0.25).softmax(-1) @ repeat(v)

    return attention


def decomposed_sdpa(q, k, v):
    scaled = torch.ops.aten._scaled_dot_product_attention_math
    with sdpa_kernel(SDPBackend.MATH):
        return scaled(q, k, v, enable_gqa=True)[0]


def cache_written_after_the_repeat(q, k, v):
    keys = repeat_kv(k)
    k.mul_(2)
    return q @ keys.mT


def repeat_written(q, k, v):
    keys = repeat_kv(k)
    keys[:, 0].zero_()
    return q @ keys.mT


def cache_written_before_the_repeat(q, k, v):
    k[:, :, -1].copy_(v[:, :, 0])
    return q @ repeat_kv(k).mT


KV = {
    "repeat_kv": (attend(repeat_kv), 2, 2),
    "repeat_interleave": (attend(lambda x: x.repeat_interleave(3, dim=1)), 2, 2),
    "one head, broadcast": (attend(lambda x: x), 1, 2),
    "one head, repeated": (attend(lambda x: repeat_kv(x, 6)), 1, 2),
    "scaled and cast": (lambda q, k, v: q.double() @ (repeat_kv(k).double().mT * 2), 2, 1),
    "cache written before": (cache_written_before_the_repeat, 2, 1),
    "not repeated": (attend(lambda x: x), 6, 0),
    "tiled": (attend(lambda x: x.repeat(1, 3, 1, 1)), 2, 0),
    "tiled by expand": (attend(lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2)), 2, 0),
    "tokens repeated": (attend(lambda x: x.repeat_interleave(2, dim=2)), 6, 0),
    "batch broadcast": (attend(lambda x: x[:1]), 6, 0),
    "also returned": (lambda q, k, v: (q @ (keys := repeat_kv(k)).mT, keys), 2, 0),
    "cache written after": (cache_written_after_the_repeat, 2, 0),
    "repeat written": (repeat_written, 2, 0),
}


def heads(count, batch=2, queries=5, keys=7):
    return randn(batch, 6, queries, 8), randn(batch, count, keys, 8), randn(batch, count, keys, 8)


@FORMS
@pytest.mark.parametrize("case", KV)
def test_repeated_kv(case, form):
    function, count, folds = KV[case]
    assert matches("fold_repeated_kv", form, function, heads(count)) == folds


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("batch", [1, 2])
def test_decomposed_sdpa(count, batch):
    assert matches("fold_repeated_kv", lowered, decomposed_sdpa, heads(count, batch)) == 2


@pytest.mark.parametrize("count", [1, 2])
def test_sdpa_decomposed_by_export_with_dynamic_lengths(count):
    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def core_aten(*arguments):
        with sdpa_kernel(SDPBackend.MATH):
            return exported(*arguments).run_decompositions()

    shapes = ({2: Dim.DYNAMIC},) * 3
    with sdpa_kernel(SDPBackend.MATH):
        other = [heads(count, 2, 9, 20)]
        assert matches("fold_repeated_kv", core_aten, f, heads(count), shapes, other) == 2


@FORMS
@pytest.mark.parametrize("case", ["repeat_kv", "repeat_interleave", "one head, broadcast"])
def test_repeated_kv_with_dynamic_sizes(case, form):
    function, count, folds = KV[case]
    batch, queries, keys = Dim.DYNAMIC, Dim.DYNAMIC, Dim.DYNAMIC
    shapes = {0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys}
    inputs, others = heads(count, 4), [heads(count, 3, 9, 20), heads(count, 3, 1, 20)]
    assert matches("fold_repeated_kv", form, function, inputs, shapes, others) == folds


@FORMS
def test_fused_attention_is_given_the_heads_as_they_are(form):
    def f(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeat_kv(k), repeat_kv(v), mask, scale=0.3)

    inputs = *heads(2), randn(2, 1, 5, 7) > -1
    assert matches("fold_repeated_kv", form, f, inputs, tolerance={"exact": True}) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layers", [1, 3])
def test_a_mask_is_converted_once(layers, dtype):
    def shared(q, mask):
        mask = mask.expand(2, 1, -1, -1)
        for _ in range(layers):
            q = F.scaled_dot_product_attention(q, q, q, attn_mask=mask)
        return q

    inputs = randn(2, 3, 5, 8).to(dtype), torch.ones(5, 5).tril(-1).bool()  # one row is all closed
    count = matches("share_attention_masks", exported, shared, inputs, tolerance={"exact": True})
    assert count == (layers if layers > 1 else 0)


def test_rewritten_graphs_have_true_types():
    inputs = *heads(2), randn(8, 4), randn(4)
    graph = exported(lambda q, k, v, w, b: attend(repeat_kv)(q, k, v) @ w + b, inputs)
    rewrites = {"fold_repeated_kv": None, "fuse_addmm": None}
    result, infos = fxmlir.Pipeline({"transforms": rewrites}).run(graph)
    assert all(info.num_matches and info.has_valid_shapes for info in infos.values())
    again = graphs.propagate_shapes(result)
    for ours, theirs in zip(result.graph.nodes, again.graph.nodes, strict=True):
        if isinstance(value := ours.meta.get("val"), torch.Tensor):
            expected = theirs.meta["val"]
            assert (value.shape, value.stride()) == (expected.shape, expected.stride()), ours


def scatter_then(read):
    def step(cache, position, new):
        updated = cache.index_copy(0, position, new)
        result = read(cache, updated)
        cache.copy_(updated)
        return result

    return step


@pytest.mark.parametrize(
    ("read", "count"),
    [
        (lambda old, new: new.T.sum(1), 1),
        (lambda old, new: new + old, 0),
        (lambda old, new: new + old[1], 0),
        (lambda old, new: new[1:], 0),
        (lambda old, new: new.mul_(2).sum(), 0),
    ],
)
def test_reinplace(read, count):
    inputs = randn(5, 3), torch.tensor([1]), randn(1, 3)
    graph = lowered(scatter_then(read), inputs)
    fused, infos = pipeline.for_options({}, {"reinplace_scatters": {"enabled": True}}).run(graph)
    compare(fused, scatter_then(read), inputs)
    assert infos["reinplace_scatters"].num_matches == count
    report = infos["mlir_elementwise_fusion"].report
    assert any("aten.index_copy_.default" in call.ops for call in report.calls) == bool(count)


class Weighty(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.packed = torch.nn.Parameter(torch.randint(-9, 9, (6, 4)).char(), requires_grad=False)
        self.scale, self.gain = torch.nn.Parameter(randn(6, 1)), torch.nn.Parameter(randn(6))
        self.register_buffer("steps", torch.zeros(6))

    def forward(self, x):
        self.steps += 1
        weight, noise = self.packed * self.scale, torch.rand_like(self.gain) * 0
        return x @ weight.T * (1 + self.gain) + self.steps.sqrt() + noise, self.gain * 2


@torch.no_grad()
def test_constants_are_folded_on_request():
    module, x = Weighty(), randn(3, 4)
    folded = fxmlir.compile(
        module, (x,), transforms={"fold_constants": {"enabled": True}}, strict=True
    )
    plain = fxmlir.compile(module, (x,), strict=True)
    assert sorted(tuple(b.shape) for n, b in folded.named_buffers() if "folded" in n) == [
        (6,),
        (6, 4),
    ]
    assert len(report_of(folded).calls) < len(report_of(plain).calls)
    assert folded.state_dict().keys() == module.state_dict().keys()
    for steps in (0, 5):
        module.steps.fill_(steps)
        expected = module(x)
        module.steps.fill_(steps)
        assert_same(results := folded(x), expected)
        results[1].zero_()  # a result is the caller's to change
