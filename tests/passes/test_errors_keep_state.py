"""After a bad index or a division by zero, the caller's tensors are as eager leaves them."""

import ctypes
import random

import pytest
import torch
from harness import assert_same, build, compare, duplicate, host_steps, report_of
from torch.export import Dim

import fxmlir
from fxmlir.backends.llvm import host

ERRORS = (IndexError, RuntimeError)


def inputs(rows=3, width=8):
    a, b = (torch.randint(1, 9, (rows, width)).float() for _ in range(2))
    counts, divisors = (torch.randint(1, 9, (rows, width)) for _ in range(2))
    table = torch.randint(1, 9, (5, width)).float()
    return a, b, counts, table, torch.randint(5, (rows,)), torch.randint(5, (rows,)), divisors


def spoilt(given):
    """Each way to make one element of the indices `i` and `j`, or of the divisors, wrong."""
    for position, wrong in ((4, 99), (5, -99), (6, 0)):
        copy = duplicate(given)
        copy[position].view(-1)[-1] = wrong
        yield copy


def outcome(function, given):
    try:
        return function(*given)
    except ERRORS:
        return "an error"


def assert_fails_as_eager(fast, function, given):
    errors = 0
    for theirs in spoilt(given):
        before = duplicate(theirs)
        expected = outcome(function, theirs)
        errors += isinstance(expected, str)
        for _ in range(2):  # a module learns a quicker way
            ours = duplicate(before)
            assert_same((outcome(fast, ours), ours), (expected, theirs))
    return errors


def in_the_value(a, b, counts, table, i, j, divisors):
    a.add_(table[i])


