"""PyTorch's sample inputs, in other layouts and with elements that eager may refuse."""

import contextlib
import itertools
import math

import pytest
import torch
from harness import duplicate, has_strides_of
from test_opinfo import EVERY_ENTRY, as_function, channels_last, exported_or_none, fails
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import fxmlir

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]
PARTS = 12
in_parts = pytest.mark.parametrize("part", range(PARTS))


def some_samples(op, dtype, keep):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    found = [as_function(op, s) for s in itertools.islice(op.sample_inputs("cpu", dtype), 100)]
    found = [(f, xs) for f, xs in found if xs and all(x.layout == torch.strided for x in xs)]
    found = [(f, xs) for f, xs in found if keep(xs)]
    return found[:: max(len(found) // 5, 1)][:6]


def column_major(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def as_images(x):
    sizes = (2, 3, 2)[: 4 - x.dim()] if 0 < x.dim() < 4 else ()
    return channels_last(x.expand((*sizes, *x.shape)))


def layouts(inputs):
    first, *others = inputs
    for change in (column_major, as_images):
        yield change(first), *others
        if others:
            yield first, *map(change, others)
            yield tuple(map(change, inputs))


def is_traced_wrongly(function, inputs, want):
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with contextlib.suppress(Exception), mode, enable_python_dispatcher():
        return not all(map(has_strides_of, function(*map(mode.from_tensor, inputs)), want))
    return False


@in_parts
def test_strides_that_tracing_gets_wrong_are_corrected(part):
    wrong, tried = [], 0
    for op in EVERY_ENTRY[part::PARTS]:
        dtype = torch.float32 if torch.float32 in op.supported_dtypes("cpu") else torch.int64
        for plain, given in some_samples(op, dtype, lambda xs: xs[0].dim() > 1):

            def function(*tensors, plain=plain):
                return [x * 2 for x in tree_leaves(plain(*tensors)) if torch.is_tensor(x)]

            for inputs in (inputs for inputs in layouts(given) if not fails(function, inputs)):
                tried += 1
                want = function(*duplicate(inputs))
                is_suspect = is_traced_wrongly(function, inputs, want)
                if exported := is_suspect and exported_or_none(function, inputs):
                    got = fxmlir.fuse(exported, strict=True)[0](*duplicate(inputs))
                    if not all(map(has_strides_of, got, want)):
                        wrong.append(f"{op.full_name}: {[(x.shape, x.stride()) for x in inputs]}")
    assert tried and not wrong, "\n".join(wrong)


def with_one_odd_element(inputs):
    for position, x in enumerate(inputs):
        odd = (-1, -1000, 0, 2, 1000, *((math.nan, math.inf) if x.is_floating_point() else ()))
        for value in odd if x.numel() and x.element_size() > 1 else ():
            changed = duplicate(inputs)
            changed[position][(-1,) * x.dim()] = value
            yield changed


@in_parts
def test_elements_that_eager_refuses_are_refused(part):
    """LAPACK is left out, and so is `linspace`, which converts NaN to an integer."""
    computed, tried = [], 0
    others = ("linalg", "_segment", "pca", "svd", "linspace")
    for op in (op for op in EVERY_ENTRY[part::PARTS] if not op.name.startswith(others)):
        for dtype in (torch.float32, torch.int64):
            for function, inputs in some_samples(op, dtype, lambda xs: True):
                refused = [xs for xs in with_one_odd_element(inputs) if fails(function, xs)]
                if not refused or fails(function, inputs):
                    continue
                if exported := exported_or_none(function, inputs):
                    tried += len(refused)
                    fast = fxmlir.fuse(exported, strict=True)[0]
                    computed += [f"{op.full_name}: {xs}" for xs in refused if not fails(fast, xs)]
    assert tried and not computed, "\n".join(computed)
