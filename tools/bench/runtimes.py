"""ONNX Runtime and OpenVINO as contenders. Both run the model's ONNX file, with no telemetry."""

import copy
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

Racer = Callable[..., Any]


def are_installed(*names: str) -> bool:
    return all(map(importlib.util.find_spec, names))


def has_bfloat16() -> bool:
    """Whether the CPU has instructions that multiply it."""
    has = torch.cpu.get_capabilities()
    return any(has.get(name, False) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def export(module: torch.nn.Module, inputs: Sequence[torch.Tensor], path: Path) -> None:
    """Keeps a file that is already there."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with torch.autocast("cpu", enabled=False):
            # The exporter keeps NumPy views of weights, which slow a frozen module's every call.
            own = copy.deepcopy(module)
            torch.onnx.export(own, tuple(inputs), draft, external_data=False, verbose=False)
        draft.replace(path)


def onnxruntime(path: Path) -> Racer:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]

    def run(*given: torch.Tensor) -> list[torch.Tensor]:
        feed = {name: x.numpy() for name, x in zip(names, given, strict=True)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


def openvino(path: Path, dtype: torch.dtype) -> Racer:
    """Left to itself, it would compute in bfloat16 wherever the CPU can."""
    # Importing OpenVINO starts its telemetry, unless that package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    config = {
        "INFERENCE_PRECISION_HINT": "bf16" if dtype is torch.bfloat16 else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than that
    }
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()

    def run(*given: torch.Tensor) -> list[torch.Tensor]:
        results = request.infer([x.numpy() for x in given], share_inputs=True, share_outputs=True)
        return list(map(torch.from_numpy, results.to_tuple()))

    return run