def in_a_quotient(a, b, counts, table, i, j, divisors):
    counts.add_(100 // divisors)


def before_an_unrelated_write(a, b, counts, table, i, j, divisors):
    rows = (table * 2)[i]
    a.zero_()
    return rows + 1


def after_an_unrelated_write(a, b, counts, table, i, j, divisors):
    counts.add_(1)
    a.add_(table[i])


def between_two_writes_of_one_tensor(a, b, counts, table, i, j, divisors):
    a.mul_(2)
    a.add_(table[i])
    a.add_(table[j])


def in_turns(a, b, counts, table, i, j, divisors):
    a.add_(table[i])
    counts.add_(7 % divisors)
    b.copy_(table[j])


def after_a_write_that_it_needs(a, b, counts, table, i, j, divisors):
    i.sub_(1)
    a.copy_(table[i])


def of_a_reduction(a, b, counts, table, i, j, divisors):
    counts.add_(9 // divisors.amin(1, keepdim=True))


def before_a_native_write(a, b, counts, table, i, j, divisors):
    rows = table[i]
    a.addmm_(b @ table.T, table)
    return rows * 2


def among_many_tensors(a, b, counts, table, i, j, divisors):
    pieces = [a.clone() for _ in range(14)]
    torch._foreach_mul_([a, b, *pieces], 2)
    rows = table[i]
    torch._foreach_add_([a, b, *pieces], 1)
    return rows, pieces


# Each with the most kernels that it may take.
PROGRAMS = {
    in_the_value: 1,
    in_a_quotient: 1,
    before_an_unrelated_write: 3,
    after_an_unrelated_write: 1,
    between_two_writes_of_one_tensor: 3,
    in_turns: 1,
    after_a_write_that_it_needs: 2,
    of_a_reduction: 2,
    before_a_native_write: 3,
    among_many_tensors: 4,
}


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_writes_before_the_error_are_done_and_none_after(function):
    fast = build(function, inputs(), native=["matmul", "addmm_"])
    assert assert_fails_as_eager(fast, function, inputs())
    compare(fast, function, inputs())
    assert len(report_of(fast).calls) <= PROGRAMS[function]


def test_on_several_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        given = inputs(300, 1024)
        assert assert_fails_as_eager(build(in_turns, given), in_turns, given)
    finally:
        torch.set_num_threads(threads)


def test_in_an_archive_with_dynamic_sizes(tmp_path):
    rows = {0: Dim("rows", min=2)}
    fast = build(in_turns, inputs(), dynamic_shapes=(rows, rows, rows, None, rows, rows, rows))
    fxmlir.save(fast, tmp_path / "m.pt2")
    assert assert_fails_as_eager(fxmlir.load(tmp_path / "m.pt2"), in_turns, inputs(37))


def test_in_a_kernel_that_works_on_copies():
    fast = build(in_turns, inputs(), kernels=1)
    given = [x.t().contiguous().t() for x in inputs()[:-1]] + [inputs()[-1]]
    assert assert_fails_as_eager(fast, in_turns, given)


def test_in_the_interpreter():
    assert assert_fails_as_eager(build(in_turns, inputs(), "interpret"), in_turns, inputs())


def sliced(a, b, counts, table, i, j, divisors):
    return table[i][:-1] * 2


def sliced_before_a_write(a, b, counts, table, i, j, divisors):
    rows = table[j]
    a[0].copy_(rows[0])


def gathered(a, b, counts, table, i, j, divisors):
    return (counts // divisors)[i * 0]


def sliced_to_a_reduction(a, b, counts, table, i, j, divisors):
    return table[torch.cat([i.amin(0, keepdim=True), j])][:1] + 1


@pytest.mark.parametrize(
    ("function", "target"),
    [
        *((f, "cpu") for f in (sliced, sliced_before_a_write, gathered, sliced_to_a_reduction)),
        (sliced, "simulate"),
    ],
)
def test_an_element_that_is_not_needed_is_checked_too(function, target):
    assert assert_fails_as_eager(build(function, inputs(), target), function, inputs())


@pytest.mark.parametrize("target", ["cpu", "simulate"])
def test_a_later_part_gets_what_an_earlier_one_read_before_it_wrote(target):
    def function(a, b, at):
        old = a.clone()
        a.add_(old)
        b.add_(1)
        return torch.zeros(5, 8).index_copy(0, at, old[:2])

    given = torch.randn(3, 8), torch.randn(3, 8), torch.tensor([2, 0])
    compare(build(function, given, target), function, given, target)


def test_a_write_of_no_elements_checks_nothing():
    def divide(x, divisors):
        return x.floor_divide_(divisors)

    x, divisors = torch.ones(3, 4).long(), torch.arange(4)
    fast = build(divide, (x, divisors + 1), dynamic_shapes=({0: Dim("rows", min=0)}, None))
    assert_same(fast(x[:0], divisors), divide(x[:0], divisors))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(x, divisors)


SCATTERS = {
    "index_copy_": lambda x, at, y: x.index_copy_(0, at, y),
    "index_add_": lambda x, at, y: x.index_add_(0, at, y),
    "scatter_": lambda x, at, y: x.scatter_(0, at[:, None].expand_as(y), y),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_with_one_bad_index_stores_nothing(name):
    x, at, y = torch.zeros(9, 40), torch.tensor([7, 0, 3]), torch.ones(3, 40)
    fast = build(SCATTERS[name], (x, at, y), kernels=1)
    with pytest.raises(IndexError):
        fast(x, torch.tensor([9, 0, 3]), y)
    assert not x.any()


def test_two_caches_share_one_check_and_one_kernel():
    def step(keys, values, length, position, k, v, cos):
        length.add_(1)
        keys.index_copy_(1, position, k * cos + k.flip(-1))
        values.index_copy_(1, position, v)

    caches = torch.zeros(2, 6, 16), torch.zeros(2, 6, 16), torch.zeros(1)
    new = torch.randn(2, 1, 16), torch.randn(2, 1, 16), torch.randn(16)
    fast = build(step, (*caches, torch.tensor([2]), *new), kernels=1)
    compare(fast, step, (*caches, torch.tensor([2]), *new))
    with pytest.raises(IndexError):
        fast(*caches, torch.tensor([6]), *new)
    assert [x.sum() for x in caches] == [0, 0, 1]


def test_a_native_op_that_fails_halfway_is_not_repeated():
    def accumulate(x, at, y):
        x.scatter_add_(0, at, y * 2)

    def given(last):
        return torch.zeros(5), torch.tensor([0, 1, last]), torch.ones(3)

    fast = build(accumulate, given(2), native=None, bypass_ops=["aten.scatter_add_"])
    ours, theirs = given(99), given(99)
    assert outcome(fast, ours) == outcome(accumulate, theirs) == "an error"
    assert_same(ours, theirs)
    assert "halfway" in host_steps(fast)[0][1]


def test_a_kernel_that_runs_out_of_memory_is_not_repeated(monkeypatch):
    def function(count, x):
        count.add_(1)
        x.copy_(x.mul(0.179).softmax(-1) + x.mul(0.293).softmax(-1))

    refuse, address = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None), host.address
    fakes = {"aligned_alloc": ctypes.cast(refuse, ctypes.c_void_p).value}
    monkeypatch.setattr(host, "address", lambda name: fakes.get(name) or address(name))
    count, x = torch.zeros(1), torch.rand(1, 16384)
    fast = build(function, (count, x), kernels=1)
    with pytest.raises(MemoryError):
        fast(count, x)
    assert count <= 1


STATEMENTS = [
    "a.add_({row})",
    "b.mul_(2)",
    "b.copy_({row} + a)",
    "a[0].sub_(1)",
    "table.add_(1)",
    "counts.add_({whole})",
    "counts.add_(1)",
    "divisors.mul_(2)",
    "j.copy_(j.flip(0))",
    "rows.append(table[i])",
    "rows.append(table[j] * {row})",
    "rows.append(table[i].softmax(1))",
    "rows.append(table[j.amin(0, keepdim=True)] + {row})",
    "rows.append(table[i][:1] + {row})",
    "rows.append({row} - {row}.amax(0))",
    "rows.append({row}.sort(1).values)",
    "rows.append(torch.zeros(5, 8).index_add(0, i, {row})[:3] + a)",
    "wholes.append(50 // divisors)",
    "wholes.append({whole} % divisors.amin(1, keepdim=True))",
    "a.addmm_(b @ table.T, table, alpha=0.125)",
    "a.index_fill_(1, torch.arange(2), 3)",
]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(2, 200))]
)
def test_random_orders_of_checks_and_writes(seed):
    draw = random.Random(seed)
    lines = ["rows, wholes = [a * 1], [counts * 1]"]
    for statement in draw.choices(STATEMENTS, k=draw.randint(3, 10)):
        row, whole = (f"{name}[{draw.randrange(9)} % len({name})]" for name in ("rows", "wholes"))
        lines.append(statement.format(row=row, whole=whole))
    lines.append("return [x + 1 for x in (*rows, *wholes)]")
    source = "\n    ".join(["def function(a, b, counts, table, i, j, divisors):", *lines])
    print(source)
    exec(source, names := {"torch": torch})
    function, given = names["function"], inputs()
    products = draw.choice(["native", "fused"])
    fast = fxmlir.compile(function, duplicate(given), strict=True, products=products)
    assert_fails_as_eager(fast, function, given)
    compare(fast, function, given)
