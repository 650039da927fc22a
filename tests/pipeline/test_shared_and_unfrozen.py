"""Which weights `freeze` leaves live, and which of its new ones a model's graphs share."""

import copy
import cProfile
import gc
import io
import pstats
import weakref
from unittest import mock

import pytest
import torch
from harness import assert_same, native_ops, natively, report_of
from test_freezing import (
    CLOSE,
    Block,
    assert_near,
    counting_compiles,
    frozen,
    quantised,
    under_torch_compile,
)
from torch import nn

import fxmlir
from fxmlir.freezing import sharing

pytestmark = pytest.mark.usefixtures("inference")


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(32, 48)
        self.lora = nn.Sequential(nn.Linear(32, 24, bias=False), nn.Linear(24, 48, bias=False))

    def forward(self, x):
        return self.base(x) + self.lora(x)


def another_adapter():
    return {name: x for name, x in Adapted().state_dict().items() if "lora" in name}


def reloaded(fast):
    fxmlir.save(fast, file := io.BytesIO())
    return fxmlir.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("way", [lambda fast: fast, reloaded])
def test_adapters_are_swapped_over_a_packed_base(way):
    model, x = Adapted(), torch.randn(3, 32)
    fast = frozen(model, x, unfrozen=["*lora*"])
    assert not native_ops(fast) and report_of(fast).packed_bytes == model.base.weight.nbytes
    fast = way(fast)
    for assign in (False, True):
        adapter = another_adapter()
        model.load_state_dict(adapter, strict=False, assign=assign)
        if way is reloaded:
            assert not fast.load_state_dict(adapter, strict=False, assign=assign).unexpected_keys
        with natively():
            assert_same(fast(x), model(x), **CLOSE)


def test_the_base_stays_frozen():
    model, x = Adapted(), torch.randn(3, 32)
    with pytest.warns(UserWarning, match="'adapter' matches no weight"):
        fast = frozen(model, x, unfrozen=["*lora*", "adapter"])
    model.base.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"'base\.weight' changed"):
        fast(x)
    with pytest.raises(ValueError, match="unfrozen"):
        frozen(model, x, unfrozen="*lora*")


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_either_name_of_a_tied_weight_will_do(name):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(3, 32)
    model[1].weight = model[0].weight
    fast = frozen(model, x, unfrozen=[name])
    model[0].weight.mul_(2)
    assert_same(fast(x), model(x), **CLOSE)


def test_a_quantised_weight_can_stay_live():
    model, x = quantised("int4")
    fast = frozen(model, x, unfrozen=["2.weight"])
    model[2].weight.qdata.copy_(model[2].weight.qdata.flip(0))
    assert_near(fast(x), model(x))


@pytest.mark.parametrize("pattern", ["*lora*", "lora.?.weight"])
def test_torch_compile_swaps_adapters_without_compiling(pattern):
    model, x = Adapted(), torch.randn(3, 32)
    options = {"strict": True, "freeze": True, "unfrozen": [pattern]}
    fast = torch.compile(model, backend="fxmlir", options=options)
    with counting_compiles() as compiles:
        for assign in (False, True, False):
            assert_same(fast(x), model(x), **CLOSE)
            model.load_state_dict(another_adapter(), strict=False, assign=assign)
    assert compiles.call_count == 1


def held(fast):
    return {id(x) for x in fast.state_dict(keep_vars=True).values()}


def test_modules_of_one_model_share_their_new_weights():
    block, x = Block(), torch.randn(2, 64)
    first, second = frozen(block, x), frozen(lambda x: block(x) + 1, x[:1])
    assert held(first) == held(second)
    assert_same(second(x[:1]), block(x[:1]) + 1, **CLOSE)
    assert not held(first) & held(frozen(copy.deepcopy(block), x))
    block.up.weight.mul_(2)
    assert len(held(frozen(block, x)) - held(first)) == 1
    weights = list(map(weakref.ref, first.buffers()))
    del first, second
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_an_archive_of_a_models_halves_holds_each_weight_once():
    model, x = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)), torch.randn(2, 512)
    halves = {"both": frozen(model, x), "last": frozen(lambda x: model[1](x), x)}
    fxmlir.save(halves, file := io.BytesIO())
    assert len(file.getvalue()) < 1.05 * sum(weight.nbytes for weight in model.parameters())
    assert_same(fxmlir.load(io.BytesIO(file.getvalue()))["last"](x), model[1](x), **CLOSE)


def test_packed_codes_are_shared():
    model, x = quantised("int4")
    first, second = frozen(model, x), frozen(model, x)
    assert held(first) == held(second)


def test_the_graphs_of_torch_compile_share_theirs():
    block, made, shared = Block(), [], sharing.shared
    options = {"strict": True, "freeze": True}
    fast = torch.compile(block, backend="fxmlir", dynamic=False, options=options)
    with mock.patch.object(sharing, "shared", lambda *x: made.append(shared(*x)) or made[-1]):
        for x in (torch.randn(1, 64), torch.randn(2, 3, 64)):
            assert_same(fast(x), block(x), **CLOSE)
    assert len(made) == 2 * len(set(map(id, made))) == 10


class Deep(nn.Sequential):
    def __init__(self, layers):
        super().__init__(*(nn.Linear(32, 32) for _ in range(layers)))

    def forward(self, x, total):
        return total.add_(super().forward(x)) * 2


@pytest.mark.parametrize("entry", ["compile", "torch.compile"])
def test_a_calls_python_does_not_grow_with_its_weights(entry):
    counts = []
    for model in (Deep(2), Deep(6)):
        inputs = torch.randn(2, 32), torch.zeros(2, 32)
        torch.compiler.reset()
        fast = frozen(model, *inputs) if entry == "compile" else under_torch_compile(model)
        for _ in range(4):
            (profile := cProfile.Profile()).runcall(fast, *inputs)
        counts.append(pstats.Stats(profile).total_calls)
    assert counts[0] == counts[1]
