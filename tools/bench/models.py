"""The model benchmark: the zoo, and pretrained models that decode and serve."""

import functools
import importlib.util
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import fxmlir
from fxmlir import torch_internals
from fxmlir.dialects.core import errors
from fxmlir.tools.bench import timing, workloads, zoo
from fxmlir.tools.bench.results import Result
from fxmlir.tools.steps import Skip
from fxmlir.torch_internals import compilers

Inputs = Sequence[torch.Tensor]
Racer = Callable[..., Any]

_OUR_OPTIONS: dict[str, dict[str, Any]] = {
    "fxmlir": {},
    "fxmlir_fused": {"products": "fused"},
    "fxmlir_frozen": {"freeze": True},
}
_PAUSE = 0.05  # seconds, after which no contender's idle threads still spin
_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # of the difference from eager, in its norm


def _ours(module: torch.nn.Module, inputs: Inputs) -> dict[str, Racer]:
    compile_ = functools.partial(fxmlir.compile, module, inputs, strict=True)
    return {label: compile_(**options) for label, options in _OUR_OPTIONS.items()}


def _inductor(module: torch.nn.Module, inputs: Inputs, *, frozen: bool, **options: Any) -> Racer:
    """Each gets a graph of its own, so that Dynamo compiles each."""
    exported = torch.export.export(module, tuple(inputs)).module()
    compiled = torch.compile(exported, dynamic=False, **options)
    with compilers.inductor_freezing(frozen):
        compiled(*inputs)
    return compiled


def _onnxruntime(module: torch.nn.Module, inputs: Inputs) -> Racer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(module, tuple(inputs), path, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]

    def run(*given: torch.Tensor) -> list[torch.Tensor]:
        feed = {name: x.numpy() for name, x in zip(names, given, strict=True)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


def _reader(count: int, device: torch.device) -> Racer:
    """Reads so many bytes once."""
    memory = torch.ones(count // 4, device=device)
    return lambda *_: memory.sum()


def _race(name: str, group: str, racers: Mapping[str, Racer], inputs: Inputs) -> Result:
    with timing.without_tf32():
        expected = racers["eager"](*inputs)
        dtype = torch_internals.tree_leaves(expected)[0].dtype
        for label in racers.keys() - {"read"}:
            actual = racers[label](*inputs)
            timing.require_agreement(f"{label} on {name}", actual, expected, _LIMITS[dtype])

    def call(racer: Racer) -> None:
        racer(*inputs)
        if inputs[0].is_cuda:
            torch.cuda.synchronize()

    calls = {label: functools.partial(call, racer) for label, racer in racers.items()}
    seconds = timing.race(calls, rounds=15, turn=0.05, pause=_PAUSE * ("onnxruntime" in calls))
    return Result(name, group, str(dtype).removeprefix("torch."), seconds)


@torch.no_grad()
def pretrained(name: str, device: str) -> Result:
    try:
        module, inputs = workloads.WORKLOADS[name](device)
    except (OSError, ImportError) as error:
        raise Skip(f"its model cannot be had: {errors.describe(error)}") from None
    torch.compiler.reset()
    racers: dict[str, Racer] = {"eager": module, **_ours(module, inputs)}
    if isinstance(module, workloads.DecodeStep):
        racers["read"] = _reader(module.weight_bytes, inputs[0].device)
        return _race(name, "decoding", racers, inputs)
    racers["inductor_frozen"] = _inductor(module, inputs, frozen=True)
    if device == "cpu" and all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
        racers["onnxruntime"] = _onnxruntime(module, inputs)
    return _race(name, "serving", racers, inputs)


@torch.no_grad()
def from_zoo(name: str, device: str) -> Result:
    module, given = zoo.MODELS[name]()
    module, inputs = module.to(device), [x.to(device) for x in given]
    torch.compiler.reset()
    racers: dict[str, Racer] = {"eager": module, **_ours(module, inputs)}
    racers["inductor"] = _inductor(module, inputs, frozen=False)
    racers["inductor_frozen"] = _inductor(module, inputs, frozen=True)
    if inputs[0].is_cuda:
        options = timing.DEPENDENT_LAUNCH
        racers["inductor_pdl"] = _inductor(module, inputs, frozen=False, options=options)
    return _race(name, "zoo", racers, inputs)
