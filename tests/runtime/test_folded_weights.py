"""However a folded or packed weight is written, no call gives the old answer."""

import copy
import gc
from unittest import mock

import pytest
import torch
from harness import assert_same
from test_arguments import compiled, reloaded
from torch import nn

import fxmlir
from fxmlir.freezing import writes

CLOSE = {"atol": 1e-4, "rtol": 1e-4, "strides": False}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 16), nn.Tanh()
    return nn.Sequential(*layers).eval()


def images():
    return torch.randn(40, 3, 8, 8)


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def one_element(model):
    model[0].weight.data[3, 1, 1, 1] += 1


def through_numpy(model):
    model[0].weight.detach().numpy()[0] += 1


def by_a_kernel(model):
    weight = model[0].weight.detach()
    fxmlir.compile(lambda w: w.mul_(2), (weight.clone(),), strict=True)(weight)


WRITES = {
    "data": one_element,
    "numpy": through_numpy,
    "fused optimizer": fused_step,
    "statistics": lambda model: model.train()(images() * 3 + 2).sum() and model.eval(),
    "kernel": by_a_kernel,
    "replaced": lambda model: model.load_state_dict(network().state_dict(), assign=True),
}


def frozen(function, x):
    fast = compiled(function, x, freeze=True)
    fast(x)
    return fast


def assert_refused(fast, x):
    with pytest.raises(RuntimeError, match="changed after freeze=True"):
        fast(x)


@pytest.mark.parametrize("write", WRITES)
def test_each_way_to_write(write):
    model, x = network(), images()
    modules = frozen(model, x), frozen(model.forward, x), frozen(lambda x: model(x), x)
    gc.collect()
    WRITES[write](model)
    for fast in modules:
        assert_refused(fast, x)


def test_torch_compile_follows_each():
    model, x = network(), images()
    torch.compiler.reset()
    fast = torch.compile(model, backend="fxmlir", options={"freeze": True, "strict": True})
    for write in WRITES.values():
        fast(x)
        write(model)
        assert_same(fast(x), model(x), **CLOSE)


def test_a_model_made_under_inference_mode():
    with torch.inference_mode():
        model, x = network(), images()
        fast = frozen(model, x)
        model.load_state_dict(network().state_dict())
        assert_refused(fast, x)


def test_a_weight_that_is_only_packed_is_watched():
    model, x = network(), images()
    fast = frozen(model, x)
    model[3].weight.data[0, 0] += 1
    with pytest.raises(RuntimeError, match=r"'3\.weight' changed"):
        fast(x)


def test_an_array_from_before_is_watched():
    model, x = network(), images()
    array = model[0].weight.detach().numpy()
    fast = frozen(model, x)
    array[0] += 1
    assert_refused(fast, x)


def test_weights_that_each_call_must_read_are_named_once(recwarn):
    model, x = nn.Linear(512, 1024), torch.randn(2, 512)
    fast = frozen(model, x)
    array = model.weight.detach().numpy()
    with pytest.warns(UserWarning, match="reads 2 MiB .* 'weight' .* NumPy"):
        fast(x)
    assert_same(fast(x), model(x), **CLOSE)
    assert not [warning for warning in recwarn if "NumPy" in str(warning.message)]
    array[0] += 1
    assert_refused(fast, x)


def from_a_mapped_file(path):
    model = network()
    torch.save(network().state_dict(), path)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return model


@pytest.mark.parametrize("source", ["memory", "mapped file", "shared memory", "archive"])
def test_only_memory_that_others_may_write_is_read_in_each_call(source, tmp_path):
    model = from_a_mapped_file(tmp_path / "weights") if source == "mapped file" else network()
    if source == "shared memory":
        model.share_memory()
    fast = frozen(model, x := images())
    fast = reloaded(fast) if source == "archive" else fast
    torch.save(model.state_dict(), tmp_path / "a reader")
    assert_same(fast(x), model(x), **CLOSE)
    with mock.patch.object(writes, "fingerprint", wraps=writes.fingerprint) as reads:
        assert_same(fast(x), model(x), **CLOSE)
    assert reads.called == (source == "shared memory")
    if source != "archive":
        one_element(model)
        assert_refused(fast, x)


def test_a_second_module_does_not_hide_a_write_from_the_first():
    model, x = network(), images()
    first = frozen(model, x)
    one_element(model)
    second = frozen(model, x)
    assert_same(second(x), model(x), **CLOSE)
    assert_refused(first, x)


class Decaying(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x * self.rate.exp().softmax(0) + torch.tensor([2.0]).sin()


FOLD = {"transforms": {"fold_constants": {"enabled": True}}}


@pytest.mark.parametrize("way", [lambda fast: fast, copy.deepcopy, reloaded])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_fold_constants_does_not_go_stale(way, is_replaced):
    model, x = Decaying(), torch.randn(8)
    fast = way(compiled(model, x, **FOLD))
    assert_same(fast(x), model(x))
    fast.load_state_dict(Decaying().state_dict(), assign=is_replaced)
    with pytest.raises(RuntimeError, match="'rate' changed after fold_constants"):
        fast(x)


def test_fold_constants_under_torch_compile():
    model, x = Decaying(), torch.randn(8)
    fast = torch.compile(model, backend="fxmlir", options={"strict": True, **FOLD})
    for _ in range(2):
        assert_same(fast(x), model(x))
        model.rate.normal_()


@pytest.mark.parametrize("options", [{}, {"freeze": True}, FOLD], ids=["plain", "frozen", "folded"])
def test_verify_leaves_the_weights_as_eager_does(options):
    model, x = network().train(), images()
    reference, weights = copy.deepcopy(model), list(model.parameters())
    fast = compiled(model, x, verify=True, **options)
    assert_same(fast(x), reference(x), **CLOSE)
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert_same(weights, list(reference.parameters()), exact=True)
    assert_same(model.state_dict(), reference.state_dict())
