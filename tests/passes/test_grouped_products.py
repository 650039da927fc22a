"""Mixtures of experts: products whose rows choose their matrix, and the sort that groups them."""

import itertools

import pytest
import torch
from accuracy import MACHINES, codes, on_machine
from guard_pages import fenced
from harness import assert_same, build, report_of
from torch.export import Dim

import fxmlir

moe = pytest.importorskip("transformers.integrations.moe")
grouped_mm = torch.ops.transformers.grouped_mm_fallback


def small(*shape, dtype=torch.float32):
    """Every order of summation gives the same bits."""
    return codes(*shape, low=-2, high=3).to(dtype)


def ends_of(counts):
    return torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32)


class Experts(torch.nn.Module):
    def __init__(self, dtype, product=grouped_mm, columns=64, depth=104):
        super().__init__()
        self.product = product
        self.register_buffer("weight", small(4, columns, depth, dtype=dtype))

    def forward(self, x, ends):
        gate, up = self.product(x, self.weight.mT, ends).chunk(2, -1)
        return gate.relu() * up


class QuantisedExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", codes(4, 32, 4, 32, low=-2, high=3))
        self.register_buffer("scales", small(4, 32, 4, 1, dtype=torch.bfloat16))

    def forward(self, x, ends):
        return grouped_mm(x, (self.codes.to(x.dtype) * self.scales).flatten(2).mT, ends) + 1


COUNTS = [(3, 0, 197, 5), (0, 1, 0, 1), (0, 0, 0, 7), (2, 2, 2, 2), (1, 0, 0, 0)]
ROWS = ({0: Dim("rows")}, None)


def check(model, dtype, depth, target="cpu", counts=COUNTS, **options):
    example = small(9, depth, dtype=dtype), ends_of((3, 1, 4, 1))
    fast = build(model, example, target, kernels=1, dynamic_shapes=ROWS, **options)
    for each in counts:
        given = fenced(small(sum(each), depth, dtype=dtype), "end"), ends_of(each)
        assert_same(fast(*given), model(*given), exact=True)
    return fast


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"freeze": True}),
        (torch.bfloat16, {"freeze": True}),
        (torch.float32, {"products": "fused"}),
    ],
)
@torch.no_grad()
def test_any_groups_of_any_rows(dtype, options):
    fast = check(Experts(dtype), dtype, 104, **options)
    assert bool(report_of(fast).packed_bytes) == ("freeze" in options)


@pytest.mark.sweep
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("options", [{"freeze": True}, {"products": "fused"}])
@pytest.mark.parametrize(("columns", "depth"), [(10, 7), (96, 900), (1200, 64)])
@torch.no_grad()
def test_on_each_machine(machine, dtype, options, columns, depth):
    with on_machine(machine):
        check(Experts(dtype, grouped_mm, columns, depth), dtype, depth, **options)


@torch.no_grad()
def test_atens_op_is_saved_and_loaded(tmp_path):
    model = Experts(torch.bfloat16, torch._grouped_mm)
    given = small(9, 104, dtype=torch.bfloat16), ends_of((3, 0, 5, 1))
    fxmlir.save(build(model, given, kernels=1, freeze=True), tmp_path / "experts.pt2")
    assert_same(fxmlir.load(tmp_path / "experts.pt2")(*given), model(*given), exact=True)


@pytest.mark.parametrize("target", ["cpu", "simulate"])
@torch.no_grad()
def test_quantised_experts(target):
    model = QuantisedExperts()
    fast = check(model, torch.bfloat16, 128, target, [(3, 0, 20, 1)], freeze=True)
    if target == "cpu":
        assert report_of(fast).packed_bytes == model.codes.nbytes // 2 + model.scales.nbytes


@torch.no_grad()
def test_an_expert_that_is_not_chosen_is_not_used_and_spare_rows_are_zeros():
    model = Experts(torch.float32)
    model.weight[1] = torch.nan
    given = small(9, 104), ends_of((3, 0, 2, 1))
    fast = build(model, given, kernels=1, products="fused")
    assert_same(fast(*given), model(*given), exact=True)
    assert not fast(*given)[6:].any()
    beyond = given[0], ends_of((3, 0, 50, 1))
    assert_same(fast(*beyond), model(*beyond), exact=True)
    with pytest.raises(IndexError):
        fast(given[0], torch.tensor([5, 2, 7, 9], dtype=torch.int32))


@torch.no_grad()
def test_rows_that_are_read_out_of_order_are_stored_first():
    def shuffled(x, weight, ends):
        y = grouped_mm(x, weight, ends)
        return y[2:] + y[:-2], y.flip(0), y + grouped_mm(x, weight, ends // 2)

    given = small(9, 24), small(4, 24, 16), ends_of((3, 0, 5, 1))
    assert_same(build(shuffled, given, products="fused")(*given), shuffled(*given), exact=True)


@pytest.mark.parametrize(("target", "descending"), [("cpu", False), ("interpret", True)])
def test_chosen_experts_are_sorted_by_counting(target, descending):
    def route(scores):
        weights, experts = scores.topk(2)
        weights /= weights.sum(-1, keepdim=True)
        return weights, *experts.flatten().sort(stable=True, descending=descending)

    shapes = ({0: Dim("tokens")},)
    example = (torch.randn(50, 6),)
    fast = build(route, example, target, products="fused", dynamic_shapes=shapes)
    for tokens in (0, 1, 50, 301):
        scores = torch.randn(tokens, 6)
        assert_same(fast(scores), route(scores))
