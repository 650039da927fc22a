"""Benchmark results as a table, JSON and a chart."""

import dataclasses
import itertools
import json
import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from fxmlir import files
from fxmlir.tools.steps import Outcome

T = TypeVar("T")
_INDUCTORS = ("inductor", "torch_compile", "inductor_pdl")
FROZEN = "fxmlir_frozen"
# What a frozen pretrained model is held against, each with its name in a heading.
CONTENDERS = {
    "openvino": "OpenVINO",
    "onnxruntime": "ONNX Runtime",
    "read": "reading",
    "inductor_frozen": "frozen Inductor",
    "eager": "eager",
    "fxmlir": "default",
    "fxmlir_fused": "fused",
    "float32": "our float32",
    "dynamic": "dynamic",
    "float64": "float64",  # for the error only
}
_OURS = {
    "fxmlir": "",
    "fxmlir_fast": "fast ",
    "fxmlir_no_pool": "no pool ",
    "fxmlir_fused": "fused ",
    "fxmlir_frozen": "frozen ",
}
_CHARTED = {"fxmlir": "default", "fxmlir_fused": 'products="fused"', FROZEN: "freeze=True"}


@dataclass(frozen=True)
class Result:
    name: str
    group: str  # results of one group are averaged together
    dtype: str
    seconds: dict[str, float]  # for each contender
    bytes: int | None = None  # read and written, each once

    @property
    def rival(self) -> tuple[str, float]:
        """The name and the time of what its ratios are against, unless they say otherwise."""
        found = [self.seconds[label] for label in _INDUCTORS if label in self.seconds]
        return "Inductor", min(found)  # the fastest of the ways to run it

    def __str__(self) -> str:
        ratios = (f"{ratio:.2f} {heading}" for heading, ratio in self.ratios().items())
        return ", ".join([f"{self.seconds['fxmlir'] * 1e6:,.1f} µs", *ratios])

    def ratios(self) -> dict[str, float]:
        """Speed as a multiple of another's, by the heading of its column."""
        seconds, (rival, theirs) = self.seconds, self.rival
        found = {
            f"{ours}vs {rival}": theirs / seconds[key]
            for key, ours in _OURS.items()
            if key in seconds
        }
        if "inductor_frozen" in seconds:
            found["frozen vs frozen Inductor"] = (
                seconds["inductor_frozen"] / seconds["fxmlir_frozen"]
            )
        for label in ("eager", "copy"):
            if label in seconds:
                found[f"vs {label}"] = seconds[label] / seconds["fxmlir"]
        return found


def _figures(row: "Served | Product") -> str:
    return ", ".join(f"{heading} {figure:.2f}" for heading, figure in row.figures().items())


@dataclass(frozen=True)
class Served:
    """A frozen pretrained model."""

    name: str
    group: str
    seconds: dict[str, float]
    natives: int  # products, convolutions and attention that are left to PyTorch
    error: float | None  # against float64, as a multiple of eager's

    __str__ = _figures

    def figures(self) -> dict[str, float]:
        """By the headings of their columns."""
        seconds = self.seconds
        ours = seconds[FROZEN]
        found = {"ms": ours * 1e3}
        if "openvino" in seconds and "onnxruntime" in seconds:
            found["vs the faster runtime"] = min(seconds["openvino"], seconds["onnxruntime"]) / ours
        for label, heading in CONTENDERS.items():
            if label in seconds and label != "dynamic":
                found[f"vs {heading}"] = seconds[label] / ours
        if "dynamic" in seconds:
            found["dynamic vs static"] = ours / seconds["dynamic"]
        if self.error is not None:
            found["error over eager's"] = self.error
        return found


@dataclass(frozen=True)
class Chatted(Served):
    """A frozen language model that takes both prompts and steps."""

    prompt_at_peak: float | None  # seconds
    held_megabytes: float  # its weights and its cache
    added_megabytes: float  # at the peak of a prompt

    def figures(self) -> dict[str, float]:
        seconds = self.seconds
        found = {"step, ms": seconds["step"] * 1e3}
        found["vs reading"] = seconds["read"] / seconds["step"]
        found["loaded, vs reading"] = seconds["read"] / seconds["loaded"]
        found["dynamic vs static"] = seconds["static"] / seconds["step"]
        found["with a full cache, ms"] = seconds["full"] * 1e3
        found["prompt, ms"] = seconds["prompt"] * 1e3
        if self.prompt_at_peak is not None:
            found["of float32's peak"] = self.prompt_at_peak / seconds["prompt"]
        if self.error is not None:
            found["error over eager's"] = self.error
        found["MiB held"] = self.held_megabytes
        found["MiB in a call"] = max(self.added_megabytes, 0.01)
        return found


