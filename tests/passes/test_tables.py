"""Tensors that all go through the same ops are the rows of a table, and are compiled once."""

import io
import random
from collections import Counter

import pytest
import torch
from harness import (
    assert_same,
    build,
    check,
    compare,
    host_steps,
    natively,
    on_every_target,
    report_of,
)
from profiling import reports
from torch.export import Dim

import fxmlir
from fxmlir.dialects.core import ops
from fxmlir.passes import manager
from fxmlir.passes.fuse import limits
from fxmlir.passes.tables.rows import FEWEST
from fxmlir.runtime.kernel import kernels
from fxmlir.tools import opt

PIPELINE = [f"--{name}" for name in manager.GRAPH_PIPELINE]


def tensors(count, dtype=torch.float32):
    """Of several ranks, and no two of one size."""
    shapes = [[(7 * i + 2,), (16, 1 + i), (2, 3 + i, 1, 3)][i % 3] for i in range(count)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def counters(count):
    return [torch.tensor(float(i)) for i in range(count)]


def tables_in(fast):
    return sum("fx.table" in kernel.text for kernel in kernels.called_by(fast))


def descend(weights, gradients, steps, rate):
    decay = 1 - rate * 0.125
    for weight, gradient, step in zip(weights, gradients, steps, strict=True):
        step += 1
        weight.mul_(decay)
        weight.sub_(gradient * (rate / step))


def for_descent(count, dtype=torch.float32):
    return tensors(count, dtype), tensors(count, dtype), counters(count), torch.tensor(0.3)


@on_every_target
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.sweep)], ids=str
)
def test_rows_with_scalars_of_their_own_and_shared_ones(dtype, target):
    inputs = for_descent(9, dtype)
    fast = build(descend, inputs, target, kernels=2)
    assert tables_in(fast) == 1
    assert not host_steps(fast)
    with natively():
        compare(fast, descend, inputs, target, exact=True)


def clip(gradients):
    total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (1 / total).clamp(max=1))
    return total


@on_every_target
def test_clipping_by_the_norm(target):
    fast = check(clip, [*tensors(8), torch.randn(40_000)], target=target, kernels=3)
    assert tables_in(fast) == 2


def normalise(xs):
    shifted = [x - x.mean() for x in xs]
    return [x / x.abs().max() for x in shifted], [x.amin() for x in shifted]


@on_every_target
@pytest.mark.sweep
def test_results_keep_their_shapes_and_strides(target):
    xs = tensors(9)
    xs[1] = xs[1].t()
    xs[2] = xs[2].contiguous(memory_format=torch.channels_last)
    assert tables_in(check(normalise, xs, target=target, kernels=1)) == 1


def average(xs, ys):
    torch._foreach_lerp_(xs, ys, 0.25)


@pytest.mark.sweep
def test_each_dtype_has_a_table_and_odd_tensors_have_none():
    xs = [*tensors(8), *tensors(8, torch.bfloat16)]
    ys = [x.flip(0) for x in xs]
    odd = [
        (torch.randn(1).bfloat16(), torch.randn(1).bfloat16()),
        (torch.randn(()), torch.randn(())),
        (torch.randn(0, 3), torch.randn(0, 3)),
        (torch.randn(4, 5), torch.randn(5, 4).t()),
        (torch.randn(4, 5), torch.randn(5)),
        (torch.randn(12)[::2], torch.randn(12)[::2]),
    ]
    for at, (x, y) in enumerate(odd):
        xs.insert(3 * at, x)
        ys.insert(3 * at, y)
    assert tables_in(check(average, xs, ys, exact=True)) == 2


@pytest.mark.sweep
def test_other_strides_and_overlaps_in_a_call():
    xs, ys = tensors(8), tensors(8)
    fast = build(average, (xs, ys), kernels=1)
    xs[1] = torch.randn(2, 16).t()
    ys[0] = torch.randn(4)[::2]
    compare(fast, average, (xs, ys), exact=True)
    ys[3] = xs[6][:23]
    compare(fast, average, (xs, ys), exact=True)


@pytest.mark.sweep
def test_a_large_value_for_a_later_op_stays_free_to_fuse():
    def f(xs):
        return torch.cat([(x + 1).flatten() for x in xs])

    assert tables_in(check(f, tensors(FEWEST), exact=True, kernels=1)) == 0


