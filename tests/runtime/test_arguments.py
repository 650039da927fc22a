"""Arguments that are not like the example's get eager's answer, or an error."""

import copy
import enum
import io
import threading

import pytest
import torch
from harness import assert_same, build, natively, report_of
from torch import nn
from torch.export import Dim, ShapesCollection, export

import fxmlir
from fxmlir.api import as_module

randn = torch.randn


def reloaded(module):
    fxmlir.save(module, stream := io.BytesIO())
    return fxmlir.load(io.BytesIO(stream.getvalue()))


def compiled(function, *args, **options):
    """On these very examples, which `harness.build` would copy."""
    fast = fxmlir.compile(function, args, strict=True, **options)
    assert report_of(fast).calls
    return fast


either_way = pytest.mark.parametrize("way", [lambda fast: fast, reloaded], ids=["live", "loaded"])


def margin(price, cost):
    return (price - 3 * cost).tanh()


@either_way
def test_a_dict_goes_by_its_keys(way):
    def f(batch, *, more):
        return margin(**batch) + margin(**more[0]["inner"])

    def pair(*keys):
        return {key: randn(8) for key in keys}

    more = [{"inner": pair("price", "cost")}]
    fast = way(compiled(f, pair("price", "cost"), kwargs={"more": more}))
    for keys in [("price", "cost"), ("cost", "price")] * 2:
        batch, more = pair(*keys), [{"inner": pair(*keys)}]
        with natively():
            assert_same(fast(batch, more=more), f(batch, more=more))


@either_way
def test_another_order_is_an_error_if_the_model_sees_it(way):
    a, b = randn(4), randn(4)
    by_dict = way(compiled(lambda d: torch.cat(list(d.values())) * 2, {"a": a, "b": b}))
    by_keywords = way(compiled(lambda **d: margin(*d.values()), kwargs={"a": a, "b": b}))
    assert_same(by_dict({"a": b, "b": a}), torch.cat([b, a]) * 2)
    assert_same(by_keywords(a=b, b=a), margin(b, a))
    for call in (lambda: by_dict({"b": b, "a": a}), lambda: by_keywords(b=b, a=a)):
        with pytest.raises(RuntimeError, match="depends on the order of the keys"):
            call()


@pytest.mark.parametrize("requires_grad", [False, True])
@torch.no_grad()
def test_one_example_for_two_arguments(requires_grad):
    x = randn(4, 8, requires_grad=requires_grad)
    shapes = ShapesCollection()
    shapes[x] = {0: Dim("rows")}
    fast = compiled(margin, x, x, dynamic_shapes=shapes)
    for a, b in [(randn(5, 8), randn(5, 8)), (x, x)]:
        assert_same(fast(a, b), margin(a, b))


@torch.no_grad()
def test_a_weight_as_an_example():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    x = randn(8, 8)
    assert_same(compiled(model, model[0].weight)(x), model(x))


def test_a_program_that_was_exported_with_tied_inputs_says_so():
    x, y = randn(8), randn(8)
    exported = export(as_module(margin), (x, x))
    fast = fxmlir.compile(exported, strict=True)
    for module in (fast, reloaded(fast), fxmlir.fuse(exported, strict=True)[0]):
        for _ in range(2):
            assert_same(module(y, y), margin(y, y))
        with pytest.raises(RuntimeError, match=r"argument 1 \('cost'\) must be argument 0"):
            module(x, y)


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum])
def test_an_enum_is_checked(base):
    if torch.__version__ < "2.12" and base is enum.Enum:
        pytest.skip("this torch cannot export it")
    pooling = base("Pooling", ["MEAN", "MAX"])

    def pool(x, how):
        return x.tanh().mean(-1) if how is pooling.MEAN else x.tanh().amax(-1)

    fast = compiled(pool, x := randn(4, 8), pooling.MEAN)
    for _ in range(3):
        assert_same(fast(x, pooling.MEAN), pool(x, pooling.MEAN))
    for other in (pooling.MAX, 1, None):
        with pytest.raises(RuntimeError, match=r"argument 1 .* compiled for <Pooling.MEAN"):
            fast(x, other)


def attend(x, mask):
    return (x if mask is None else x + mask).softmax(-1)


def test_checks_hold_while_another_thread_exports():
    x = randn(4, 8)
    unmasked = compiled(attend, x, None)
    squeezed = compiled(lambda x: (x * 2).squeeze(), x, dynamic_shapes=({0: Dim("rows")},))
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).requires_grad_(False)
    served, expected = compiled(model, x), model(x)
    is_tracing, is_done = threading.Event(), threading.Event()

    def slow(x):
        is_tracing.set()
        is_done.wait()
        return model(x)

    (other := threading.Thread(target=compiled, args=(slow, x))).start()
    try:
        assert is_tracing.wait(60)
        with pytest.raises(RuntimeError, match="compiled for None"):
            unmasked(x, x)
        assert_same(squeezed(x[:1]), (x[:1] * 2).squeeze())
        with natively():
            assert_same(served(x), expected)  # whose model holds fake tensors at present
    finally:
        is_done.set()
        other.join()


@pytest.mark.parametrize("outer", ["export", "torch.compile"])
def test_a_constant_is_checked_within_another_trace(outer):
    unmasked = compiled(attend, x := randn(4, 8), None)
    with pytest.raises(RuntimeError, match=r"must be None|compiled for None"):
        if outer == "export":
            fxmlir.compile(lambda x, mask: unmasked(x, mask), (x, randn(4, 8)))
        else:
            torch.compile(unmasked, backend="eager")(x, randn(4, 8))


