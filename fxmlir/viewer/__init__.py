"""`index.html`: a dump folder as one page that needs no other file and no network.

The data is JSON in the page, and `page.js` only ever shows it as text. Each long text is compressed
by itself, and unpacked when it is first looked at.
"""

import base64
import dataclasses
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from fxmlir.dialects import kernel, ops, program, sources
from fxmlir.dialects.bindings import ir
from fxmlir.report import KernelCall, Report, short_op, totals
from fxmlir.viewer import picture

# Each listing's title and language, by its extension, the most readable first.
_LISTINGS = {
    "py": ("Triton", "python"),
    "ttir": ("TTIR", "mlir"),
    "ttgir": ("TTGIR", "mlir"),
    "ptx": ("PTX", "asm"),
    "amdgcn": ("AMDGCN", "asm"),
    "s": ("Assembly", "asm"),
    "vector.mlir": ("Vector IR", "mlir"),
    "ll": ("LLVM IR", "llvm"),
    "llir": ("LLVM IR", "llvm"),
}


@dataclass(frozen=True)
class Stage:
    name: str
    file: str
    seconds: float | None
    text: str


def _pack(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(), 3)).decode()


def _stage(stage: Stage) -> dict[str, Any]:
    count = len(re.findall(r"^ {4,}(?:%|\"|call )", stage.text, re.MULTILINE))
    return dataclasses.asdict(stage) | {"text": _pack(stage.text), "ops": count}


def _code(function: ir.Operation | None, listings: Mapping[str, str]) -> list[dict[str, str]]:
    found = []
    for suffix, (title, language) in _LISTINGS.items():
        for extension, text in listings.items():
            if match := re.fullmatch(rf"(?:phase(\d+)\.)?{re.escape(suffix)}", extension):
                name = f"{title}, phase {match[1]}" if match[1] else title
                found.append({"title": name, "language": language, "text": _pack(text)})
    if function is not None:
        text = _pack(sources.listing(function.clone(ip=False).operation))
        found.insert(1, {"title": "Kernel form", "language": "mlir", "text": text})
    return found


def _kernel(
    name: str,
    calls: Sequence[KernelCall],
    functions: Mapping[str, ir.Operation],
    listings: Mapping[str, str],
) -> dict[str, Any]:
    scheduled = (
        f for n, f in functions.items() if n.startswith(name) and kernel.SCHEDULED in f.attributes
    )
    places = dict.fromkeys(source for call in calls for source in call.sources)
    splits = {(split.source, split.reason): None for call in calls for split in call.splits}
    function, (before, after) = functions[name], totals(calls)
    return {
        "name": name,
        "calls": len(calls),
        "ops": list(dict.fromkeys(map(short_op, calls[0].ops))),
        "before": dataclasses.asdict(before),
        "after": dataclasses.asdict(after),
        "inputs": list(map(picture.type_text, ops.body(function).arguments)),
        "outputs": list(filter(None, map(picture.type_text, ops.children(function)[-1].operands))),
        "sources": list(map(picture.place, places)),
        "splits": [{"source": picture.place(source), "reason": why} for source, why in splits],
        "ir": _pack(sources.listing(function.clone(ip=False).operation)),
        "code": _code(next(scheduled, None), listings),
    }


def page(
    title: str,
    stages: Sequence[Stage],
    module: ir.Operation | None,
    report: Report | None,
    listings: Mapping[str, Mapping[str, str]],
    failure: str | None,
) -> str:
    """Without a module there are only the passes, and without a report no kernels."""
    data: dict[str, Any] = {"title": title, "failure": failure, "graph": [], "kernels": []}
    data["passes"] = list(map(_stage, stages))
    if module is not None:
        data["graph"] = picture.boxes(program.graphs(module)[0], report.calls if report else ())
    if module is not None and report is not None:
        functions = {program.name_of(function): function for function in program.kernels(module)}
        data["kernels"] = [
            _kernel(name, calls, functions, listings.get(name, {}))
            for name, calls in report.by_kernel().items()
        ]
        data |= {key: dataclasses.asdict(getattr(report, key)) for key in ("before", "after")}
    files = resources.files(__name__)
    parts = {name: (files / f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    parts["data"] = json.dumps(data).replace("<", "\\u003c")  # so no text can end the element
    return re.sub(r"/\* (css|js|data) \*/", lambda slot: parts[slot[1]], parts["html"])
