"""Every rule's scalar arguments as ints, floats and bools, against eager."""

import math
import operator
import re

import pytest
import torch
from harness import assert_same, check, device_of, duplicate, eager, on_every_target
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.utils._pytree import tree_map_only

import fxmlir
from fxmlir.passes.decompose.rules import RULES, find_rule

aten = torch.ops.aten
INTEGERS = [0, 1, -1, 2, -3, 300, 2**40]
FLOATS = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, -1.5, 300.25, 1e40, math.inf, -math.inf, math.nan]
NUMBERS = [*INTEGERS, *FLOATS, True, False]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.uint8, torch.bool]


def takes_a_number(op, argument):
    """Python's operators pass one as the tensor `other`, too."""
    is_operator = re.fullmatch("add|sub|mul|div|floor_divide", op.overloadpacket.__name__)
    kinds = r"(Optional\[)?(number|float)\]?"
    return re.fullmatch(kinds, str(argument.type)) or (is_operator and argument.name == "other")


def overloads():
    for name in sorted({name.split(".")[1] for name in RULES if name.startswith("aten.")}):
        packet = getattr(aten, name, None)
        for op in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
            schema = op._schema
            is_dispatched = torch._C._dispatch_has_kernel(op.name())
            if find_rule(op) and is_dispatched and not any(a.is_out for a in schema.arguments):
                yield from ([op] if any(takes_a_number(op, a) for a in schema.arguments) else [])


OVERLOADS = list(overloads())


def usual_arguments(op, dtype):
    """By the names in its schema."""
    name = op.overloadpacket.__name__
    rank = int(found[1]) if (found := re.search(r"(\d)d", name)) else 1
    shape = (2, 4, *[3] * rank)
    larger = [6] * rank

    def tensor(*sizes):
        return (torch.randint(1, 7, sizes) * (0.75 if dtype.is_floating_point else 1)).to(dtype)

    x = tensor(*shape)
    x.view(-1)[:3] = torch.tensor([0, -1, -5]).to(dtype)
    vector = 3 if re.search("layer|rms", name) else 4
    held_in = torch.float32 if "batch_norm" in name else dtype
    index = torch.tensor([1, 0])
    by_name = {
        **dict.fromkeys(["self", "input"], x),
        **{key: tensor(*shape) for key in ("other", "tensor1", "tensor2", "end", "exponent")},
        **{key: tensor(vector).to(held_in) for key in ("weight", "bias")},
        **{key: tensor(vector).to(held_in) for key in ("running_mean", "running_var")},
        **dict.fromkeys(["mask", "condition"], torch.rand(shape) > 0.5),
        "index": index.view(2, 1, 1).expand(shape).contiguous() if "scatter" in name else index,
        "source": tensor(*shape),
        "target": tensor(*shape),
        "grad_output": tensor(2, 4, *larger),
        "output_size": larger,
        "input_size": list(shape),
        "size": list(shape),
        "normalized_shape": [3],
        "pad": [1, 2],
        "dim": 0 if re.search("index|scatter", name) else [1],
        "dtype": dtype if re.search("arange|full|scalar_tensor", name) else None,
        "rounding_mode": "floor",
        "reduce": "add",
        "training": "legit" in name,
        **dict.fromkeys(["train", "cudnn_enabled"], False),
        "use_input_stats": True,
        **dict.fromkeys(["N", "group", "num_groups"], 2),
        "C": 4,
        "HxW": 3,
        "bins": 5,
        "align_corners": False,
    }
    if name == "instance_norm":
        by_name |= dict.fromkeys(["running_mean", "running_var"])
    found = {}
    for argument in op._schema.arguments:
        is_number = re.search("number|float", str(argument.type))
        if is_number and not argument.has_default_value():
            found[argument.name] = 5 if argument.name == "end" else 1
        elif is_number and name == "histc":
            found[argument.name] = {"min": -2, "max": 4}[argument.name]
        elif not is_number and argument.name in by_name:
            found[argument.name] = by_name[argument.name]
    return found


def numbers_for(op, name):
    if name.startswith("scales"):  # eager does not check that one suits the sizes
        return [2, 2.0]
    if name == "eps" and "norm" in str(op):  # a negative one can cancel the variance
        return [n for n in NUMBERS if not n < 0]
    if "arange" in str(op):
        return [n for n in NUMBERS if n not in (2**40, 1e40)]
    return NUMBERS


