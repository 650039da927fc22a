"""A float32 model that is compiled under autocast with `freeze=True`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import build, native_ops, natively, report_of
from torch import nn

import fxmlir

pytestmark = pytest.mark.usefixtures("inference")


def in_bfloat16():
    return torch.autocast("cpu", torch.bfloat16)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.last = nn.Parameter(torch.randn(32, 48) / 6)

    def forward(self, x):
        y = self.norm(x)
        heads = [f(y).unflatten(-1, (2, 16)).transpose(1, 2) for f in (self.q, self.k, self.v)]
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x, x @ self.last


def convolutions():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()
    model = nn.Sequential(*layers, nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16)).eval()
    for norm in (model[1], model[4]):
        for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)
    return model


# Each with its input's shape, and the number of its weights' elements that stay in float32.
MODELS = {"encoder": (Encoder, (2, 20, 32), 64), "convolutions": (convolutions, (2, 3, 9, 9), 0)}


def assert_as_close_as_eager(fast, model, x):
    exact = copy.deepcopy(model).double()(x.double())
    with in_bfloat16():
        results = fast(x), model(x), exact
    listed = (each if isinstance(each, tuple) else (each,) for each in results)
    for ours, eagers, want in zip(*listed, strict=True):
        assert (ours.dtype, ours.stride()) == (eagers.dtype, eagers.stride())
        assert (ours - want).norm() <= 2 * (eagers - want).norm()


@pytest.mark.parametrize("name", MODELS)
def test_it_holds_its_products_weights_in_bfloat16(name, tmp_path):
    make, shape, wide = MODELS[name]
    model = make()
    x = torch.randn(shape)
    with in_bfloat16():
        fast = build(model, (x,), freeze=True)
    fxmlir.save(fast, tmp_path / "model.pt2")
    for module in (fast, fxmlir.load(tmp_path / "model.pt2")):
        held = module.state_dict().values()
        assert sum(weight.numel() for weight in held if weight.dtype is torch.float32) == wide
        with natively():
            assert_as_close_as_eager(module, model, x)
    assert all(weight.dtype is torch.float32 for weight in model.parameters())
    assert not any("batch_norm" in op for call in report_of(fast).calls for op in call.ops)


def test_q_k_and_v_are_still_merged():
    with in_bfloat16():
        fast = build(Encoder(), (torch.randn(2, 20, 32),), freeze=True)
    biases = [w for w in fast.state_dict().values() if w.dim() == 1 and w.dtype is torch.bfloat16]
    assert sorted(map(len, biases)) == [32, 96]


def test_a_program_that_was_exported_under_autocast():
    model = Encoder()
    x = torch.randn(2, 20, 32)
    with in_bfloat16():
        exported = torch.export.export(model, (x,))
    fast = fxmlir.compile(exported, freeze=True, strict=True)
    assert not native_ops(fast)
    assert report_of(fast).folded_bytes < 0.6 * report_of(fast).dropped_bytes
    assert_as_close_as_eager(fast, model, x)


@pytest.mark.parametrize("name", MODELS)
def test_under_torch_compile(name):
    make, shape, _ = MODELS[name]
    model = make()
    fast = torch.compile(model, backend="fxmlir", options={"strict": True, "freeze": True})
    assert_as_close_as_eager(fast, model, torch.randn(shape))


def test_a_call_outside_autocast_is_an_error():
    x = torch.randn(2, 20, 32)
    with in_bfloat16():
        fast = build(Encoder(), (x,), freeze=True)
    with pytest.raises(RuntimeError, match=r"compiled with bfloat16.*freeze=True has cast"):
        fast(x)
