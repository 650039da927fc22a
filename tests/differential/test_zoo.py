"""Real architectures: they match eager, and little is left between their matmuls."""

from collections import Counter

import pytest
import torch
from harness import CUDA, device_of, eager, on_every_target
from profiling import fusible_ops

import fxmlir
from fxmlir.tools.bench import zoo


def sampled(*in_ci):
    return [pytest.param(n, marks=() if n in in_ci else pytest.mark.sweep) for n in zoo.MODELS]


def resized(name, inputs):
    """The example inputs, then one row, then a larger batch of other lengths."""
    varies = len(zoo.DYNAMIC[name][0][0]) > 1
    larger = [torch.cat([x, x[:1]]) for x in inputs]
    yield inputs
    yield [x[:1, :1] if varies else x[:1] for x in inputs]
    yield [torch.cat([x, x[:, :9]], 1) if varies else x for x in larger]


def assert_matches(got, want, dtype):
    """Against the output's scale, since a small logit is a sum of large terms.

    `dtype` is the model's: Mamba computes its logits in that, and returns them as float32.
    """
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    steps = 2 if dtype == torch.bfloat16 else 32  # of the dtype's precision
    assert (got - want).abs().max() <= steps * torch.finfo(dtype).eps * want.abs().max()


def run(name, dtype, dynamic, target, **options):
    if dynamic and torch.__version__ < "2.14":
        pytest.skip("this torch cannot export attention with a named dynamic length")
    module, inputs = zoo.MODELS[name](dtype)
    module, inputs = module.to(device_of(target)), [x.to(device_of(target)) for x in inputs]
    shapes = zoo.DYNAMIC[name] if dynamic else None
    fast = fxmlir.compile(
        module, inputs, dynamic_shapes=shapes, target=target, strict=True, **options
    )
    assert len(fast.meta["fxmlir_report"].calls) >= (3 if options.get("freeze") else 4)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for args in resized(name, inputs) if dynamic else [inputs]:
            assert_matches(fast(*args), eager(module, target)(*args), dtype)
    return module, fast, inputs


@pytest.mark.parametrize("every", [3, pytest.param(1, marks=pytest.mark.sweep)])
def test_static_float32_and_what_is_left_in_the_profile(every):
    before, after = Counter(), Counter()
    for name in list(zoo.MODELS)[::every]:
        module, fast, inputs = run(name, torch.float32, False, "cpu")
        before += fusible_ops(module, *inputs)
        after += fusible_ops(fast, *inputs)
    print(f"{after.total()} of {before.total()} left: {dict(after)}")
    assert after.total() <= 0.05 * before.total()


@on_every_target
@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [(torch.bfloat16, False), (torch.float32, True), (torch.bfloat16, True)],
    ids=str,
)
@pytest.mark.parametrize("name", sampled("gemma2"))
def test_matches_eager(name, dtype, dynamic, target):
    run(name, dtype, dynamic, target)


@pytest.mark.parametrize(
    ("option", "dynamic"),
    [
        pytest.param({"products": "fused"}, False, id="fused"),
        pytest.param({"freeze": True}, False, id="frozen", marks=pytest.mark.sweep),
        pytest.param({"freeze": True}, True, id="frozen, dynamic", marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("name", sampled("qwen3_next", "mamba2"))
@torch.no_grad()
def test_with_its_products(name, option, dynamic):
    run(name, torch.float32, dynamic, "cpu", **option)


@pytest.mark.parametrize("name", sampled("llama_sdpa"))
def test_saved_and_loaded(name, tmp_path):
    _, fast, inputs = run(name, torch.float32, True, "cpu")
    fxmlir.save(fast, tmp_path / "model.pt2")
    loaded = fxmlir.load(tmp_path / "model.pt2")
    for args in resized(name, inputs):
        assert torch.equal(loaded(*args), fast(*args))


@pytest.mark.parametrize("target", ["simulate", CUDA])
@pytest.mark.parametrize("name", sampled("phi3"))
def test_static_float32_in_gpu_kernels(name, target):
    run(name, torch.float32, False, target)