def variants(op, dtype):
    """Each scalar argument in turn takes each of the numbers."""
    usual = usual_arguments(op, dtype)
    bases = [usual]
    if "rounding_mode" in usual:
        bases += [usual | {"rounding_mode": mode} for mode in ("trunc", None)]
    if usual.get("dtype"):
        bases += [usual | {"dtype": None}] if dtype is torch.float32 else []
    for name in (a.name for a in op._schema.arguments if takes_a_number(op, a)):
        yield from (base | {name: n} for base in bases for n in numbers_for(op, name))


def call(op, arguments):
    given = dict(arguments)
    leading = []
    for argument in op._schema.arguments:
        if argument.kwarg_only or argument.name not in given:
            break
        leading.append(given.pop(argument.name))
    return tuple(leading), given


def graph_of(op, calls):
    """Each call that tracing takes, on inputs of its own. Returns those, and the inputs too."""
    graph = Graph()
    mode = FakeTensorMode()
    traced = {}
    for at, inputs in enumerate(calls):
        try:
            with mode:
                args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, inputs)
                traced[at] = op(*args, **kwargs)
        except Exception:
            continue
    tensors = []

    def placeholder(x):
        node = graph.placeholder(f"x{len(tensors)}")
        node.meta["val"] = mode.from_tensor(x)
        tensors.append(x)
        return node

    def results(inputs, value):
        node = graph.call_function(op, *inputs)
        node.meta["val"] = value
        if not isinstance(value, tuple):
            return node
        items = [graph.call_function(operator.getitem, (node, i)) for i in range(len(value))]
        for item, part in zip(items, value, strict=True):
            item.meta["val"] = part
        return items

    operands = [tree_map_only(torch.Tensor, placeholder, calls[at]) for at in traced]
    graph.output(list(map(results, operands, traced.values())))
    return GraphModule({}, graph), tensors, list(traced)


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception:
        return None


def wrong_calls(op, dtype, target):
    """Returns them, and how many were fused."""
    device = device_of(target)
    calls = [duplicate(call(op, arguments), device) for arguments in variants(op, dtype)]
    expected = [outcome(eager(op, target), *a, **k) for a, k in duplicate(calls, device)]
    wrong = []

    def note(inputs, problem):
        described = tree_map_only(torch.Tensor, lambda _: "x", inputs)
        wrong.append(f"{op} {dtype} {described}: {' '.join(str(problem).split()):.150}")

    for inputs in (c for c, want in zip(calls, expected, strict=True) if want is None):
        graph, tensors, traced = graph_of(op, [inputs])
        if traced:
            fast = fxmlir.fuse(graph, target=target, strict=True)[0]
            if outcome(fast, *tensors) is not None:
                note(inputs, "eager raises")
    taken = [(c, want) for c, want in zip(calls, expected, strict=True) if want is not None]
    graph, tensors, traced = graph_of(op, [inputs for inputs, _ in taken])
    if not traced:
        return wrong, 0
    fast, info = fxmlir.fuse(graph, target=target, strict=True)
    for at, got in zip(traced, fast(*tensors), strict=True):
        want = taken[at][1]
        if "batch_norm" in str(op) and isinstance(want, tuple):
            # Tracing gives the statistics that it saves for the backward pass other dtypes.
            got, want = ([parts[0], *parts[3:]] for parts in (got, want))
        try:
            assert_same(got, want)
        except AssertionError as error:
            note(taken[at][0], error)
    return wrong, len(traced) - len(info.report.native)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", OVERLOADS, ids=str)
def test_every_rule(op):
    found = [wrong_calls(op, dtype, "cpu") for dtype in DTYPES]
    wrong = [line for lines, _ in found for line in lines]
    assert not wrong, "\n".join(wrong)
    assert any(fused for _, fused in found)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (aten.arange.start, torch.int32),
        (aten.index_add.default, torch.bool),
        (aten.linalg_vector_norm.default, torch.float32),
        (aten.std.correction, torch.float32),
        (aten.upsample_nearest1d.default, torch.float32),
    ],
    ids=str,
)
def test_sample_of_rules(op, dtype):
    wrong, fused = wrong_calls(op, dtype, "cpu")
    assert fused and not wrong, "\n".join(wrong)


@on_every_target
def test_arange_of_floats(target):
    def ramps(x):
        ranges = (64.0,), (1.0, 65), (-0.5, 0.5, 1 / 64), (x.shape[1] / 1,)
        return [x * torch.arange(*bounds, device=x.device) for bounds in ranges]

    check(ramps, torch.randn(4, 64), target=target, exact=True)