def test_a_scalar_that_changes_between_the_rows():
    def f(xs, scale):
        for x in xs:
            x.mul_(scale)
            scale += 1

    check(f, tensors(FEWEST + 2), torch.tensor(2.0), exact=True)


@on_every_target
@pytest.mark.sweep
def test_scalars_that_turn_out_to_be_one_in_some_rows(target):
    def f(xs, s):
        scales = [(s + 1) * 2, (s + 1) * 2, (s + 1) * 3]
        for at, x in enumerate(xs):
            x.mul_(scales[0]).add_(scales[1 + at % 2])

    assert tables_in(check(f, tensors(8), torch.tensor(0.5), target=target, exact=True)) == 1


@pytest.mark.sweep
def test_rows_that_read_an_element_of_another():
    def f(xs):
        firsts = [x[0] for x in xs]
        for x, first in zip(xs[1:], firsts, strict=False):
            x.add_(first)

    check(f, [torch.randn(3 + i) for i in range(FEWEST + 2)], exact=True)


@pytest.mark.sweep
def test_writes_are_done_before_a_later_error_and_none_after():
    def f(xs, ys, table, index):
        torch._foreach_add_(xs, 1)
        found = table[index]
        torch._foreach_add_(ys, 1)
        return found

    xs, ys, table = tensors(8), tensors(8), torch.randn(4)
    fast = build(f, (xs, ys, table, torch.tensor([1, 2])))
    assert tables_in(fast) >= 1
    expected = [x + 1 for x in xs], [y.clone() for y in ys]
    with pytest.raises(IndexError):
        fast(xs, ys, table, torch.tensor([1, 9]))
    assert_same((xs, ys), expected, exact=True)


@pytest.mark.sweep
def test_a_bypassed_op_is_in_no_table():
    options = {"bypass_ops": ["aten.sub_"], "native": None}
    assert tables_in(check(descend, *for_descent(8), exact=True, **options)) == 0


@on_every_target
@pytest.mark.sweep
def test_dynamic_sizes(target):
    def f(*xs):
        torch._foreach_mul_(xs, 3.0)
        return torch._foreach_add(xs, 1.0)

    def make(n):
        return [torch.randn(2 * n, 3 + i) for i in range(8)]

    shapes = (({0: 2 * Dim("n")},) * 8,)
    fast = build(f, make(4), target, dynamic_shapes=shapes, kernels=1)
    assert tables_in(fast) == 1
    for n in (4, 1, 0, 70):
        compare(fast, f, make(n), target, exact=True)


@pytest.mark.sweep
def test_more_tensors_than_a_launch_takes(monkeypatch):
    monkeypatch.setattr(limits, "LAUNCH_TENSORS", 16)
    assert tables_in(check(normalise, tensors(9))) > 1


def test_verified_saved_loaded_and_profiled():
    inputs = for_descent(8)
    compare(build(descend, inputs, verify=True), descend, inputs, exact=True)
    fast = build(descend, inputs)
    assert fxmlir.profile(fast, inputs)
    fxmlir.save(fast, file := io.BytesIO())
    file.seek(0)
    with natively():
        compare(fxmlir.load(file, warm=True), descend, inputs, exact=True)


def test_the_report_has_every_row():
    xs, ys = tensors(9), tensors(9)
    (call,) = report_of(build(average, (xs, ys))).calls
    assert len(call.nodes) == 9
    assert call.after.bytes == 3 * sum(x.nbytes for x in xs)


OPTIMIZERS = {
    "adamw": lambda p: torch.optim.AdamW(p, lr=0.01),
    "amsgrad": lambda p: torch.optim.Adam(p, amsgrad=True, weight_decay=0.1),
    "tensor_lr": lambda p: torch.optim.AdamW(p, lr=torch.tensor(0.01)),
    "sgd": lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9, nesterov=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, centered=True, momentum=0.5),
}


def stepped(name, values, *, foreach, target="cpu"):
    """The parameters after an eager step and two compiled ones."""
    torch.compiler.reset()
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(x.clone()) for x in values]
    optimizer = OPTIMIZERS[name](parameters)
    options = {"strict": True, "target": target}
    compiled = torch.compile(optimizer.step, backend="fxmlir", options=options)
    for step in (optimizer.step, compiled, compiled):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        step()
        optimizer.param_groups[0]["foreach"] = foreach
    return parameters


