"""Calls that are not like the traced one: other sizes, strides, autocast states and constants."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, build, compare, duplicate, on_every_target, report_of
from profiling import fusible_ops
from torch import nn
from torch.export import Dim, export

import fxmlir
from fxmlir.api import as_module

randn = torch.randn
ROWS = ({0: Dim("rows")},)


def reloaded(fast, folder):
    fxmlir.save(fast, folder / "model.pt2")
    return fxmlir.load(folder / "model.pt2")


@pytest.fixture(params=["compile", "fuse", "load"])
def make(request, tmp_path):
    def made(function, inputs, dynamic_shapes=None):
        if request.param == "fuse":
            module = function if isinstance(function, nn.Module) else as_module(function)
            exported = export(module, duplicate(inputs), dynamic_shapes=dynamic_shapes)
            fast = fxmlir.fuse(exported, strict=True)[0]
        else:
            fast = fxmlir.compile(
                function, duplicate(inputs), dynamic_shapes=dynamic_shapes, strict=True
            )
        assert report_of(fast).calls
        return reloaded(fast, tmp_path) if request.param == "load" else fast

    return made


def assert_as_eager(fast, function, *inputs):
    """The same values, sharing and writes, or the same kind of error."""
    theirs = duplicate(inputs)
    try:
        expected = function(*theirs)
    except (RuntimeError, IndexError) as error:
        with pytest.raises(type(error)):
            fast(*duplicate(inputs))
        return
    for _ in range(4):
        ours = duplicate(inputs)
        assert_same((fast(*ours), ours), (expected, theirs), strides=False)


@on_every_target
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float64], ids=str)
def test_a_view_as_another_dtype_keeps_it_on_warm_calls(dtype, target):
    def f(x):
        return (x.view(dtype).flatten().argsort(stable=True), (x.t().t().view(dtype) != 0) * 2)

    x = randn(3, 8)
    compare(build(f, (x,), target, native=["argsort"]), f, (x,), target)


# Sizes 0 and 1


def bumped_through_contiguous(x):
    y = x * 2
    y.t().contiguous().add_(1)
    return y * 3


def both_sides_of_a_reshape(x):
    y = x * 2
    return y, y.t().reshape(-1)


def squeezed_in_a_block(x):
    x.add_(1)  # which must not happen twice
    with torch.no_grad():
        y = (x * 2).squeeze(0)
    return y.sum(0)


# Each with the numbers of rows at which it is not as traced.
SMALL = {
    "squeeze": (lambda x: (x * 2).squeeze(0).sum(0), [1]),
    "squeeze of all": (lambda x: x.sum(1, keepdim=True).squeeze() + 1, [1]),
    "slice from the end": (lambda x: x[-2:].mean(0), [0, 1]),
    "slice from the start": (lambda x: x[:2] * 2, [0, 1]),
    "last row": (lambda x: x[-1:] * 2, [0]),
    "select": (lambda x: x[1] * 2, [0, 1]),
    "maximum": (lambda x: (x * 2).max(), [0]),
    "argmin": (lambda x: x.argmin(0), [0]),
    "infinity norm": (lambda x: torch.linalg.vector_norm(x, torch.inf, 0), [0]),
    "ambiguous view": (lambda x: x.view(x.shape[0], -1) * 2, [0]),
    "write through a copy": (bumped_through_contiguous, [1]),
    "sharing": (both_sides_of_a_reshape, [1]),
    "in a block": (squeezed_in_a_block, [1]),
}


@pytest.mark.parametrize("name", SMALL)
def test_sizes_0_and_1(name, make):
    function, _ = SMALL[name]
    fast = make(function, (randn(4, 3),), ROWS)
    for rows in (4, 1, 0, 5, 1):
        assert_as_eager(fast, function, randn(rows, 3))


@pytest.mark.parametrize("name", SMALL)
def test_the_report_names_just_the_sizes_that_matter(name):
    function, sizes = SMALL[name]
    report = report_of(build(function, (randn(4, 3),), native=None, dynamic_shapes=ROWS))
    found = [entry.when.rpartition(".")[2] for entry in report.fallbacks if "shape" in entry.when]
    assert sorted(found) == [f"shape[0] is {n}" for n in sizes]
    assert "no kernel runs where" in str(report)


def test_an_empty_example_hides_no_error_at_other_sizes(make):
    def upsample(x):
        return F.interpolate(x, scale_factor=2) * 2

    fast = make(upsample, (randn(0, 4, 3, 3),), ({1: Dim("channels")},))
    for channels in (4, 0, 1):
        assert_as_eager(fast, upsample, randn(0, channels, 3, 3))


def test_one_row_stays_fused_where_nothing_depends_on_that(tmp_path):
    def f(x):
        return F.layer_norm(x[-1:] + x.t().reshape(3, -1).t(), (3,)).amax(0)

    fast = build(f, (randn(4, 3),), dynamic_shapes=ROWS, dump_dir=tmp_path)
    assert "fx.breaks_when" in next(tmp_path.glob("*/*-decompose.mlir")).read_text()
    assert not fusible_ops(fast, randn(1, 3))
    assert_as_eager(fast, f, randn(1, 3))


@pytest.mark.parametrize("index", [5, -6])
def test_a_scatter_to_a_row_that_is_not_there(index, make):
    def f(x):
        return x.select_scatter(x[0] * 2, 0, index)

    fast = make(f, (randn(9, 3),), ROWS)
    assert_as_eager(fast, f, randn(7, 3))
    for rows in (5, 3, 1):
        with pytest.raises((RuntimeError, IndexError, AssertionError)):
            fast(randn(rows, 3))


def test_a_size_whose_expression_divides_by_a_size_of_0(make):
    def f(x):
        y = x[:, :, 120::3].count_nonzero(1).flatten(3)
        return y.slice_scatter(y * 2, 3, 0).reshape(y.shape[::-1]) * 2

    x = randn(2, 128, 6, 1, 3).permute(3, 4, 1, 0, 2)
    assert_as_eager(make(f, (x,), (dict.fromkeys(range(1, 5), Dim.AUTO),)), f, x)


@on_every_target
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_expanded_input_is_not_read_when_it_is_empty(dynamic, target):
    def f(x):
        signs = torch.where(x > 0, 1.0, -1.0).prod(1)
        return signs - x.sum(1), (x * 2).sum(0), signs.sum()

    empty = torch.empty(0).as_strided((4, 0), (1, 0))
    example = randn(4, 1).expand(4, 8) if dynamic else empty
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},) if dynamic else None
    compare(build(f, (example,), target, dynamic_shapes=shapes), f, (empty,), target, strides=False)


def test_an_example_whose_strides_are_symbols_of_their_own(make):
    def f(x):
        return (x - 1)[..., -3:] * 2

    x = randn(13, 65, 1, 4)[1:, 1:, 1:, 1:]
    assert_as_eager(make(f, (x,), (dict.fromkeys((0, 1, 3), Dim.AUTO),)), f, x)


def test_three_of_four_sizes_that_matter_only_together(make):
    def f(x):
        x.contiguous().neg_()
        return x * 2

    def reversed_in_memory(*shape):
        return randn(shape[::-1]).permute(3, 2, 1, 0)

    fast = make(f, (reversed_in_memory(2, 3, 4, 5),), (dict.fromkeys(range(4), Dim.AUTO),))
    for shape in ((2, 3, 4, 5), (1, 3, 1, 1), (1, 3, 4, 1)):
        assert_as_eager(fast, f, reversed_in_memory(*shape))


def test_two_sizes_that_matter_only_together():
    def f(x):
        return (x * 2).flatten().squeeze(0)

    fast = build(f, (randn(4, 3),), dynamic_shapes=({0: Dim("a"), 1: Dim("b")},))
    (entry,) = report_of(fast).fallbacks
    assert sorted(entry.when.split(" and ")) == ["x.shape[0] is 1", "x.shape[1] is 1"]
    assert fast(torch.ones(1, 1)).tolist() == 2


@pytest.mark.parametrize("through", ["export", "dynamo"])
def test_maximum_of_a_selection_of_nothing(through):
    def f(x):
        return x[x > 0].max() * 2

    x = torch.tensor([1.0, -2.0, 3.0])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        if through == "export":
            fast = build(f, (x,), native=["index"])
        else:
            fast = torch.compile(f, backend="fxmlir", fullgraph=True, options={"strict": True})
        assert [fast(x).item(), fast(x - 2).item()] == [6, 2]
        with pytest.raises(RuntimeError, match=r"'max_1' was traced for other inputs .* is 0"):
            fast(x - 5)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.unread = nn.Linear(3, 3), torch.ones(3)

    def forward(self, x):
        return (self.linear(x).squeeze(0) + torch.ones_like(self.unread)).sum(0)


def test_the_original_ops_take_the_modules_current_weights(make):
    model, x = Head(), randn(1, 3)
    fast = make(model, (randn(4, 3),), ROWS)
    for module in (fast, copy.deepcopy(fast)):
        weights = {name: randn(value.shape) for name, value in model.state_dict().items()}
        module.load_state_dict(weights, assign=True), model.load_state_dict(weights)
        assert_as_eager(module, model, x)


def test_an_edited_graph_refuses_what_it_cannot_answer(tmp_path):
    fast = build(
        lambda x: (x * 2).squeeze(0).cumsum(0),
        (randn(4, 3),),
        native=["cumsum"],
        bypass_ops=["cumsum"],
        dynamic_shapes=ROWS,
    )
    (node,) = fast.graph.find_nodes(op="call_function", target=torch.ops.aten.cumsum.default)
    node.target = torch.ops.aten.cumprod.default
    fast.recompile()
    x = randn(3, 3)
    for module in (fast, reloaded(fast, tmp_path)):
        assert_same(module(x), (x * 2).cumprod(0))
        with pytest.raises(RuntimeError, match=r"x.shape\[0\] is 1; its graph was edited"):
            module(x[:1])


def test_a_graph_that_is_run_node_by_node_or_exported_again_keeps_its_check():
    fast, x = build(SMALL["squeeze"][0], (randn(4, 3),), dynamic_shapes=ROWS), randn(1, 3)
    again = export(fast, (randn(4, 3),), dynamic_shapes=ROWS).module()
    for run in (torch.fx.Interpreter(fast).run, again):
        with pytest.raises(RuntimeError, match="'squeeze' was traced for other inputs"):
            run(x)


def test_a_pipelines_cleanup_is_no_edit():
    function = SMALL["squeeze"][0]
    exported = export(as_module(function), (randn(4, 3),), dynamic_shapes=ROWS)
    steps = {"mlir_elementwise_fusion": {"run_shape_prop": True, "strict": True}}
    assert_as_eager(fxmlir.Pipeline({"transforms": steps}).run(exported)[0], function, randn(1, 3))


def test_the_original_ops_can_be_pickled():
    fast = build(SMALL["squeeze"][0], (randn(4, 3),), dynamic_shapes=ROWS)
    fast(randn(1, 3))
    assert pickle.loads(pickle.dumps(fast.meta["fxmlir_original"])) == fast.meta["fxmlir_original"]


# Strides


def bumped_through_reshape(x):
    y = x * 2
    y.reshape(-1).add_(1)
    return y * 3


STRIDES = {
    "write to an input": lambda x: x.reshape(-1).add_(1) * 2,
    "write to an intermediate": bumped_through_reshape,
    "as_strided": lambda x: (x * 2).as_strided((5,), (1,)) + 1,
}


@pytest.mark.parametrize("name", STRIDES)
@pytest.mark.parametrize("first", [0, 1])
def test_other_strides(name, first, make):
    layouts = [randn(4, 3), randn(3, 4).T, randn(4, 6)[:, ::2]]
    fast = make(STRIDES[name], (layouts[first],))
    for x in layouts:
        assert_as_eager(fast, STRIDES[name], x)


def test_a_contiguous_that_did_nothing_to_the_example_is_kept():
    def f(x):
        return x.contiguous().mul_(2).view(-1) + 1

    assert_as_eager(build(f, (randn(4, 3),)), f, randn(3, 4).T)


def test_a_write_that_nothing_else_can_see_assumes_no_strides():
    fast = build(lambda x: (x * 2).reshape(-1).add_(1), (randn(4, 3),))
    assert not report_of(fast).fallbacks


CHANNELS_LAST = {
    "group norm": lambda x: F.silu(F.group_norm(x, 2)),
    "and then contiguous": lambda x: F.silu(F.group_norm(x, 2)).contiguous(),
    "and then a view": lambda x: F.group_norm(x, 2).contiguous().view(2, -1).relu(),
    "reflection": lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect") * 2,
    "shuffle": lambda x: F.channel_shuffle(x, 2) + 1,
}


@pytest.mark.parametrize("name", CHANNELS_LAST)
def test_results_have_eagers_memory_format(name):
    function, x = CHANNELS_LAST[name], randn(2, 4, 5, 3).to(memory_format=torch.channels_last)
    compare(build(function, (x,), native=["pad"]), function, (x,))
    trained = torch.compile(function, backend="fxmlir", options={"strict": True})
    results = [f(x.requires_grad_()) for f in (trained, function)]
    assert_same(*results)
    assert_same(
        *(torch.autograd.grad(y.square().sum(), x) for y in results),
        strides=False,
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("trains", [False, True])
def test_max_pool1d_has_the_strides_of_the_kernel_that_eager_chooses(trains):
    def pool(x):
        return F.max_pool1d(x, 2) * 2

    x = randn(2, 5, 12).mT
    compare(build(pool, (x,)), pool, (x,))
    fast = torch.compile(pool, backend="fxmlir", options={"strict": True})
    assert_same(fast(x.requires_grad_(trains)), pool(x))


# Autocast

UNDER_AUTOCAST = {
    "a loss in float32": lambda x, y: F.poisson_nll_loss(x * 4, y),
    "a loss with a rule inside": lambda x, y: F.mse_loss(x * 100, y),
    "a product": lambda x, y: (x * 100).prod(),
    "distance": lambda x, y: F.l1_loss(x / 7, y) + F.kl_div(x, y, reduction="sum"),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
@pytest.mark.parametrize("where", ["inside", "around"])
def test_decomposed_ops_get_autocasts_casts(name, where):
    in_float16 = torch.autocast("cpu", torch.float16)
    inputs = torch.tensor([3.0, 2.9]).half(), torch.tensor([3.0, 1.0]).half()
    function = UNDER_AUTOCAST[name]

    def with_a_block(x, y):
        with torch.autocast("cpu", torch.float16):
            return function(x, y)

    if where == "inside":
        compare(build(with_a_block, inputs, native=["wrap_with_autocast"]), with_a_block, inputs)
    else:
        with in_float16:
            compare(build(function, inputs), function, inputs)
    assert with_a_block(*inputs).isfinite()


def affine(x, weight, bias):
    return (x @ weight + bias).relu()


STATES = [{"enabled": False}, {"dtype": torch.bfloat16}, {"dtype": torch.float16}]


@pytest.mark.parametrize("compiled", STATES[:2], ids=str)
def test_a_call_under_another_autocast_state(compiled, make):
    inputs = randn(4, 6), randn(6, 6), randn(6) * 100
    with torch.autocast("cpu", **compiled):
        fast = make(affine, inputs)
    for state in STATES:
        with torch.autocast("cpu", **state), warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert_as_eager(fast, affine, *inputs)
        assert sum("autocast" in str(warning.message) for warning in seen) == (state != compiled)


def test_saving_and_fusing_may_come_outside_autocast(tmp_path):
    model, x = nn.Sequential(nn.Linear(6, 6), nn.GELU()), randn(4, 6)
    with torch.autocast("cpu"):
        exported, compiled = export(model, (x,)), build(model, (x,), native=["linear"])
    for fast in (fxmlir.fuse(exported, strict=True)[0], reloaded(compiled, tmp_path)):
        with torch.autocast("cpu"), warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*autocast")
            assert_as_eager(fast, model, x)


@pytest.mark.filterwarnings("error:.*autocast")
def test_autocast_that_changes_no_op_keeps_the_kernels():
    def f(x, weight):
        return F.silu(x.add_(1) @ weight)

    inputs = randn(4, 6).bfloat16(), randn(6, 6).bfloat16()
    fast = build(f, inputs, native=["matmul"])
    with torch.autocast("cpu", torch.bfloat16):
        compare(fast, f, inputs)
        assert not fusible_ops(fast, *inputs)


def test_a_backward_pass_under_autocast_keeps_the_forwards_dtypes():
    def net(x, weight):
        return ((x @ weight).sin() @ weight).tanh().sum()

    x, weight = randn(4, 6, requires_grad=True), randn(6, 6) / 3
    total = torch.compile(net, backend="fxmlir", options={"strict": True})(x, weight)
    with torch.autocast("cpu"):
        found = torch.autograd.grad(total, x)
    assert_same(found, torch.autograd.grad(net(x, weight), x))


# Inputs


def masked(input_ids, mask=None, scale=2, causal=False, zero=0.0):
    y = (input_ids * scale).copysign(zero) if zero else input_ids * scale
    return (y if mask is None else y * mask).tril() if causal else y if mask is None else y * mask


WRONG_INPUTS = {
    "a mask": (1, torch.ones(2, 3), r"argument 1 \('mask'\) is float32\[2, 3\], .* for None"),
    "a float for an int": (2, 2.0, r"'scale'\) is 2.0, .* for 2$"),
    "a tensor for an int": (2, torch.tensor(2), r"'scale'\) is int64\[\]"),
    "an int for a bool": (3, 0, r"'causal'\) is 0, .* for False"),
    "the other zero": (4, -0.0, r"'zero'\) is -0.0"),
    "an array": (0, np.ones((2, 3), int), r"'input_ids'\) is a numpy.ndarray, .* int64\[2, 3\]"),
    "None": (0, None, r"'input_ids'\) is None"),
    "a higher rank": (0, torch.ones(2, 3, 1).long(), r"'input_ids'\) is int64\[2, 3, 1\]"),
    "a lower rank": (0, torch.ones(2).long(), r"'input_ids'\) is int64\[2\]"),
    "another dtype": (0, torch.ones(2, 3), r"'input_ids'\) is float32\[2, 3\]"),
    "another layout": (0, torch.ones(2, 3).long().to_sparse(), r"'input_ids'\) is not a plain"),
}


def test_every_argument_is_checked_and_named(make):
    good = torch.arange(6).view(2, 3), None, 2, False, 0.0
    fast = make(masked, good)
    for position, value, message in WRONG_INPUTS.values():
        assert_as_eager(fast, masked, *good)
        with pytest.raises(RuntimeError, match=message):
            fast(*good[:position], value, *good[position + 1 :])


def test_beside_floats_an_int_will_do_for_the_same_float():
    x = randn(3)
    assert_same(build(lambda x, scale: x * scale, (x, 2.0))(x, 2), x * 2)


def test_a_freed_storage_under_an_offset_is_named(make):
    fast, x = make(lambda input_ids: input_ids * 2, (randn(64),)), randn(128)[64:]
    for _ in range(4):
        fast(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"'input_ids'\) has had its storage freed"):
        fast(x)


# Ops that eager rejects

REJECTED = {
    "argmax of bools": lambda x: (x > 0).argmax(1) + 1,
    "floor of bools": lambda x: (x > 0).floor() * 2,
    "a maximum in float8": lambda x: x.to(torch.float8_e4m3fn).abs().amax(0).float(),
    "a fill that overflows": lambda x: x.half().masked_fill(x > 0, -1e9) * 2,
    "an integer to a negative power": lambda x: x.long().pow(-1) + 1,
    "a group norm in float8": lambda x: F.group_norm(x.t().to(torch.float8_e4m3fn), 4).float(),
    "softmax of integers": lambda x: x.long().softmax(-1) * 2,
}


@pytest.mark.parametrize("name", REJECTED)
def test_an_op_that_eager_rejects_raises_its_error(name):
    function, x = REJECTED[name], randn(4, 5)
    with pytest.raises(RuntimeError) as eagers:
        function(x)
    with pytest.raises(RuntimeError) as ours:
        fxmlir.compile(function, (x,), strict=True)(x)
    assert str(ours.value) == str(eagers.value)


def test_compiling_draws_no_random_numbers():
    x, rows = randn(4, 5), ({0: torch.export.Dim("rows")},)
    state = torch.get_rng_state()
    fxmlir.compile(lambda x: torch.randn(x.shape) + x.bernoulli(), (x,), dynamic_shapes=rows)
    assert torch.equal(torch.get_rng_state(), state)
