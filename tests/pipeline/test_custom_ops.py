"""Users' decompositions, the shipped ones, and the ops that are never decomposed."""

import pytest
import torch
import torch.nn.functional as F
from harness import build, check, compare, native_ops, on_every_target, report_of
from torch import Tensor
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import fxmlir
from fxmlir.passes.decompose.custom import DECOMPOSITIONS

randn = torch.randn


def define(name, function):
    op = torch.library.custom_op(name, function, mutates_args=())
    op.register_fake(lambda x, *rest, **more: torch.empty_like(x))
    return op


def blend(x: Tensor, y: Tensor | None, amount: float = 0.5, *, flip: bool = False) -> Tensor:
    x = x.flip(-1) if flip else x
    return x * amount if y is None else torch.lerp(x, y, amount)


blend_op = define("fxmlir_tests::blend", blend)


@pytest.fixture(autouse=True)
def forget_decompositions():
    yield
    DECOMPOSITIONS.pop("fxmlir_tests.blend.default", None)


def blended(x, y):
    return blend_op(blend_op(x.sin(), y, flip=True), None, 3.0).sum(-1)


@on_every_target
def test_a_registered_op_fuses_with_its_neighbours(target):
    inputs = randn(4, 8), randn(4, 8)
    assert "no registered decomposition" in str(report_of(build(blended, inputs, native=["blend"])))
    fxmlir.register_decomposition(torch.ops.fxmlir_tests.blend.default)(blend)
    shapes = ({0: Dim("rows")},) * 2
    fast = check(blended, *inputs, target=target, kernels=1, dynamic_shapes=shapes)
    compare(fast, blended, (randn(1, 8), randn(1, 8)), target)
    build(blended, inputs, native=["blend"], kernels=2, bypass_ops=["fxmlir_tests::blend"])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x, *_, **__: x.sum(0), "where its type says float32[4, 8]"),
        (lambda x, *_, **__: x @ x.T @ x, "needs aten.mm.default, a native op"),
        (lambda x, *_, **__: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_decomposition_that_does_not_fit_leaves_the_op_native(body, reason):
    fxmlir.register_decomposition(blend_op)(body)
    fast = check(blended, randn(4, 8), randn(4, 8), native=["blend"])
    assert reason in report_of(fast).native[0].reason


def test_what_cannot_be_registered():
    with pytest.raises(TypeError, match="is not an op"):
        fxmlir.register_decomposition(torch.sin)
    with pytest.raises(ValueError, match="writes to or aliases"):
        fxmlir.register_decomposition(torch.ops.aten.sin_.default)


def rounds_first(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(input.double(), weight.shape, eps=eps).to(input.dtype) * weight


def rounds_once(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(input.double(), weight.shape, weight.double(), eps).to(input.dtype)


def gated(
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    eps: float,
    group_size: int,
    norm_before_gate: bool = False,
    tp_mode: str = "none",
) -> Tensor:
    y = x.double() if gate is None or norm_before_gate else x.double() * F.silu(gate.double())
    y = torch.cat([F.rms_norm(g, [group_size], eps=eps) for g in y.split(group_size, -1)], -1)
    y = y * weight * (F.silu(gate.double()) if gate is not None and norm_before_gate else 1)
    return y.to(x.dtype)


NORMS = {"torch_rmsnorm": rounds_first}
NORMS |= dict.fromkeys(["triton_rms_norm", "flashinfer_rms_norm"], rounds_once)
NORMS |= dict.fromkeys(["torch_rmsnorm_gated", "triton_rmsnorm_gated"], gated)
NORM_OPS = {name: define(f"auto_deploy::{name}", body) for name, body in NORMS.items()}


@pytest.mark.parametrize(
    ("name", "gating"),
    [
        *((name, None) for name in NORMS if "gated" not in name),
        *(("torch_rmsnorm_gated", gating) for gating in ("before", "after", "none")),
        ("triton_rmsnorm_gated", "after"),
    ],
)
def test_autodeploys_norms(name, gating):
    def f(x, residual, weight):
        gate = None if gating == "none" else residual
        rest = (gate, 1e-5, 16, gating == "after") if gating else (1e-5,)
        return NORM_OPS[name](x + residual, weight, *rest)

    torch.manual_seed(0)
    inputs = randn(3, 20, 64).bfloat16(), randn(3, 20, 64).bfloat16(), randn(64).bfloat16()
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2 + (None,)
    fast = check(f, *inputs, kernels=1, dynamic_shapes=shapes)
    # Rounding in the other place would change about a quarter of them.
    assert (fast(*inputs) != f(*inputs)).float().mean() < 0.002


def test_implicit_fallbacks():
    def listed(x, w):
        x = F.interpolate(F.pad(x.sin(), (1, 1, 1, 1), "reflect"), scale_factor=2, mode="bilinear")
        torch._assert_async(x.sum().isfinite())
        return F.max_pool2d(F.conv2d(x, w), 2).flatten(1).cos().sort().values

    inputs, left = (randn(1, 2, 4, 4), randn(2, 2, 3, 3)), ["pad", "conv2d", "max_pool2d", "sort"]
    check(listed, *inputs, implicit_fallbacks=False, native=[*left, "upsample_bilinear2d"])

    def unlisted(x):
        return torch.special.bessel_j0(x * 2)

    message = r"test_custom_ops.py:\d+: error: aten.special_bessel_j0.default \(node .*unfused"
    with pytest.raises(fxmlir.CompileError, match=message):
        fxmlir.compile(unlisted, inputs[:1], implicit_fallbacks=False)
    allowed = {"bypass_ops": ["special_bessel_j0"], "native": ["special_bessel_j0"]}
    check(unlisted, inputs[0], implicit_fallbacks=False, **allowed)


def test_ordering_and_assertion_ops_survive_in_order():
    from torch._higher_order_ops.effects import with_effects
    from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering

    def f(token, x):
        token, _ = with_effects(token, torch.ops.aten._print.default, "first")
        torch._assert_async((x.exp() > 0).all())
        early, late = x.sin().cumsum(0), (x.cos() * 2).sort().values
        token, _ = with_effects(token, torch.ops.aten._print.default, "second")
        return token, early + 1, late + 1

    inputs = torch.empty(0), randn(4)
    graph = make_fx(f, tracing_mode="fake")(*inputs)
    nodes = {node.name: node for node in graph.graph.nodes}
    preserve_node_ordering(graph.graph, {nodes["sort"]: [nodes["cumsum"]]})
    graph.recompile()
    fused, info = fxmlir.fuse(graph, strict=True, implicit_fallbacks=False, bypass_ops=["cumsum"])
    kept = [
        "with_effects",
        "_assert_async.default",
        "cumsum.default",
        "control_deps",
        "with_effects",
    ]
    names = [getattr(node.target, "__name__", "") for node in fused.graph.nodes]
    assert [name for name in names if name in kept] == kept
    assert info.num_matches >= 3
    if torch.__version__ >= "2.14":  # an older torch can trace `control_deps`, but not run it
        torch.testing.assert_close(fused(*inputs), f(*inputs))


def test_collectives_are_never_reordered_merged_or_dropped():
    collectives = torch.ops._c10d_functional

    def f(x):
        first, again = (collectives.all_reduce(x.sin(), "sum", "0") for _ in range(2))
        collectives.wait_tensor(collectives.all_gather_into_tensor(x.cos(), 2, "0"))
        late, early = collectives.wait_tensor(again), collectives.wait_tensor(first)
        return (early * 2 + late).exp()

    def order(graph_module):
        calls = graph_module.graph.nodes
        return [(n.name, n.args[1:]) for n in calls if "c10d" in str(n.target)]

    graph = make_fx(f, tracing_mode="fake")(randn(4))
    options = {"strict": True, "implicit_fallbacks": False}
    fused, infos = fxmlir.Pipeline({"transforms": {"mlir_elementwise_fusion": options}}).run(graph)
    assert order(fused) == order(graph) and len(order(graph)) == 6
    assert infos["mlir_elementwise_fusion"].report.calls[-1].nodes == ("mul", "add", "exp")


def test_a_registered_op_fuses_under_torch_compile():
    fxmlir.register_decomposition(blend_op)(blend)
    options = {"strict": True, "implicit_fallbacks": False}
    fast = torch.compile(blended, backend="fxmlir", options=options)
    compare(fast, blended, (randn(4, 8), randn(4, 8)))


def test_ops_without_a_kernel_come_back_unchanged():
    fast = fxmlir.compile(lambda x: blend_op(x, None), (randn(3),))
    assert native_ops(fast) == ["fxmlir_tests.blend.default"]
