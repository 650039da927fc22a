"""The steps of `fxmlir check`. Each raises if something is wrong, and returns what it saw."""

import copy
import gc
import io
import platform
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

import fxmlir
from fxmlir import dynamo
from fxmlir.tools import demo
from fxmlir.tools.bench import kernels, patterns, results, timing
from fxmlir.tools.steps import Skip

_ROWS = 19  # enough for several blocks, and for a last one that is not full
_CALLS = 4  # later calls take quicker ways than the first


@dataclass(frozen=True)
class Place:
    """Where the kernels run."""

    target: str  # `cpu`, `cuda` or `simulate`
    arch: str | None = None

    @property
    def device(self) -> str:
        return "cuda" if self.target == "cuda" else "cpu"

    @property
    def options(self) -> dict[str, Any]:
        return {"target": self.target, "arch": self.arch, "strict": True}

    def compile(self, function: Any, inputs: Sequence[Tensor], **options: Any) -> Any:
        fast = fxmlir.compile(function, inputs, **self.options, **options)
        if not fast.meta["fxmlir_report"].calls:
            raise RuntimeError("nothing was fused")
        return fast

    def require_gpu(self) -> None:
        if self.target != "cuda":
            raise Skip("needs --device cuda")


def machine(place: Place) -> str:
    installed = {package.name.replace("_", "-"): package for package in metadata.distributions()}
    names = [name for name in ("fxmlir", "torch-mlir", "triton", "numpy") if name in installed]
    found = [f"{name} {installed[name].version}" for name in names]
    found += [f"Python {platform.python_version()}", platform.platform()]
    found.append(results.machine(place.device))
    if place.target == "cuda":
        gpu = torch.cuda.get_device_properties()
        found.append(f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB")
        found.append(f"CUDA {torch.version.cuda}")
        if (driver := Path("/sys/module/nvidia/version")).exists():
            found.append(f"driver {driver.read_text().strip()}")
    return ", ".join(found)


def _against_eager(
    place: Place, function: Any, calls: Sequence[Sequence[Tensor]], limit: float, **options: Any
) -> Any:
    """`verify` holds each kernel to the ops that it replaced, and `limit` bounds the whole."""
    fast = place.compile(function, calls[0], **options)
    checked = place.compile(function, calls[0], verify=True, **options)
    with torch.no_grad(), timing.without_tf32():
        for inputs in calls:
            checked(*inputs)
            expected = function(*inputs)
            for _ in range(_CALLS):
                timing.require_agreement("the result", fast(*inputs), expected, limit)
    return fast.meta["fxmlir_report"]


def pattern(name: str, place: Place) -> str:
    torch.manual_seed(0)
    for dtype in patterns.DTYPES:
        with torch.device(place.device):
            function, inputs = patterns.PATTERNS[name](_ROWS, dtype)
        report = _against_eager(place, function, [inputs], max(torch.finfo(dtype).eps, 1e-3))
        if len(report.calls) != 1 or report.native:
            raise RuntimeError(f"in {dtype} it is not one kernel")
    return "one kernel with eager's answer, in float32 and bfloat16"


def _llama() -> tuple[nn.Module, list[Tensor], int]:
    return demo.Llama(), [torch.randint(demo.VOCABULARY, (2, n)) for n in (16, 5)], 1


def _encoder() -> tuple[nn.Module, list[Tensor], int]:
    layer = nn.TransformerEncoderLayer(128, 4, 256, activation="gelu", batch_first=True)
    return layer, [torch.randn(n, 24, 128) for n in (3, 2)], 0


def _convolutions() -> tuple[nn.Module, list[Tensor], int]:
    first = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()
    second = nn.Conv2d(16, 16, 3), nn.GroupNorm(4, 16), nn.SiLU()
    return nn.Sequential(*first, *second), [torch.randn(n, 3, 19, 19) for n in (4, 1)], 0


# Each gives a module, inputs of two sizes, and the dimension in which those differ.
MODELS: dict[str, Callable[[], tuple[nn.Module, list[Tensor], int]]] = {
    "llama": _llama,
    "encoder": _encoder,
    "convolutions": _convolutions,
}


def model(name: str, place: Place) -> str:
    torch.manual_seed(0)
    module, inputs, dim = MODELS[name]()
    module, calls = module.to(place.device).eval(), [(x.to(place.device),) for x in inputs]
    report = _against_eager(place, module, calls, 1e-4, dynamic_shapes=({dim: Dim.DYNAMIC},))
    return f"{len(report.calls)} kernel calls with eager's answer, at two sizes"


def training(place: Place) -> str:
    torch.manual_seed(0)
    theirs = demo.Block().to(place.device)
    ours = copy.deepcopy(theirs)
    x = torch.randn(2, 16, demo.WIDTH, device=place.device)
    angles = torch.randn(16, demo.WIDTH // demo.HEADS, device=place.device)
    with timing.without_tf32():
        for module in (theirs, torch.compile(ours, backend=dynamo.backend, options=place.options)):
            module(x, angles).square().mean().backward()
    found, expected = ([weight.grad for weight in m.parameters()] for m in (ours, theirs))
    timing.require_agreement("a gradient", found, expected, 1e-4)
    return f"{len(found)} gradients match eager's"


def _exact_kernel(place: Place) -> tuple[Any, Callable[[Tensor], Tensor], Tensor]:
    """Compiled, its function, and an input. It is two launches, of which one needs the other."""

    def centred(x: Tensor) -> Tensor:
        return x.flip(0) - x.amax()

    x = torch.randn(1 << 17, device=place.device)
    return place.compile(centred, (x,)), centred, x


def _require_equal(found: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def threads(place: Place) -> str:
    fast, function, x = _exact_kernel(place)
    inputs = [x * n for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        for found, given in zip(pool.map(fast, inputs), inputs, strict=True):
            _require_equal(found, function(given))
    return "calls from four threads at once"


def streams(place: Place) -> str:
    place.require_gpu()
    (fast, function, x), side = _exact_kernel(place), torch.cuda.Stream()
    fast(x)
    busy = torch.zeros(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(10):  # a kernel on any other stream would run before the input is written
            busy = busy @ busy
        found = fast(x.normal_())
    side.synchronize()
    _require_equal(found, function(x))
    return "kernels follow the current stream"


def graph_capture(place: Place) -> str:
    place.require_gpu()
    (fast, function, x), graph = _exact_kernel(place), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = fast(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        _require_equal(found, function(x))
    return "a captured call replays on new values"


def cuda_graphs(place: Place) -> str:
    place.require_gpu()
    torch.manual_seed(0)
    module, (x, _), _ = _encoder()
    module = module.to(place.device).eval()
    x = x.to(place.device)
    with torch.no_grad(), timing.without_tf32(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without a CUDA graph")
        modules = [place.compile(module, (x,), cuda_graphs=True) for _ in range(2)]
        while modules:
            for fast in modules * (_CALLS - 1):
                x = torch.randn_like(x)
                timing.require_agreement("a replay", fast(x), module(x), 1e-4)
            del modules[0]
            gc.collect()
            torch.cuda.empty_cache()
    return "two modules replay with cuda_graphs=True, and one outlives the other"


def moved_archive(place: Place) -> str:
    place.require_gpu()
    torch.manual_seed(0)
    module, (x, _), _ = _encoder()
    with torch.no_grad(), timing.without_tf32():
        expected = module.eval()(x)
        for freeze in (False, True):
            stream = io.BytesIO()
            fxmlir.save(fxmlir.compile(module, (x,), freeze=freeze, strict=True), stream)
            loaded = fxmlir.load(io.BytesIO(stream.getvalue()), place.device)
            if loaded.meta["fxmlir_report"].host_steps:
                raise RuntimeError("the moved module is not one native call")
            found = loaded(x.to(place.device)).cpu()
            timing.require_agreement("the moved module", found, expected, 1e-4)
    return "saved on the CPU, frozen and not, and loaded on the GPU"


class _Quantised(nn.Module):
    """A linear layer whose weight is codes of so many bits, with a scale for each group of 32."""

    codes: Tensor
    scales: Tensor

    def __init__(self, bits: int) -> None:
        super().__init__()
        limit = 1 << bits - 1
        self.register_buffer("codes", torch.randint(-limit, limit, (128, 128), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(128, 4, 1) / (8 * limit))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.codes.to(x.dtype).unflatten(1, (-1, 32)) * self.scales
        return nn.functional.linear(x, weight.flatten(1))


def frozen_quantised(place: Place) -> str:
    torch.manual_seed(0)
    layers = nn.RMSNorm(128), _Quantised(8), nn.SiLU(), _Quantised(4)
    module = nn.Sequential(*layers).to(place.device).eval()
    x = torch.randn(2, 128, device=place.device)
    with torch.no_grad():
        report = _against_eager(place, module, [(x,)], 1e-4, freeze=True)
    if report.native:
        raise RuntimeError(f"{report.native[0].op} is not fused")
    return "products with int8 and int4 weights are kernels, with eager's answer"


def tensor_cores(place: Place) -> str:
    if place.target == "cpu":
        raise Skip("needs a GPU, or the simulator")

    def layer(x: Tensor, words: Tensor, scales: Tensor) -> Tensor:
        codes = torch.stack([words & 15, words >> 4], -1).view(*scales.shape[:2], -1)
        return nn.functional.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1)).relu()

    torch.manual_seed(0)
    x = torch.randn(70, 1024, device=place.device).half()
    words = torch.randint(256, (48, 512), dtype=torch.uint8, device=place.device)
    scales = torch.rand(48, 8, 1, device=place.device).half() / 64
    results = []
    for rows in (x, x[:3].clone()):
        results.append(
            place.compile(layer, (rows, words, scales), products="fused")(rows, words, scales)
        )
        timing.require_agreement("the product", results[-1], layer(rows, words, scales), 1e-2)
    _require_equal(results[1], results[0][:3])
    return "an int4 product has eager's answer, and with split-K the same bits"


def scatters(place: Place) -> str:
    def update(cache: Tensor, rows: Tensor, x: Tensor, bins: Tensor) -> tuple[Tensor, ...]:
        counts = torch.zeros(_ROWS, 8, device=x.device).scatter_add(1, bins, x.round())
        return cache.index_copy(0, rows, x * 2), counts

    torch.manual_seed(0)
    inputs = torch.randn(64, 40), torch.randperm(64)[:_ROWS], torch.randn(_ROWS, 40) * 9
    given = [x.to(place.device) for x in (*inputs, torch.randint(8, (_ROWS, 40)))]
    _against_eager(place, update, [given], 0)
    return "a copy to rows and a sum into bins have eager's values"


def float8(place: Place) -> str:
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    x = every.to(place.device)

    def convert(x: Tensor) -> list[Tensor]:
        return [x.to(dtype).float() for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]

    found = place.compile(convert, (x,))(x)
    torch.testing.assert_close(found, convert(x), rtol=0, atol=0, equal_nan=True)
    return "every bfloat16 rounds to e4m3 and e5m2 as in eager"


def speed(name: str, place: Place) -> str:
    """Not against Inductor, which needs a C++ compiler."""
    if place.target == "simulate":
        raise Skip("a simulated kernel's time says nothing of a GPU's")
    rows = patterns.BEYOND_GPU_CACHE if place.target == "cuda" else patterns.ROWS[1]
    seconds = kernels.measure(
        name, rows, torch.bfloat16, place.device, against_inductor=False
    ).seconds
    ours = seconds["fxmlir"]
    return (
        f"{ours * 1e6:,.0f} µs at {rows:,} rows of bfloat16: {seconds['eager'] / ours:.2f} times "
        f"eager's speed, {seconds['copy'] / ours:.0%} of a copy's"
    )
