"""PyTorch's own database of ops, with their sample inputs and the inputs that they reject."""

import contextlib
import functools
import itertools
import re
import warnings

import pytest
import torch
from harness import (
    assert_same,
    detours,
    device_of,
    duplicate,
    eager,
    has_strides_of,
    host_steps,
    on_every_target,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import fxmlir
from fxmlir.api import as_module
from fxmlir.runtime.module.compiled import planned

ENTRIES = [*database.unary_ufuncs, *database.binary_ufuncs, *database.reduction_ops]
ENTRIES = [op for op in ENTRIES if op in database.op_db and "jiterator" not in op.name]
# Scatters, scans, windows and the ops of training.
OTHER_NAMES = re.compile(
    r"index_(copy|add|fill|put|reduce)|scatter|cum|logcumsumexp|unfold|topk|polar|complex|view_as_"
    r"|.*(_pool[123]d|upsample_nearest|interpolate|conv1d|batch_norm|instance_norm|nll_loss|cross_entropy)"
)
OTHERS = [op for op in database.op_db if OTHER_NAMES.match(op.name) and "fractional" not in op.name]
DTYPES = [torch.float32, torch.bfloat16, torch.int32]
CASES = [(op, dtype) for op in ENTRIES for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]


def as_function(op, sample):
    """The sample's tensors, and a function of those alone."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], spec)
        return op.op(first, *args, **kwargs)

    return function, tuple(leaves[i] for i in places)


def run_entry(op, dtype, target, most):
    """Raises if an answer is wrong. Returns whether every sample was wholly fused."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs(device_of(target), dtype))
    fused = True
    for sample in samples[:: max(len(samples) // most, 1)]:
        function, inputs = as_function(op, sample)
        with warnings.catch_warnings(action="ignore"):
            torch.manual_seed(42)  # as the random entries do, where export cannot see it
            expected = eager(function, target)(*duplicate(inputs, device_of(target)))
            try:
                exported = torch.export.export(as_module(function), inputs)
            except Exception:
                fused = False  # torch cannot export it, so there is no graph to fuse
                continue
            fast, info = fxmlir.fuse(exported, target=target, strict=True)
            fast = planned(fast)
            for _ in range(4):
                torch.manual_seed(42)
                actual = fast(*duplicate(inputs, device_of(target)))
                assert_same(actual, expected)
        fused &= not info.report.native
    return fused


@on_every_target
def test_sample_of_entries(target):
    cases = [(op, d) for op, d in CASES[3::13] if d in op.supported_dtypes(device_of(target))]
    fused = [run_entry(op, dtype, target, most=2) for op, dtype in cases]
    assert sum(fused) >= 0.75 * len(fused)


def sweep(entries, dtype, target, most):
    """Returns the share of entries that are not wholly fused."""
    outcomes, wrong = {}, []
    for op in (op for op in entries if dtype in op.supported_dtypes(device_of(target))):
        try:
            outcomes[op.full_name] = run_entry(op, dtype, target, most)
        except Exception as error:
            wrong.append(f"{op.full_name}: {error!r:.300}")
            print(wrong[-1], flush=True)
    left = [name for name, fused in outcomes.items() if not fused]
    print(f"\n{target} {dtype}: {len(outcomes) - len(left)} of {len(outcomes)} wholly fused")
    print("left:", *left)
    assert not wrong, "\n".join(wrong)
    return len(left) / len(outcomes)


@pytest.mark.sweep
@on_every_target
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_entry(dtype, target):
    assert sweep(ENTRIES, dtype, target, most=6) <= 0.15


@pytest.mark.sweep
@on_every_target
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_scatter_scan_and_window(dtype, target):
    assert sweep(OTHERS, dtype, target, most=10) <= 0.5


@pytest.mark.sweep
@on_every_target
def test_every_entry_on_complex_numbers(target):
    assert sweep(ENTRIES, torch.complex64, target, most=3) < 1


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::UserWarning")
@on_every_target
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16], ids=str)
def test_unary_entries_on_every_16_bit_value(dtype, target):
    """Each result is close to eager's or, where eager overflows early, to eager's in float64."""
    device, ran = device_of(target), 0
    every = torch.arange(1 << 16, device=device).short().view(dtype)
    for op in (op for op in database.unary_ufuncs if op in ENTRIES):
        if dtype not in op.supported_dtypes(device):
            continue
        function = functools.partial(op.op, **op.sample_kwargs(device, dtype, every)[0])
        x = every[every > op.domain[0]] if op.name == "mvlgamma" else every
        graph = make_fx(lambda x: function(x))(x)  # noqa: B023
        fast, info = fxmlir.fuse(graph, target=target, strict=True)
        ran += bool(info.report.calls)
        both = (fast, eager(function, target))
        results = (tree_leaves(f(x)) for f in both) if info.report.calls else ([], [])
        for i, (got, want) in enumerate(zip(*results, strict=True)):
            if not want.is_floating_point():  # a cast out of range may give any value
                fits = (x.double() - want.double()).abs() < 1
                is_cast = op.name in ("byte", "char", "short", "int", "long")
                assert ((got == want) | (is_cast & ~fits)).all(), op.full_name
                continue
            tolerance = {"rtol": max(torch.finfo(want.dtype).eps, 1.3e-6), "atol": 1e-6}
            close = torch.isclose(got.double(), want.double(), equal_nan=True, **tolerance)
            if not close.all():
                exact = tree_leaves(function(x.double()))[i].to(want.dtype).double()
                close |= torch.isclose(got.double(), exact, **tolerance)
            assert close.all(), (op.full_name, x[~close], got[~close], want[~close])
    print(f"\n{target} {dtype}: {ran} unary entries on every value")
    assert ran > 80


def exported_or_none(function, inputs):
    with contextlib.suppress(Exception):
        return torch.export.export(as_module(function), inputs)


def fails(function, inputs):
    """Its error, if it raises."""
    try:
        function(*duplicate(inputs))
    except Exception as error:
        return error
    return None


def rejected_samples(op):
    """Its `error_inputs`, and a sample in each of our dtypes that it does not support."""
    if op.error_inputs_func is not None:
        yield from (error.sample_input for error in op.error_inputs("cpu"))
    others = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float8_e4m3fn]
    for dtype in (dtype for dtype in others if dtype not in op.supported_dtypes("cpu")):
        with contextlib.suppress(Exception):  # an entry may make no sample of such a dtype
            samples = itertools.islice(op.sample_inputs("cpu", dtype), 20)
            yield next(s for s in samples if torch.is_tensor(s.input) and s.input.numel() > 1)


