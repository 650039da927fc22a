"""Compiling leaves a model as it was, and the result keeps its state and follows its weights."""

import copy
import functools
import gc
import itertools
import random
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from harness import assert_same, natively, report_of
from test_arguments import compiled, either_way, reloaded
from torch import nn
from torch.utils._pytree import register_pytree_node

import fxmlir

randn = torch.randn


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("state", torch.zeros(4))

    def step(self, x):
        self.state += 1
        return self.linear(x).tanh() * self.state

    def forward(self, x):
        return self.step(x)


class Assigning(Counter):
    def step(self, x):
        before, self.state = self.state, self.state + x
        return before, self.linear(x).tanh() * self.state


class Swapping(Counter):
    def __init__(self):
        super().__init__()
        self.register_buffer("other", torch.ones(4))

    def step(self, x):
        self.state, self.other = self.other, self.state
        return self.linear(x).tanh() * self.state


class InAttribute(Counter):
    def __init__(self):
        super().__init__()
        self.count = torch.zeros(4)

    def step(self, x):
        self.count += 1
        return self.linear(x).tanh() * self.count


class Service:
    def __init__(self, model):
        self.models = {"spare": nn.Linear(4, 4), "main": model}

    def __call__(self, x):
        return self.models["main"](x)


def through_a_global(model):
    names = {"model": model, "__name__": "script"}
    exec("def helper(x): return model(x)\ndef predict(x): return helper(x)", names)
    return names["predict"]


WAYS = {
    "module": lambda model: model,
    "child": nn.Sequential,
    "method": lambda model: model.step,
    "closure": lambda model: lambda x: model.step(x),
    "decorated": lambda model: torch.no_grad()(lambda x: model(x)),
    "partial": lambda model: functools.partial(type(model).step, model),
    "object": Service,
    "global": through_a_global,
}


def tensors_of(model):
    return [*model.state_dict().values(), getattr(model, "count", None)]


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *((Assigning, way) for way in WAYS),
        *(
            (kind, way)
            for kind in (Counter, Swapping, InAttribute)
            for way in ("module", "closure")
        ),
    ],
)
def test_state_in_tensors_is_kept(kind, way):
    model = kind()
    reference = copy.deepcopy(model)
    fast = compiled(WAYS[way](model), x := randn(4))
    assert_same(tensors_of(model), tensors_of(reference), exact=True)
    assert len(list(fast.parameters())) == 2
    assert_same([fast(x) for _ in range(3)], [reference(x) for _ in range(3)])
    assert_same(tensors_of(model), tensors_of(reference))


def test_a_write_to_a_tensor_in_a_closure():
    count = torch.zeros(4)
    fast = compiled(lambda x: x * count.add_(1), x := randn(4))
    assert not count.any()
    assert_same([fast(x), fast(x), count], [x * 1, x * 2, torch.full((4,), 2.0)])


@pytest.mark.parametrize("is_read_first", [False, True])
def test_a_number_from_such_a_tensor_is_refused(is_read_first):
    count = torch.zeros(())

    def scale(x):
        before = count.item() if is_read_first else None
        count.add_(1)
        return x * (before if is_read_first else (count + 1).item())

    with pytest.raises(RuntimeError, match="a compiled module would not do"):
        fxmlir.compile(scale, (randn(4),))
    assert count == 0


def test_a_static_cache_is_traced_once():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    token = torch.ones(1, 1, dtype=torch.long)

    def stepper():
        cache = transformers.StaticCache(config=config, max_cache_len=8)
        model(token, past_key_values=cache)
        return lambda token: model(token, past_key_values=cache).logits

    with mock.patch.object(torch.export, "export", wraps=torch.export.export) as exports:
        fast, eager = compiled(stepper(), token), stepper()
    assert exports.call_count == 1
    assert_same([fast(token * n) for n in range(3)], [eager(token * n) for n in range(3)])


class Stateful(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.steps = 0
        self.history = []
        self.last = torch.zeros(4)
        self.info = types.SimpleNamespace(is_first=True)
        self.register_buffer("cache", torch.zeros(1, 4))

    def forward(self, x):
        return self.body(self, x)


def counts(self, x):
    self.steps += 1
    return x * 2 if self.steps < 100 else x * 3


def appends(self, x):
    self.history.append(1)
    return x * 2


def remembers(self, x):
    y, self.last = x - self.last, x
    return y


def grows(self, x):
    self.cache = torch.cat([self.cache, x[None]])
    return self.cache.sum(0)


def starts_otherwise(self, x):
    scale, self.info.is_first = 2 if self.info.is_first else 3, False
    return x * scale


def initialises(self, x):
    if self.info.is_first:
        self.info.is_first = False
        self.cache.copy_(x)
    return x * self.cache


def draws_in_python(self, x):
    return x * random.random()


REFUSED = {
    counts: "self.steps",
    appends: r"self.history\[1\]",
    remembers: "self.last",
    grows: "self.cache",
    starts_otherwise: "self.info.is_first",
    initialises: "self.info.is_first",
    draws_in_python: "Python state",
}


@pytest.mark.parametrize("body", REFUSED, ids=lambda body: body.__name__)
def test_other_state_is_refused_and_left_as_it_was(body):
    model = Stateful(body)
    before = dict(vars(model))
    with pytest.raises(RuntimeError, match=f"{REFUSED[body]}.* torch.compile"):
        fxmlir.compile(model, (randn(4),))
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())
    assert (model.history, model.info.is_first, model.cache.tolist()) == ([], True, [[0] * 4])


