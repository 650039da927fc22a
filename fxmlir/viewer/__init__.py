"""`index.html`: a dump folder as one page that needs no other file and no network.

The data is JSON in the page, and the scripts only ever show it as text. Each long text is
compressed by itself, and unpacked when it is first looked at.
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

from fxmlir.dialects import kernel
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import program, sources
from fxmlir.report import KernelCall, Report, short_op, totals
from fxmlir.viewer import fates, picture
from fxmlir.viewer.snapshots import Snapshot

# They become one module, in which each may use the names of those before it.
_SCRIPTS = (
    *("elements", "data", "address", "query", "rows", "diff", "code", "facts", "layout"),
    *("pass_view", "call_lines", "kernel_view", "graph_view", "costs_view", "places", "main"),
)
_PROFILE = re.compile(r'(?<=<script id="profile" type="application/json">)[^<]*')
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


# The steps that are no pass, each with what happened in it.
EDITS = {
    "import": "imported from the FX graph",
    "import-fused": "imported again, since the FX graph was changed after fusion",
    "options": "the options of the next passes, set as the module's attributes",
    "assumptions": "what the next pass is to check, with what nested graphs assume",
    "overwrites": "which inputs each call's compiled kernel may overwrite",
}


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float | None
    text: str
    nodes: Snapshot  # empty from `fuse` on
    file: str = ""
    command: str | None = None


def _pack(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(), 3)).decode()


def _stage(stage: Stage) -> dict[str, Any]:
    count = len(re.findall(r"^ {4,}(?:%|\"|call )", stage.text, re.MULTILINE))
    shown = {key: getattr(stage, key) for key in ("name", "file", "seconds", "command")}
    return shown | {"note": EDITS.get(stage.name), "text": _pack(stage.text), "ops": count}


def _last_values(stages: Sequence[Stage]) -> dict[str, int]:
    """For each node with several values, the highest n of a `%node.n` in any dump."""
    found: dict[str, int] = {}
    for stage in stages:
        for node, number in re.findall(r"%(\w+)\.(\d+)(?::\d+)? = ", stage.text):
            found[node] = max(found.get(node, 0), int(number))
    return found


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
    calls: Sequence[KernelCall],
    functions: Mapping[str, ir.Operation],
    listings: Mapping[str, Mapping[str, str]],
) -> dict[str, Any]:
    name, label = calls[0].kernel, calls[0].label
    scheduled = (
        f for n, f in functions.items() if n.startswith(name) and kernel.SCHEDULED in f.attributes
    )
    before, after = totals(calls)
    return {
        "name": name,
        "label": label,
        "ops": list(dict.fromkeys(map(short_op, calls[0].ops))),
        "before": dataclasses.asdict(before),
        "after": dataclasses.asdict(after),
        "ir": _pack(sources.listing(functions[name].clone(ip=False).operation)),
        "code": _code(next(scheduled, None), listings.get(label, {})),
    }


def _as_text(json_text: str) -> str:
    """Such that nothing in it can end its element."""
    return json_text.replace("<", "\\u003c")


def page(
    title: str,
    stages: Sequence[Stage] = (),
    module: ir.Operation | None = None,
    report: Report | None = None,
    listings: Mapping[str, Mapping[str, str]] | None = None,
    failure: str | None = None,
) -> str:
    """Without a module there are only the passes, and without a report no kernels.

    `listings` has each kernel's by its label.
    """
    data: dict[str, Any] = {"title": title, "failure": failure, "passes": list(map(_stage, stages))}
    data |= {key: [] for key in ("graph", "undrawn", "lines", "kernels")}
    if module is not None:
        history = fates.History([fates.Step(stage.name, stage.nodes) for stage in stages])
        drawn = picture.Picture(program.graphs(module)[0], report or Report(), history)
        data["undrawn"] = drawn.undrawn()
        data |= {"graph": drawn.boxes, "lines": drawn.lines, "lastValues": _last_values(stages)}
    if module is not None and report is not None:
        functions = {program.name_of(function): function for function in program.kernels(module)}
        data["kernels"] = [
            _kernel(calls, functions, listings or {}) for calls in report.by_kernel().values()
        ]
        data |= {key: dataclasses.asdict(getattr(report, key)) for key in ("before", "after")}
    files = resources.files(__name__)
    parts = {name: (files / f"page.{name}").read_text("utf-8") for name in ("html", "css")}
    scripts = (files / "scripts" / f"{name}.js" for name in _SCRIPTS)
    parts["js"] = "\n".join(script.read_text("utf-8") for script in scripts)
    parts["data"] = _as_text(json.dumps(data))
    return re.sub(r"/\* (css|js|data) \*/", lambda slot: parts[slot[1]], parts["html"])


def with_profile(page: str, profile: str) -> str:
    """A page that shows the times in a profile's JSON."""
    return _PROFILE.sub(lambda _: _as_text(profile), page, count=1)