@pytest.fixture
def float64_by_default():
    yield lambda: torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)


@either_way
@pytest.mark.parametrize(
    "function",
    [
        lambda n: n / 2 + 1,
        lambda n: n.sin() * 2,
        lambda n: (n > 0.1) & (n < 5),
        lambda n: n * torch.ones(6),
        lambda n: n * torch.tensor(0.1),
    ],
)
def test_another_default_dtype_is_an_error_if_it_matters(function, way, float64_by_default):
    counts = torch.arange(6)
    fast = way(build(function, (counts,), native=None))
    assert_same(fast(counts), function(counts))
    float64_by_default()
    with pytest.raises(RuntimeError, match="compiled with the default dtype float32"):
        fast(counts)


def test_another_default_dtype_that_does_not_matter(float64_by_default):
    fast = build(margin, given := (randn(8), randn(8)))
    float64_by_default()
    with natively():
        assert_same(fast(*given), margin(*given))


def shrinking():
    layers = [nn.Conv2d(n, 4, 3, stride=4, padding=1) for n in (3, 4)]
    return nn.Sequential(layers[0], nn.BatchNorm2d(4), nn.ReLU(), layers[1], nn.BatchNorm2d(4))


@either_way
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_an_image_that_shrinks_to_one_pixel(freeze, way):
    model = shrinking().append(nn.Softmax(1)).eval()
    shapes = ({2: Dim.AUTO, 3: Dim.AUTO},)
    fast = way(compiled(model, randn(1, 3, 64, 96), dynamic_shapes=shapes, freeze=freeze))
    for x in (randn(1, 3, 16, 16), randn(1, 3, 3, 40), randn(1, 3, 40, 40)):
        assert_same(fast(x), model(x), strides=False, atol=1e-5, rtol=1e-4)
    with pytest.raises(AssertionError, match=r"Guard failed: input.size\(\)\[0\] == 1"):
        fast(randn(2, 3, 16, 16))


BOTH_DYNAMIC = ({0: Dim.AUTO, 1: Dim.AUTO},)
DECIDING = {
    "one row": (lambda x: x + 1 if x.shape[0] == 1 else x * 2, (1, 4)),
    "several rows": (lambda x: x - x.mean(0) if x.size(0) > 1 else x * 2, (1, 4)),
    "one element": (lambda x: x + 1 if x.numel() == 1 else x * 2, (1, 1)),
    "another shape": (lambda x: (x * 2)[0] if x.shape[0] == 1 else x * 2, (1, 4)),
    "no element": (lambda x: x.new_ones(()) if x.numel() == 0 else x.sum(), (0, 4)),
    "truth of a size": (lambda x: x.mean() if x.shape[1] else x.new_zeros(()), (3, 0)),
    "a write": (lambda x: x.sum() + x.add_(1).sum() * 0 if x.shape[0] < 2 else x.sum(), (1, 4)),
}


@either_way
@pytest.mark.parametrize("name", DECIDING)
def test_a_branch_that_a_small_size_turns_is_refused(name, way):
    f, shape = DECIDING[name]
    example = torch.ones(3, 5)
    fast = way(compiled(f, example, dynamic_shapes=BOTH_DYNAMIC))
    assert torch.equal(example, torch.ones(3, 5))
    for _ in range(3):
        assert_same(fast(x := randn(2, 4)), f(x))
        with pytest.raises(RuntimeError, match="takes a branch that was not traced"):
            fast(randn(shape))


class Totals(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        self.total[1].add_(x[0] if x.shape[0] == 1 else x.sum(0))
        return x * self.total[1] + torch.rand(4)


@either_way
@pytest.mark.parametrize("rows", [0, 1])
@torch.no_grad()
def test_a_branch_that_is_only_a_shortcut_is_served(rows, way):
    model = Totals() if rows else lambda x: x.clone() if x.numel() == 0 else x * 2
    twin = copy.deepcopy(model)
    example = randn(3, 4)
    generator = torch.get_rng_state()
    fast = way(compiled(model, example, dynamic_shapes=({0: Dim.AUTO},)))
    assert torch.equal(torch.get_rng_state(), generator)
    for x in (randn(rows, 4), randn(2, 4), randn(rows, 4)):
        with torch.random.fork_rng([]):
            want = twin(x)
        assert_same(fast(x), want)


def test_a_branch_is_checked_within_another_trace():
    f, shape = DECIDING["one row"]
    fast = compiled(f, randn(3, 5), dynamic_shapes=BOTH_DYNAMIC)
    outer = torch.compile(lambda x: fast(x).sin(), backend="eager")
    assert_same(outer(x := randn(2, 4)), f(x).sin())
    with pytest.raises(RuntimeError, match="takes a branch that was not traced"):
        outer(randn(shape))


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (lambda x, y: y.shape[2], "takes a branch that was not traced"),
        (lambda x, y: x.shape[2] // 16, "a dimension inside the model is 1"),
    ],
)
@torch.no_grad()
def test_a_model_that_branches_on_an_inner_size_is_refused(size, message):
    layers = shrinking().eval()

    def model(x):
        y = layers(x)
        return y * 2 if size(x, y) == 1 else y * 3

    fast = compiled(model, randn(1, 3, 64, 96), dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},))
    assert_same(fast(x := randn(1, 3, 40, 16)), model(x))
    with pytest.raises(RuntimeError, match=message):
        fast(randn(1, 3, 16, 40))
