"""Scatters as a kernel's output."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, build, check, compare, duplicate, on_every_target, report_of
from torch.export import Dim

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def small(*shape, dtype=torch.float32):
    return torch.randint(-4, 5, shape).to(dtype)


def put(x, at, y):
    x = x.clone()
    x[:, at] = y
    return x


STORES = {
    "index_copy": lambda x, at, y: x.index_copy(1, at, y * 2),
    "index_copy_": lambda x, at, y: x.index_copy_(1, at, y * 2),
    "into a view": lambda x, at, y: x.transpose(0, 1)[:, 1:].index_copy_(
        0, at, y.transpose(0, 1)[:, 1:] + 1
    ),
    "index_put": put,
    "from the end": lambda x, at, y: put(x, at - x.shape[1], y[:, :1]),
    "two indices apart": lambda x, at, y: x.index_put_((at % 3, at * 0 + 2, at), y[0, :, 0]),
    "scatter": lambda x, at, y: x.scatter(1, at[None, :, None].expand(2, -1, 5), y),
    "scatter a number": lambda x, at, y: x.scatter_(1, at.view(1, -1, 1), 7),
    "index_fill": lambda x, at, y: x.index_fill(1, at, 3) * 2,
    "a mask": lambda x, at, y: x.index_put((x[..., 0] > 0,), y[0, 0]),
    "from itself": lambda x, at, y: x.index_copy_(1, at, x[:, :4] + y),
    "then read": lambda x, at, y: x.index_copy_(1, at, y).amax(1),
}


@on_every_target
@pytest.mark.parametrize("name", STORES)
def test_stores(name, target):
    dtype = torch.bfloat16 if len(name) % 2 else torch.float32
    x, y = small(3, 9, 70, dtype=dtype), small(3, 4, 70, dtype=dtype)
    check(STORES[name], x, torch.tensor([7, 0, 3, 8]), y, target=target, exact=True)


def reducing(how, with_self):
    return lambda x, at, y: (
        x.scatter_reduce(0, at[:, None].expand_as(y), y, how, include_self=with_self) + 0
    )


FOLDS = {
    "index_add": lambda x, at, y: x.index_add(0, at, y, alpha=2),
    "index_add_": lambda x, at, y: x.index_add_(0, at, y),
    "columns": lambda x, at, y: x.t().index_add(1, at, y.t()),
    "accumulate": lambda x, at, y: x.index_put((at,), y, accumulate=True),
    "scatter_add": lambda x, at, y: x.scatter_add(0, (y > 0) * at[:, None], y),
    "along the row": lambda x, at, y: y.scatter_add(1, (y[:, :20] > 0) * 3, y),
    "one dimension": lambda x, at, y: x[:, 0].index_add(0, at, y[:, 0]),
    "mean": reducing("mean", False),
    "amax": reducing("amax", False),
    "amin": reducing("amin", True),
}


@on_every_target
@pytest.mark.parametrize("name", FOLDS)
def test_duplicates_are_folded(name, target):
    dtype = [torch.float32, torch.int64, torch.bfloat16][len(name) % 3]
    x, y = small(6, 130, dtype=dtype), small(20, 130, dtype=dtype)
    check(FOLDS[name], x, torch.randint(5, (20,)), y, target=target)


@on_every_target
def test_duplicates_add_up_in_eagers_order(target):
    inputs = torch.randn(7, 512), torch.randint(7, (100,)), torch.randn(100, 512)
    check(FOLDS["index_add_"], *inputs, target=target, kernels=1, exact=target != "cuda")


def test_bfloat16_adds_up_in_float32():
    ones = torch.ones(1000, dtype=torch.bfloat16)
    fast = build(
        lambda x, at: x[:2].scatter_add(0, at, x), (ones, torch.zeros(1000, dtype=torch.long))
    )
    assert fast(ones, torch.zeros(1000, dtype=torch.long)).tolist() == [1000, 1]


@on_every_target
def test_the_backward_of_embedding_skips_padding(target):
    def backward(grad, ids):
        return aten.embedding_dense_backward(grad * 2, ids, 11, 3, False)

    check(backward, torch.randn(4, 25, 96), torch.randint(11, (4, 25)), target=target, kernels=1)


@pytest.mark.parametrize("bad", [-10, 9, 2**40])
@pytest.mark.parametrize("name", ["index_copy_", "scatter a number"])
def test_a_bad_index_is_an_error_and_stores_nothing(name, bad):
    x, at, y = inputs = small(3, 9, 70), torch.tensor([7, 0, 3, 8]), small(3, 4, 70)
    fast, before = build(STORES[name], inputs), x.clone()
    with pytest.raises(IndexError):
        fast(x, torch.full_like(at, bad), y)
    assert torch.equal(x, before)


def test_a_bad_index_is_found_by_its_owner():
    inputs = torch.randn(7, 512), torch.randint(7, (100,)), torch.randn(100, 512)
    fast = build(FOLDS["index_add_"], inputs)
    inputs[1][50] = -1
    with pytest.raises(IndexError):
        fast(*inputs)


@on_every_target
def test_a_cache_is_not_copied_for_one_token(target):
    def step(cache, position, k):
        cache[:, :, position] = F.normalize(k, dim=-1)
        return cache

    inputs = torch.zeros(1, 4, 4096, 64), torch.tensor([17]), torch.randn(1, 4, 1, 64)
    fast = check(step, *inputs, target=target, kernels=1)
    assert report_of(fast).after.bytes < 10 * inputs[2].nbytes


@on_every_target
def test_dynamic_sizes(target):
    def inputs(rows, count):
        return (
            torch.randn(rows, 128),
            torch.randint(max(rows, 1), (count,)),
            torch.randn(count, 128),
        )

    count = {0: Dim("count")}
    fast = build(
        FOLDS["index_add"], inputs(5, 9), target, dynamic_shapes=({0: Dim("rows")}, count, count)
    )
    for sizes in [(1, 3), (40, 70), (3, 0), (2, 1)]:
        compare(fast, FOLDS["index_add"], inputs(*sizes), target)


def test_a_gpu_leaves_many_single_elements_in_a_large_tensor_to_pytorch():
    inputs = torch.zeros(2000), torch.randint(9, (500,)), torch.randn(500)
    fast = build(
        lambda x, at, y: x.index_add(0, at, y * 2), inputs, "simulate", native=["index_add"]
    )
    assert "500 elements in a fixed order" in report_of(fast).native[0].reason
    assert_same(fast(*duplicate(inputs)), inputs[0].index_add(0, inputs[1], inputs[2] * 2))


LONG = {
    "index_add_": lambda x, at, y: x.index_add_(1, at, y * 2),
    "scatter_add": lambda x, at, y: x.scatter_add(1, (at + y.long()) % 9, y),
    "amax": lambda x, at, y: x.scatter_reduce(1, at.expand_as(y), y, "amax"),
    "mean": lambda x, at, y: x.scatter_reduce(1, at.expand_as(y), y, "mean"),
    "two indices": lambda x, at, y: x.index_put((at % 3, at), y[0], accumulate=True),
    "bytes": lambda x, at, y: x.char().index_add(1, at, y.char()),
    "bools": lambda x, at, y: (x > 3).index_add(1, at, y > 3),
    "bfloat16": lambda x, at, y: x.bfloat16().index_add(1, at, y.bfloat16()),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.sweep) if n else x for n, x in enumerate(LONG)]
)
def test_a_gpu_adds_a_long_run_of_duplicates_in_chunks(name):
    def inputs(count):
        return small(3, 9), torch.randint(9, (count,)), small(3, count)

    count = Dim("count")
    shapes = None, {0: count}, {1: count}
    fast = build(LONG[name], inputs(500), "simulate", dynamic_shapes=shapes)
    for given in map(inputs, (500, 128, 3, 0)):
        compare(fast, LONG[name], given, "simulate")
    x, at, y = inputs(500)
    at[-1] = 9
    if name != "scatter_add":
        with pytest.raises((IndexError, RuntimeError)):
            fast(x, at, y)


@pytest.mark.parametrize("rows", [2, pytest.param(1100, marks=pytest.mark.sweep)])
def test_a_gpu_fuses_the_gradient_of_an_embedding_of_many_tokens(rows):
    def gradient(grad, ids):
        return aten.embedding_dense_backward(grad * 0.5, ids, rows, 1, False)

    inputs = torch.randn(4, 1030, 16), torch.randint(rows, (4, 1030))
    fast = build(gradient, inputs, "simulate")
    assert_same(fast(*inputs), gradient(*inputs), atol=1e-4, rtol=1e-5)


@on_every_target
def test_indices_from_a_dynamic_arange_that_descends(target):
    def f(x):
        index = torch.arange(x.shape[0] - 1, -1, -2, device=x.device)
        return x.index_copy(0, index, x[: index.shape[0]] * 2), x * (x.shape[0] % -3)

    fast = build(f, (torch.randn(5, 3),), target, dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for rows in (5, 6, 40):
        compare(fast, f, (torch.randn(rows, 3),), target, exact=True)


@on_every_target
@pytest.mark.parametrize("columns", [1, 40])
def test_a_single_addition_that_needs_a_reduction_is_made_once(columns, target):
    def f(x, index):
        return x.index_add(0, index.amax(0, keepdim=True), x.sum(0, keepdim=True))

    given = torch.randint(9, (4, columns)), torch.tensor([0, 2, 1, 2, 0])
    compare(build(f, given, target), f, given, target, exact=True)


def test_a_tensor_takes_a_copy_of_itself_in_another_order():
    def permute(x, columns):
        return x.index_put_((torch.arange(3)[:, None], columns), x.clone())

    check(permute, torch.arange(12).view(3, 4), torch.tensor([1, 2, 3, 0]))


ONE_HOT = {
    "a number": lambda x, at, y: torch.zeros_like(x).scatter(1, at, -1.0) * x,
    "a tensor": lambda x, at, y: torch.full_like(x, 2).scatter(1, at, y) * x,
    "in place": lambda x, at, y: x.new_ones(x.shape).scatter_(1, at, y) * x,
}


@on_every_target
@pytest.mark.parametrize("name", ONE_HOT)
def test_one_element_in_each_row_of_a_constant(name, target):
    x, y = small(3, 9, 5), small(3, 1, 5)
    at = torch.randint(9, y.shape)
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    fast = build(ONE_HOT[name], (x, at, y), target, dynamic_shapes=sizes)
    assert_same(fast(x, at, y), ONE_HOT[name](x, at, y), exact=True)
    for bad in (-1, 9):
        with pytest.raises((IndexError, RuntimeError), match="index"):
            fast(x, torch.full_like(at, bad), y)


def test_a_one_hot_tensor_is_not_stored(tmp_path):
    inputs = small(3, 9, 5), torch.randint(9, (3, 1, 5)), small(3, 1, 5)
    build(ONE_HOT["a number"], inputs, kernels=1, dump_dir=tmp_path)
    (fused,) = tmp_path.glob("*/*-fuse.mlir")
    assert "fx.scatter" not in fused.read_text()