@pytest.mark.sweep
@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize(
    ("name", "target"), [*((name, "cpu") for name in OPTIMIZERS), ("adamw", "simulate")]
)
def test_a_table_changes_no_bit_of_an_optimizer(name, target, foreach, monkeypatch):
    if name == "tensor_lr" and foreach:
        pytest.skip("torch refuses it on a CPU")
    values = [*tensors(8), *tensors(8, torch.bfloat16)]
    with reports() as found:
        tabled = stepped(name, values, foreach=foreach, target=target)
    assert 2 <= sum(len(report.calls) + len(report.native) for report in found) <= 3
    monkeypatch.setattr("fxmlir.passes.tables.rows.FEWEST", 100)
    assert_same(tabled, stepped(name, values, foreach=foreach, target=target), exact=True)


@pytest.mark.parametrize("foreach", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_more_tensors_make_no_more_primitives_or_kernel_form(foreach, monkeypatch):
    made = Counter()
    create = ops.create

    def counted(name, *args, **kwargs):
        made[name] += name.startswith(("fx.", "kernel.")) and name != "fx.after"
        return create(name, *args, **kwargs)

    monkeypatch.setattr(ops, "create", counted)
    totals = []
    for count in (8, 16):
        made.clear()
        stepped("adamw", [torch.randn(100 + i, 50) for i in range(count)], foreach=foreach)
        totals.append(made.total())
    assert totals[0] == totals[1] > 0


# Statements for each tensor, and others for the whole program.
FOR_EACH = [
    *("x.mul_(s)", "x.add_(y * n)", "n += 1", "y.copy_(x.abs())", "n.copy_(y.max())"),
    *("x.sub_(y.amin())", "out.append(x * y)", "out.append(x.max() + n)", "y.mul_(t)"),
    *("t = x.max()", "s += 1", "s.copy_(n)", "z = x + y; z.mul_(2); x.copy_(z)", "y.zero_()"),
    *("out.append(torch.ones_like(x))", "z = x - 1; x.add_(1); y.copy_(z)", "out.append(x.neg_())"),
    *("z = x.clone(); x.copy_(y); y.copy_(z)", "x.add_(ys[0].view(-1)[0])", "n.mul_(s - 1)"),
]
FOR_ALL = [
    *("s += 1", "t = s * 2", "t = torch.stack(ns).max()", "xs = xs[::-1]; ys = ys[::-1]"),
    *("ns = ns[::-1]", "out.append(xs[2].sum(0) * 0)", "ys[3].add_(1)", "t = t + ns[4]"),
    *("torch._foreach_add_(xs, ys)", "ns = [x.min() for x in xs]", "out += ns"),
]


def random_program(seed):
    generator = random.Random(seed)
    lines = ["def program(xs, ys, ns, s):", "    out = []", "    t = s + 1"]
    for _ in range(generator.randint(1, 3)):
        lines.append("    for x, y, n in zip(xs, ys, ns):")
        lines += [f"        {line}" for line in generator.sample(FOR_EACH, generator.randint(1, 3))]
        lines += [f"    {line}" for line in generator.sample(FOR_ALL, generator.randint(0, 1))]
    return "\n".join([*lines, "    return out, t"])


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n == 0 else pytest.mark.sweep) for n in range(80)]
)
def test_random_programs(seed):
    source = random_program(seed)
    print(source)
    exec(source, scope := {"torch": torch})
    inputs = tensors(9), tensors(9), counters(9), torch.tensor(0.5)
    check(scope["program"], *inputs, exact=True)


@pytest.mark.sweep
def test_each_dump_is_its_pass_run_on_the_one_before_and_runs(tmp_path, capsys):
    build(average, (tensors(8), tensors(8)), dump_dir=tmp_path)
    dumps = sorted(tmp_path.glob("graph-000/[0-9][0-9]-*.mlir"))
    names = [path.stem[3:] for path in dumps]
    first = names.index("form-tables")
    for at in range(first, names.index("fuse") + 1):
        flags = [f"--{names[at]}", "--mlir-print-debuginfo"]
        assert not opt.main([str(dumps[at - 1]), *flags])
        assert capsys.readouterr().out == dumps[at].read_text(), names[at]
    assert not opt.main([str(dumps[first]), "--run"])
    assert not opt.main([str(dumps[0]), "--split-ops", *PIPELINE, "--verify-numerics"])
