"""Random programs, as users hold them: with dicts, keywords, constants, methods and state.

Each program's inputs are spread over containers, buffers and attributes. It is called with its
dicts in other orders, with other constants, and after its model has been given other tensors.
"""

import enum
import functools
import random
import zlib

import hypothesis
import pytest
import torch
from harness import assert_same, duplicate
from test_random_programs import assert_agree, assert_fused, fuzz

import fxmlir
from fxmlir.api import as_module

Choice = enum.IntEnum("Choice", ["FIRST", "SECOND"])
PLACES = ("positional", "dict", "list", "keyword", "buffer", "attribute")
CONSTANTS = [(None, 1), (Choice.FIRST, Choice.SECOND), (True, False), ("a", "b"), (2, 3)]


class Model(torch.nn.Module):
    """Gathers a program's inputs, counts its calls in some way, and gives a twin of an input."""

    def __init__(self, program, places, counter, constant):
        super().__init__()
        self.function, self.places = program.function, places
        self.counter, self.constant = counter, constant
        self.inner = torch.nn.Module()
        self.inner.register_buffer("calls", torch.zeros(2))
        self.hold(program.arguments())

    def hold(self, inputs):
        for at, (place, x) in enumerate(zip(self.places, duplicate(inputs), strict=True)):
            if place == "buffer":
                self.inner.register_buffer(f"v{at}", x)
            elif place == "attribute":
                setattr(self.inner, f"v{at}", x)

    def count(self, named):
        if self.counter == "write":
            self.inner.calls += 1
        elif self.counter == "assign":
            self.inner.calls = self.inner.calls + 1
        elif self.counter == "argument":
            named["calls"] = named["calls"] + 1
        return self.inner.calls + named["calls"]

    def run(self, first, named, listed, constant, *, second, keywords):
        found = {"positional": first, "dict": named, "list": listed, "keyword": keywords}
        inputs = [
            found[place][at] if place in found else getattr(self.inner, f"v{at}")
            for at, place in enumerate(self.places)
        ]
        exact, close = self.function(*inputs)
        is_traced = type(constant) is type(self.constant) and constant == self.constant
        return (exact, self.count(named) * (2 if is_traced else 3), named["twin"] - second), close

    forward = run


WAYS = [
    lambda model: model,
    lambda model: model.run,
    lambda model: functools.partial(Model.run, model),
    lambda model: lambda *args, **kwargs: model(*args, **kwargs),
]


def call_for(program, places, constant, draw, twins):
    inputs = duplicate(program.arguments())

    def taken(place):
        return [x if own == place else None for own, x in zip(places, inputs, strict=True)]

    def shuffled(items):
        return dict(draw.sample(items, len(items)))

    named = [*enumerate(taken("dict")), ("calls", torch.zeros(2)), ("twin", twins[0])]
    keywords = [("second", twins[1]), ("keywords", shuffled(list(enumerate(taken("keyword")))))]
    return (tuple(taken("positional")), shuffled(named), taken("list"), constant), shuffled(
        keywords
    )


def state_of(model):
    held = {**dict(model.inner.named_buffers()), **vars(model.inner)}
    return [x for _, x in sorted(held.items()) if isinstance(x, torch.Tensor)]


def outcome(function, model, call):
    args, kwargs = duplicate(call)
    exact, close = function(*args, **kwargs)
    named = sorted(args[1].items(), key=lambda item: str(item[0]))
    return (exact, args[0], [x for _, x in named], args[2], state_of(model)), close


def check_as_called(program, target):
    draw = random.Random(zlib.crc32(repr(program).encode()))
    places = [draw.choice(PLACES) for _ in program.inputs]
    constant, other_constant = draw.choice(CONSTANTS)
    settings = program, places, draw.choice(["write", "assign", "argument"]), constant
    example = call_for(program, places, constant, draw, [torch.randn(3)] * 2)
    try:
        graph = torch.export.export(as_module(program.function), program.arguments()).module()
        found, expected = (f(*program.arguments()) for f in (graph, program.function))
        assert_agree(found, expected, strides=False)
    except Exception:
        hypothesis.reject()  # export itself fails on the program, or changes it
    ours, theirs = Model(*settings), Model(*settings)
    options = {"target": target, "strict": True, **program.options}
    fast = assert_fused(fxmlir.compile(draw.choice(WAYS)(ours), *example, **options))
    assert_same(state_of(ours), state_of(theirs), exact=True)
    other = program
    for _ in range(3):
        if other.first_unpromised() is None:
            for model in (ours, theirs):
                model.hold(other.arguments())
            call = call_for(other, places, constant, draw, [torch.randn(3), torch.randn(3)])
            assert_agree(outcome(fast, ours, call), outcome(theirs, theirs, call), strides=False)
        other = other.resized({})
    args, kwargs = call_for(program, places, other_constant, draw, [torch.randn(3)] * 2)
    with pytest.raises(RuntimeError, match="compiled for"):
        fast(*args, **kwargs)


def test_sample():
    assert fuzz(check_as_called, "cpu", 12, seed=0) > 6


@pytest.mark.sweep
@pytest.mark.parametrize("number", range(1, 11))
def test_sweep(number):
    count = fuzz(check_as_called, "cpu", 60, seed=number)
    print(f"round {number}: {count} different programs", flush=True)
    assert count >= 50
