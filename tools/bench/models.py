"""The model benchmark: the zoo, and pretrained models that decode and serve."""

import copy
import functools
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import fxmlir
from fxmlir import torch_internals
from fxmlir.dialects.core import errors
from fxmlir.passes.decompose import policy
from fxmlir.report import REPORT
from fxmlir.tools.bench import runtimes, timing, workloads, zoo
from fxmlir.tools.bench.results import CONTENDERS, FROZEN, Result, Served
from fxmlir.tools.bench.runtimes import Racer
from fxmlir.tools.steps import Skip
from fxmlir.torch_internals import compilers

Inputs = Sequence[torch.Tensor]

_OUR_OPTIONS: dict[str, dict[str, Any]] = {
    "fxmlir": {},
    "fxmlir_fused": {"products": "fused"},
    FROZEN: {"freeze": True},
}
_PAUSE = 0.05  # seconds, after which no contender's idle threads still spin
_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # of the difference from eager, in its norm
_INT8_LIMIT = 0.1  # a last bit can turn the rounding of an activation
_PRODUCTS = ("matrix product", "convolution", "attention")


@dataclass(frozen=True)
class Choices:
    """What the command line says of a pretrained model's race."""

    device: str = "cpu"
    contenders: Collection[str] = tuple(CONTENDERS)  # beside the frozen module
    rounds: int = 15
    onnx: Path | None = None  # where exported files are kept


def _inductor(module: torch.nn.Module, inputs: Inputs, *, frozen: bool, **options: Any) -> Racer:
    """Each gets a graph of its own, so that Dynamo compiles each."""
    exported = torch.export.export(module, tuple(inputs)).module()
    compiled = torch.compile(exported, dynamic=False, **options)
    with compilers.inductor_freezing(frozen):
        compiled(*inputs)
    return compiled


