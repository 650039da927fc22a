"""Seeded random programs of views, reductions, indexing and mutation, against eager.

They compute on small integers, so that every result must be exact whatever the order of a sum.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import CUDA, compare, device_of, duplicate
from torch.export import Dim

import fxmlir

SIZES = [1, 2, 3, 4, 6, 8, 12, 33, 64]


def reshape(rng, x, _):
    dim = rng.randrange(x.dim())
    factor = rng.choice([n for n in (1, 2, 3, 4) if x.shape[dim] % n == 0])
    return rng.choice(
        [f"x.unflatten({dim}, (-1, {factor}))", f"x.flatten({dim})", f"x.flatten(0, {dim})"]
    )


def window(rng, x, _):
    dim = rng.randrange(x.dim())
    start, step = rng.randrange(x.shape[dim]), rng.choice([1, 1, 2])
    return f"x[{':, ' * dim}{rng.choice([f'{start}::{step}', f':{start + 1}', str(start), '-1:'])}]"


def reduction(rng, x, _):
    dims = rng.sample(range(x.dim()), rng.randint(1, min(x.dim(), 2)))
    kind = rng.choice(["sum", "amax", "amin"])
    keep = f"x.{kind}({dims}, keepdim=True)"
    return rng.choice(
        [f"x.{kind}({dims}) % 7", f"(x - {keep}) % 7", f"x.argmax({dims[0]})", f"{keep} % 5"]
    )


def template(text):
    def step(rng, x, _):
        dims = {name: rng.randrange(x.dim()) for name in "ab"}
        return text.format(**dims, n=rng.randint(1, 3))

    return step


STEPS = [reshape, window, reduction] * 3 + [
    template(text)
    for text in (
        *("x + y", "x * y % 11", "torch.where(x > y, x, y + {n})", "x * {n} - 1", "x.maximum(y)")
        * 2,
        *(
            "x.transpose({a}, {b})",
            "x.flip({a})",
            "x.roll({n}, {a})",
            "x.contiguous()",
            "x.clone()",
        ),
        *("torch.cat([x, y], {a})", "torch.cat([x * 2, x], {a})", "torch.stack([x, -x], {a})"),
        *("F.pad(x, ({n}, 1), value=2)", "x.repeat_interleave({n}, {a})", "x.unsqueeze({a})"),
        *("x.unsqueeze({a}) * x.unsqueeze({b}) % 5", "x.tril({n})", "x.cumsum({a}) % 9"),
        *(
            "x.index_select({a}, y.flatten()[:5].long() % x.shape[{a}])",
            "x.gather({a}, x.long() % x.shape[{a}])",
        ),
        *("x.int()", "x.double()", "x.float()", "(x % 8).bfloat16().float()"),
        *(
            "x.add_({n})",
            "x.copy_(x.flip({a}) + 1)",
            "x.sub_(y * 1)",
            "x.fill_({n})",
            "x.cumsum_({a}).remainder_(9)",
        ),
    )
]


def generate(seed):
    """The source of a function of three tensors, and inputs for it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
    shapes = [shape, shape[::-1], [rng.choice([1, n]) for n in shape]]
    inputs = [torch.randint(-4, 5, s).to(rng.choice([torch.float32, torch.int64])) for s in shapes]
    inputs[1] = inputs[1].permute(*range(len(shape))[::-1])
    values, lines = list(duplicate(inputs)), []
    for _ in range(rng.randint(3, 22)):
        i, j = rng.randrange(max(len(values) - 4, 0), len(values)), rng.randrange(len(values))
        if not 0 < values[i].dim() < 5 or values[i].numel() > 5000:
            i = rng.randrange(3)
        text = rng.choice(STEPS)(rng, values[i], values[j])
        try:
            result = eval(text, {"torch": torch, "F": F, "x": values[i], "y": values[j]})
        except (RuntimeError, IndexError):
            continue
        if result.numel() <= 50_000:
            lines.append(f"x, y = v{i}, v{j}; v{len(values)} = {text}")
            values.append(result)
    kept = sorted({len(values) - 1, *rng.choices(range(len(values)), k=2)})
    lines.append(f"return {', '.join(f'v{i}' for i in kept)}, v0 + 1")
    return "\n    ".join(["def f(v0, v1, v2):", *lines]), tuple(inputs)


def run(seed, target):
    source, inputs = generate(seed)
    names = {"torch": torch, "F": F}
    exec(source, names)
    shapes = [dict.fromkeys(range(x.dim()), Dim.AUTO) for x in inputs] if seed % 3 == 0 else None
    try:
        examples = duplicate(inputs, device_of(target))
        fast = fxmlir.compile(
            names["f"], examples, dynamic_shapes=shapes, target=target, strict=True
        )
        assert fast.meta["fxmlir_report"].calls
        compare(fast, names["f"], inputs, target, rtol=0, atol=0)
    except Exception as error:
        error.add_note(f"seed {seed}, shapes {[tuple(x.shape) for x in inputs]}\n{source}")
        raise


@pytest.mark.parametrize(
    ("target", "count"),
    [("cpu", 60), ("interpret", 30), pytest.param("cuda", 30, marks=CUDA.marks)],
)
def test_sample(target, count):
    for seed in range(count):
        run(seed, target)


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(100, 2100, 100))
def test_sweep(first):
    for seed in range(first, first + 100):
        run(seed, "interpret" if seed % 4 == 0 else "cpu")