@dataclass(frozen=True)
class Product:
    """One frozen layer."""

    name: str
    group: str
    seconds: dict[str, float]
    natives: int
    operations: int
    peak: float  # operations a second, in float32

    __str__ = _figures

    def figures(self) -> dict[str, float]:
        ours = self.seconds[FROZEN]
        found = {"µs": ours * 1e6, "GFLOP/s": self.operations / ours / 1e9}
        found["of float32's peak"] = self.operations / ours / self.peak
        found["vs eager"] = self.seconds["eager"] / ours
        if "onednn" in self.seconds:
            found["vs oneDNN"] = self.seconds["onednn"] / ours
        return found


@dataclass(frozen=True)
class Cliff:
    case: str
    seconds: float
    eager_seconds: float
    kernels: int

    @property
    def speed(self) -> float:
        return self.eager_seconds / self.seconds

    def __str__(self) -> str:
        return f"{self.seconds * 1e6:,.1f} µs, {self.speed:.2f} vs eager"


@dataclass(frozen=True)
class Counts:
    case: str
    blocks: int
    load_bytes: float  # in one instruction, averaged over the bytes
    sectors: float  # touched, over those that would do
    registers: int
    spilled: int  # bytes, in each thread
    instructions: float  # for each byte of its inputs and results
    moved: int = 0  # bytes
    unfused: int = 0  # likewise

    def __str__(self) -> str:
        return f"{self.instructions:.1f} instructions a byte"


@dataclass(frozen=True)
class CompileTime:
    compiler: str
    layers: int
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MiB"


@dataclass(frozen=True)
class OptimizerCompileTime:
    tensors: int
    foreach: bool
    our_seconds: float  # without Dynamo's and AOTAutograd's tracing
    seconds: float

    def __str__(self) -> str:
        return f"{self.our_seconds:.2f} s of {self.seconds:.2f} s are ours"


@dataclass(frozen=True)
class Comparison:
    what: str
    figures: dict[str, float]  # for each contender

    def __str__(self) -> str:
        return ", ".join(f"{label} {figure:.2f}" for label, figure in self.figures.items())


def _values(outcomes: Sequence[Outcome], kind: type[T]) -> list[T]:
    return [outcome.value for outcome in outcomes if isinstance(outcome.value, kind)]