def in_parts(ops, parts, in_ci):
    """For `parametrize`: every `parts`th op, from each start."""
    marks = {part: () if part == in_ci else pytest.mark.sweep for part in range(parts)}
    return [pytest.param(ops[part::parts], id=str(part), marks=marks[part]) for part in marks]


EVERY_ENTRY = [op for op in database.op_db if not op.name.startswith(("jiterator", "sparse"))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ops", in_parts(EVERY_ENTRY, 24, in_ci=0))
def test_what_eager_rejects_is_not_computed(ops):
    computed, tried = [], 0
    for op in ops:
        for sample in rejected_samples(op):
            function, inputs = as_function(op, sample)
            exported = fails(function, inputs) and exported_or_none(function, inputs)
            if exported and (expected := fails(exported.module(), inputs)):
                tried += 1
                found = fails(fxmlir.fuse(exported, strict=True)[0], inputs)
                if not isinstance(found, type(expected)):
                    computed.append(f"{op.full_name}: {sample.summary()}: {found!r:.200}")
    print(f"{tried} calls that eager rejects and export takes")
    assert tried and not computed, "\n".join(computed)


def channels_last(x):
    if x.layout != torch.strided or x.dim() not in (4, 5):
        return x
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ops", in_parts(EVERY_ENTRY, 12, in_ci=0))
def test_channels_last_results_have_eagers_strides(ops):
    """Each result goes through a kernel, which lays it out as the graph's types say."""
    wrong, tried = [], 0
    for op in (op for op in ops if torch.float32 in op.supported_dtypes("cpu")):
        samples = itertools.islice(op.sample_inputs("cpu", torch.float32), 300)
        images = [s for s in samples if torch.is_tensor(s.input) and s.input.dim() in (4, 5)]
        for sample in images[:: max(len(images) // 2, 1)][:3]:
            plain, inputs = as_function(op, sample)
            inputs = tuple(map(channels_last, inputs))

            def function(*tensors, plain=plain):
                return [x * 2 for x in tree_leaves(plain(*tensors)) if torch.is_tensor(x)]

            if not fails(function, inputs) and (exported := exported_or_none(function, inputs)):
                tried += 1
                fast = fxmlir.fuse(exported, strict=True)[0]
                got, want = (f(*duplicate(inputs)) for f in (fast, function))
                if not all(map(has_strides_of, got, want)):
                    wrong.append(f"{op.full_name}: {sample.summary()}")
    print(f"{tried} calls in channels_last")
    assert tried and not wrong, "\n".join(wrong)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ops", in_parts(EVERY_ENTRY, 36, in_ci=0))
def test_native_ops_keep_their_bits_in_a_plan(ops):
    """Nothing is fused, so each op is a view, a product, a C call or a host step."""
    wrong, tried, native = [], 0, 0
    defined = (op for op in ops if "empty" not in op.name and not op.name.startswith("resize"))
    for op in (op for op in defined if torch.float32 in op.supported_dtypes("cpu")):
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float32), 300))
        for sample in samples[:: max(len(samples) // 4, 1)]:
            function, inputs = as_function(op, sample)
            exported = exported_or_none(function, inputs)
            if not exported or fails(plain := exported.module(), inputs):
                continue
            fast, found = planned(exported.module()), []
            with detours() as left:
                for module in (fast, plain):
                    torch.manual_seed(0)
                    found.append((module(*(given := duplicate(inputs))), given))
            tried, native = tried + 1, native + (not left and not host_steps(fast))
            try:
                assert_same(*tree_map_only(torch.Tensor, torch.Tensor.to_dense, found), exact=True)
            except Exception as error:
                wrong.append(f"{op.full_name}: {sample.summary()}: {error!r:.200}")
    print(f"{tried} calls, and {native} of them wholly in native code")
    assert native > tried // 4 and not wrong, "\n".join(wrong)