def test_state_in_other_kinds_of_place_is_refused():
    class Slots:
        __slots__ = ("count",)

    class Shared:
        count = 0

    slots, array, numbers = Slots(), np.zeros((2, 2)), itertools.count()
    slots.count = 0

    def in_slots(x):
        slots.count += 1
        return x * slots.count

    def in_a_class(x):
        Shared.count += 1
        return x * Shared.count

    def in_an_array(x):
        array[1, 0] += 1
        return x * float(array.sum())

    hidden = [lambda x: x * next(numbers), lambda x: x * float(np.random.rand())]
    for function in (in_slots, in_a_class, in_an_array, *hidden):
        with pytest.raises(RuntimeError, match="a compiled module would not do"):
            fxmlir.compile(function, (randn(4),))
    assert slots.count == Shared.count == array.sum() == 0


def test_state_in_a_closure_is_refused_and_left_as_it_was():
    total = torch.zeros(4)

    def accumulate(x):
        nonlocal total
        total = total + x
        return total * 2

    with pytest.raises(RuntimeError, match="changes total"):
        fxmlir.compile(accumulate, (randn(4),))
    assert total.tolist() == [0] * 4


def test_a_tensor_that_is_left_on_the_model_is_kept():
    def leaves_results(self, x):
        self.info.scratch = [x.sin(), x.cos()]
        self.loss = x.sum()
        return self.info.scratch[0] * self.info.scratch[1]

    model, reference, seen = Stateful(leaves_results), Stateful(leaves_results), {}
    model.register_forward_hook(lambda module, args, y: seen.update(y=y))
    fast = compiled(model, randn(4))
    assert not hasattr(model, "loss") and not seen
    for _ in range(2):
        assert_same(fast(x := randn(4)), y := reference(x))
        for other in (reloaded(fast), copy.deepcopy(fast)):
            assert_same(other(-x), -y)
        assert_same([model.loss, model.info.scratch], [reference.loss, reference.info.scratch])
        assert_same(seen["y"], y)


def caches(self, x):
    if not self.steps:
        self.steps = 1
        self.table = torch.arange(4).exp()
    return x.to(torch.float32) * self.table.float()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Stateful(caches),
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.Tanh()),
        lambda: nn.Sequential(nn.Tanh(), nn.LSTM(4, 4)),
    ],
    ids=["a lazy table", "weight norm", "LSTM"],
)
def test_state_that_changes_nothing_is_no_obstacle(make):
    model = make()
    fast = compiled(model, x := randn(3, 4))
    for _ in range(2):
        assert_same(fast(x), model(x), strides=False)


def test_a_result_whose_class_has_no_keys():
    class Output:
        def __init__(self, x):
            self.x = x

    register_pytree_node(Output, lambda o: ([o.x], None), lambda x, _: Output(*x))
    model = Stateful(lambda self, x: Output(caches(self, x)))
    assert_same(compiled(model, x := randn(4))(x).x, model(x).x)


@either_way
def test_changes_to_an_argument_are_kept(way):
    def step(x, cache, *, log):
        cache["sum"] = cache["sum"] + x
        cache["layers"][1] = cache["layers"][0] * 2
        log["last"] = x.sin()
        del log["spare"]
        return cache["sum"] * 2

    def state():
        return {"sum": torch.zeros(4), "layers": [torch.ones(4), torch.ones(4)]}

    example = state()
    fast = way(compiled(step, randn(4), example, kwargs={"log": {"spare": randn(1)}}))
    assert_same(example, state())
    ours, theirs = state(), state()
    layers = ours["layers"]
    for call in (fast, fast.forward, copy.deepcopy(fast)):
        x, logs = randn(4), [{"spare": randn(1)} for _ in range(2)]
        assert_same(call(x, ours, log=logs[0]), step(x, theirs, log=logs[1]))
        assert_same((ours, logs[0]), (theirs, logs[1]))
        assert ours["layers"] is layers and logs[0].keys() == {"last"}


# Following the model