def _groups(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {group: [r for r in results if r.group == group] for group in (r.group for r in results)}


def _aligned(rows: Sequence[Sequence[str]], labels: int) -> str:
    """A Markdown table. Its first `labels` columns are text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if i < labels else ":") for i, width in enumerate(widths)]
    lines = []
    for row in (rows[0], rule, *rows[1:]):
        sized = enumerate(zip(row, widths, strict=True))
        cells = (
            cell.ljust(width) if i < labels else cell.rjust(width) for i, (cell, width) in sized
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _frozen(found: Sequence[Served | Product]) -> str:
    """A table for each group. A mean is over the rows that have that figure."""
    blocks = []
    for group in dict.fromkeys(row.group for row in found):
        members = [(row, row.figures()) for row in found if row.group == group]
        headings = list({heading: None for _, figures in members for heading in figures})
        rows = [[f"{group}, frozen", *headings, "native"]]
        for row, figures in members:
            cells = (f"{figures[h]:,.2f}" if h in figures else "" for h in headings)
            rows.append([row.name, *cells, str(row.natives)])
        columns = ([figures[h] for _, figures in members if h in figures] for h in headings[1:])
        means = (f"{statistics.geometric_mean(column):,.2f}" for column in columns)
        blocks.append(_aligned([*rows, ["geometric mean", "", *means, ""]], labels=1))
    return "\n\n".join(blocks)


def table(results: Sequence[Result]) -> str:
    """Markdown, with the geometric mean of each group."""
    blocks = []
    for group, members in _groups(results).items():
        headings = list(members[0].ratios())
        rows = [[group, "dtype", "fxmlir µs", f"{members[0].rival[0]} µs", *headings]]
        for r in members:
            times = (f"{seconds * 1e6:,.1f}" for seconds in (r.seconds["fxmlir"], r.rival[1]))
            rows.append([r.name, r.dtype, *times, *(f"{x:.2f}" for x in r.ratios().values())])
        means = (statistics.geometric_mean(r.ratios()[h] for r in members) for h in headings)
        rows.append(["geometric mean", "", "", "", *(f"{mean:.2f}" for mean in means)])
        blocks.append(_aligned(rows, labels=2))
    return "\n\n".join(blocks)


def machine(device: str) -> str:
    if device == "cpu":
        vectors = torch.backends.cpu.get_cpu_capability()
        name = f"{platform.machine()}, {vectors}, {torch.get_num_threads()} threads"
    else:
        name = torch.cuda.get_device_name(device)
    return f"{name}, torch {torch.__version__}"


def chart(outcomes: Sequence[Outcome], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    if not (results := _values(outcomes, Result)):
        return
    groups, names = _groups(results), list(dict.fromkeys(r.name for r in results))
    dtypes = list(dict.fromkeys(r.dtype for r in results))
    options = [key for key in _CHARTED if any(key in r.seconds for r in results)]
    series = list(itertools.product(options, dtypes))
    width = 2 + max(2.8 * len(groups), 6)
    figure = Figure(figsize=(width, 1.4 + 0.32 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    height = 0.8 / len(series)
    for panel, (group, members) in zip(panels, groups.items(), strict=True):
        for i, (option, dtype) in enumerate(series):
            bars = [r for r in members if r.dtype == dtype and option in r.seconds]
            places = [names.index(r.name) - 0.4 + (i + 0.5) * height for r in bars]
            ratios = [r.rival[1] / r.seconds[option] for r in bars]
            panel.barh(places, ratios, height, label=f"{_CHARTED[option]}, {dtype}")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=group, xlabel=f"speed as a multiple of {members[0].rival[0]}'s")
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(series)
    )
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def line(outcome: Outcome) -> str:
    return f"{outcome.name}: {outcome.value}" + f" ({outcome.status})" * (outcome.status != "ok")


def _comparisons(found: Sequence[Comparison]) -> str:
    if not found:
        return ""
    rows = [["", *found[0].figures], ["---", *["--:"] * len(found[0].figures)]]
    rows += ([c.what, *(f"{figure:.2f}" for figure in c.figures.values())] for c in found)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cliffs(found: Sequence[Cliff]) -> str:
    if not found:
        return ""
    rows = ["| case | kernels | fxmlir µs | eager µs | vs eager |", "|---|--:|--:|--:|--:|"]
    for c in sorted(found, key=lambda cliff: cliff.speed):
        times = f"{c.seconds * 1e6:,.1f} | {c.eager_seconds * 1e6:,.1f}"
        rows.append(f"| {c.case} | {c.kernels} | {times} | {c.speed:.2f} |")
    mean = statistics.geometric_mean(c.speed for c in found)
    return "\n".join([*rows, f"| geometric mean | | | | {mean:.2f} |"])


def _counts(found: Sequence[Counts]) -> str:
    head = (
        "| estimate | blocks | bytes a load | sectors | registers | spilled | instructions a byte |"
        " MB moved | unfused |"
    )
    rows = [
        f"| {c.case} | {c.blocks:,} | {c.load_bytes:.0f} | {c.sectors:.1f} | {c.registers} "
        f"| {c.spilled} | {c.instructions:.1f} | {c.moved / 1e6:.1f} | {c.unfused / 1e6:.1f} |"
        for c in sorted(found, key=lambda counts: -counts.instructions)
    ]
    return "\n".join(rows and [head, "|---" + "|--:" * 8 + "|", *rows])


def _optimizers(found: Sequence[OptimizerCompileTime]) -> str:
    rows = [f"| {t.tensors} | {t.foreach} | {t.our_seconds:.2f} | {t.seconds:.2f} |" for t in found]
    head = "| AdamW's tensors | foreach | our seconds | seconds with tracing |"
    return "\n".join(rows and [head, "|--:|---|--:|--:|", *rows])


def page(outcomes: Sequence[Outcome], title: str) -> str:
    """Markdown: the results so far, and why each other case has none."""
    rows = [
        f"| {time.compiler} | {time.layers} | {time.seconds:.2f} | {time.megabytes:.0f} |"
        for time in _values(outcomes, CompileTime)
    ]
    head = ["| compiler | layers | seconds | peak memory added, MiB |", "|---|--:|--:|--:|"]
    missing = [f"- {line(outcome)}" for outcome in outcomes if outcome.status != "ok"]
    parts = [title, table(_values(outcomes, Result)), "\n".join(rows and head + rows)]
    parts.append(_optimizers(_values(outcomes, OptimizerCompileTime)))
    parts += [_comparisons(_values(outcomes, Comparison)), _cliffs(_values(outcomes, Cliff))]
    parts.append(_frozen([*_values(outcomes, Served), *_values(outcomes, Product)]))
    parts.append(_counts(_values(outcomes, Counts)))
    return "\n\n".join(filter(None, [*parts, "\n".join(missing)]))


def write(outcomes: Sequence[Outcome], title: str, stem: Path) -> None:
    record = {
        "machine": title,
        "results": [dataclasses.asdict(o.value) for o in outcomes if o.status == "ok"],
        "missing": [
            {"case": o.name, "status": o.status, "reason": o.value}
            for o in outcomes
            if o.status != "ok"
        ],
    }
    files.write(stem.with_suffix(".json"), json.dumps(record) + "\n")
    files.write(stem.with_suffix(".md"), page(outcomes, title) + "\n")