def reader(count: int, device: torch.device) -> Racer:
    """Reads so many bytes once."""
    memory = torch.ones(count // 4, device=device)
    return lambda *_: memory.sum()


def awaited(calls: Mapping[str, timing.Call], device: torch.device) -> dict[str, timing.Call]:
    """Each returns only when the device is done."""

    def call(launch: timing.Call) -> None:
        launch()
        if device.type == "cuda":
            torch.cuda.synchronize()

    return {label: functools.partial(call, launch) for label, launch in calls.items()}


def _race(racers: Mapping[str, Racer], inputs: Inputs, rounds: int) -> dict[str, float]:
    given = {label: functools.partial(racer, *inputs) for label, racer in racers.items()}
    calls = awaited(given, inputs[0].device)
    has_other_pools = "onnxruntime" in calls or "openvino" in calls
    return timing.race(calls, rounds, turn=0.05, pause=_PAUSE if has_other_pools else 0)


def _dynamic(name: str, module: torch.nn.Module, inputs: Inputs) -> Racer:
    """Export takes a size of 1 to be static, so such an example is doubled."""
    shapes = workloads.DYNAMIC[name]
    each = shapes[0] if isinstance(module, zoo.Positional) else shapes
    examples = []
    for x, dims in zip(inputs, each, strict=True):
        ones = [dim for dim in dims or () if x.shape[dim] == 1]
        examples.append(x.repeat([2 if dim in ones else 1 for dim in range(x.dim())]))
    return fxmlir.compile(module, tuple(examples), strict=True, freeze=True, dynamic_shapes=shapes)


def _runtimes(
    name: str, module: torch.nn.Module, inputs: Inputs, choices: Choices
) -> Iterator[tuple[str, Racer]]:
    dtype = torch.bfloat16 if name in workloads.BFLOAT16 else torch.float32
    makers: dict[str, Any] = {}
    if dtype is torch.float32:
        makers["onnxruntime"] = runtimes.onnxruntime
    if dtype is torch.float32 or runtimes.has_bfloat16():
        makers["openvino"] = functools.partial(runtimes.openvino, dtype=dtype)
    versions = f"torch{torch.__version__}-transformers{transformers.__version__}"
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(choices.onnx or scratch) / f"{name.removesuffix('_bf16')}-{versions}.onnx"
        for label, make in makers.items():
            if label in choices.contenders and runtimes.are_installed(label, "onnxscript"):
                runtimes.export(module, inputs, path)
                yield label, make(path)


def _contenders(
    name: str, module: torch.nn.Module, inputs: Inputs, choices: Choices
) -> Iterator[tuple[str, Racer]]:
    """Those of the chosen ones that can run this workload here."""
    wanted = choices.contenders
    is_served = workloads.group_of(name) in ("serving", "bfloat16")
    for label, options in _OUR_OPTIONS.items():
        if label in wanted or label == FROZEN:
            yield label, fxmlir.compile(module, inputs, strict=True, **options)
    if "dynamic" in wanted and name in workloads.DYNAMIC:
        yield "dynamic", _dynamic(name, module, inputs)
    if "eager" in wanted:
        yield "eager", module
    if "read" in wanted and name in workloads.DECODING:
        assert isinstance(module, workloads.DecodeStep)
        yield "read", reader(module.weight_bytes, inputs[0].device)
    if "float32" in wanted and name in workloads.INT8:
        plain, _ = workloads.SERVING[name.removesuffix("_int8")](choices.device)
        yield "float32", fxmlir.compile(plain, inputs, strict=True, freeze=True)
    if "inductor_frozen" in wanted and is_served:
        yield "inductor_frozen", _inductor(module, inputs, frozen=True)
    if is_served and choices.device == "cpu":
        yield from _runtimes(name, module, inputs, choices)


def _in_float64(module: torch.nn.Module, inputs: Inputs) -> Any:
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    return copy.deepcopy(module).double()(*wide)


def _check(name: str, racers: Mapping[str, Racer], inputs: Inputs, expected: torch.Tensor) -> None:
    """Another runtime may give its result in another dtype."""
    limit = _LIMITS[torch.bfloat16 if name in workloads.BFLOAT16 else expected.dtype]
    limit = _INT8_LIMIT if name in workloads.INT8 else limit
    for label in racers.keys() - {"read", "float32", "eager"}:
        (actual,) = torch_internals.tree_leaves(racers[label](*inputs))
        actual = actual.to(expected.dtype) if label == "openvino" else actual
        timing.require_agreement(f"{label} on {name}", actual, expected, limit)


def native_products(module: Any) -> int:
    return sum(policy.family(entry.op) in _PRODUCTS for entry in module.meta[REPORT].native)


def workload(name: str, device: str) -> workloads.Workload:
    try:
        return workloads.WORKLOADS[name](device)
    except (OSError, ImportError) as problem:
        raise Skip(f"its model cannot be had: {errors.describe(problem)}") from None


@torch.no_grad()
def pretrained(name: str, choices: Choices) -> Served:
    module, inputs = workload(name, choices.device)
    torch.compiler.reset()
    group = workloads.group_of(name)
    with torch.autocast(choices.device, torch.bfloat16, enabled=group == "bfloat16"):
        racers = dict(_contenders(name, module, inputs, choices))
        frozen: Any = racers[FROZEN]
        error = None
        with timing.without_tf32():
            expected = module(*inputs)
            _check(name, racers, inputs, expected)
            if "float64" in choices.contenders and group in ("serving", "bfloat16"):
                exact = _in_float64(module, inputs)
                error = float((frozen(*inputs) - exact).norm() / (expected - exact).norm())
        seconds = _race(racers, inputs, choices.rounds)
    return Served(name, group, seconds, native_products(frozen), error)


@torch.no_grad()
def from_zoo(name: str, choices: Choices) -> Result:
    module, given = zoo.MODELS[name]()
    module = module.to(choices.device)
    inputs = [x.to(choices.device) for x in given]
    torch.compiler.reset()
    racers: dict[str, Racer] = {"eager": module}
    for label, options in _OUR_OPTIONS.items():
        racers[label] = fxmlir.compile(module, inputs, strict=True, **options)
    racers["inductor"] = _inductor(module, inputs, frozen=False)
    racers["inductor_frozen"] = _inductor(module, inputs, frozen=True)
    if inputs[0].is_cuda:
        options = timing.DEPENDENT_LAUNCH
        racers["inductor_pdl"] = _inductor(module, inputs, frozen=False, options=options)
    with timing.without_tf32():
        expected = module(*inputs)
        for label, racer in racers.items():
            limit = _LIMITS[torch.float32]
            timing.require_agreement(f"{label} on {name}", racer(*inputs), expected, limit)
    return Result(name, "zoo", "float32", _race(racers, inputs, choices.rounds))