def network():
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 8, bias=False)
    return nn.Sequential(*layers).eval()


def assign(model):
    model.load_state_dict({name: x + 1 for name, x in model.state_dict().items()}, assign=True)


def there_and_back(model):
    model.double().float()
    model[1].running_mean.add_(1)


CHANGES = {
    "assign": assign,
    "attribute": lambda model: setattr(model[0], "weight", nn.Parameter(randn(8, 8))),
    "dtype": there_and_back,
    "layer": lambda model: model.__setitem__(0, nn.Linear(8, 8)),
}


@pytest.mark.parametrize("way", ["module", "closure"])
def test_it_follows_weights_that_are_replaced(way):
    model, x = network(), randn(4, 8)
    fast = compiled(model if way == "module" else lambda x: model(x), x)
    outer = compiled(lambda x: fast(x) * 2, x)
    for change in CHANGES.values():
        twin, before = copy.deepcopy(fast), fast(x)
        change(model)
        with natively():
            assert_same([outer(x), fast(x), twin(x)], [model(x) * 2, model(x), before])
    assign(model)
    assert_same(reloaded(fast)(x), model(x))
    assign(model)
    assert_same(next(iter(fast.state_dict().values())), model[0].weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.__setitem__(2, nn.ReLU()), "'2' has been replaced"),
        (lambda model: setattr(model[3], "bias", nn.Parameter(randn(8))), "'3.bias' has been"),
        (lambda model: setattr(model[3], "weight", nn.Parameter(randn(2, 8))), "has become"),
        (nn.utils.parametrizations.weight_norm, "'3' .*|'3.weight' has been replaced"),
    ],
)
def test_a_change_that_it_cannot_follow_is_an_error(change, message):
    model, x = network(), randn(4, 8)
    fast = compiled(model, x)
    change(model[3] if change is nn.utils.parametrizations.weight_norm else model)
    with pytest.raises(RuntimeError, match=message):
        fast(x)


def test_it_follows_them_under_torch_compile():
    model, x = network(), randn(4, 8)
    torch.compiler.reset()
    again = torch.compile(compiled(model, x), backend="eager")
    for _ in range(3):
        assert_same([again(x), again(x)], [model(x), model(x)])
        assign(model)


def test_it_follows_weights_that_the_model_has_not_registered():
    outside = nn.Linear(4, 4)
    model = Stateful(lambda self, x: outside(x).tanh() * self.history[0])
    model.history.append(randn(4))
    fast = compiled(model, x := randn(4))
    for _ in range(2):
        assert_same(fast(x), model(x))
        outside.weight, model.history[0] = nn.Parameter(randn(4, 4)), randn(4)


def test_tied_weights():
    model, x = network(), randn(4, 8)
    model[3].weight = model[0].weight
    fast = compiled(model, x)
    model[3].weight = model[0].weight = nn.Parameter(randn(8, 8))
    assert_same(fast(x), model(x))
    model[3].weight = nn.Parameter(randn(8, 8))
    with pytest.raises(RuntimeError, match="stopped being tied"):
        fast(x)


def test_it_does_not_keep_the_model_alive():
    model, x = network(), randn(4, 8)
    fast, expected, reference = compiled(lambda x: model(x), x), model(x), weakref.ref(model)
    model = None
    gc.collect()
    assert reference() is None
    assert_same(fast(x), expected)


# Modes


class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.rand(()).round() if self.training else x


@either_way
@pytest.mark.parametrize(
    "make",
    [
        nn.Dropout,
        lambda: nn.BatchNorm1d(4),
        DropPath,
        lambda: nn.TransformerEncoderLayer(4, 1, 4),
    ],
)
def test_a_call_in_the_other_mode_is_an_error(make, way):
    model, x = nn.Sequential(make(), nn.Tanh()), randn(3, 4)
    model[0].eval()  # and its parent is left as it was made
    fast = way(compiled(model, x))
    assert not fast.training
    parent = nn.Sequential(fast).train()
    with pytest.raises(RuntimeError, match=r"compiled in eval mode, and train\(\) cannot"):
        parent(x)
    assert_same(parent.eval()(x), model(x))


def test_python_that_trains_is_refused_in_eval_mode():
    fast = compiled(nn.Sequential(DropPath(), nn.Tanh()), x := randn(3, 4))
    with pytest.raises(RuntimeError, match="cannot change what DropPath '0' does"):
        fast.eval()(x)


def test_a_mode_that_does_not_matter():
    model = nn.Sequential(nn.Dropout(0), nn.LayerNorm(4), nn.InstanceNorm1d(3)).eval()
    fast = compiled(model, x := randn(3, 4))
    for mode in (True, False):
        assert_same(fast.train(mode)(x), model.train(mode)(x))
    assert report_of(fast).calls
