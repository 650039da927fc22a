"""What must change in an archive's graph before torch reads it. For most archives, nothing."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from fxmlir.archive import migrations
from fxmlir.report import Report

_KERNEL = re.compile(r'(?<="torch\.ops\.fxmlir\.)\w+')
_SYMBOL = re.compile(r"Symbol\('(s\d+)'")


def _give_blocks_a_result(graph: str) -> str:
    """Torch writes a block that returns nothing with no results, and reads it only with a None."""
    empty = []

    def visit(entry: dict[str, Any]) -> dict[str, Any]:
        is_block = str(entry.get("target")).startswith("torch.ops.higher_order.")
        if is_block and entry.get("outputs") == []:
            empty.append(entry)
            entry["outputs"] = [{"as_none": True}]
        return entry

    parsed = json.loads(graph, object_hook=visit)
    return json.dumps(parsed) if empty else graph


def _give_strides_a_range(graph: str) -> str:
    """Torch writes none for a symbol that only a stride has, and 2.11 cannot read it without."""
    parsed = json.loads(graph)
    ranges = parsed["range_constraints"]
    missing = sorted(set(_SYMBOL.findall(graph)) - ranges.keys())
    ranges |= {name: {"min_val": 1, "max_val": None} for name in missing}
    return json.dumps(parsed) if missing else graph


def applied(graph: str, renamed: Mapping[str, str]) -> str:
    """`renamed` has the new names of kernels."""
    graph = _KERNEL.sub(lambda found: renamed.get(found[0], found[0]), graph)
    graph = migrations.without_library_calls(graph)
    return _give_strides_a_range(_give_blocks_a_result(graph))


def with_new_names(report: Report, renamed: Mapping[str, str]) -> Report:
    calls = (dataclasses.replace(c, kernel=renamed.get(c.kernel, c.kernel)) for c in report.calls)
    return dataclasses.replace(report, calls=tuple(calls))
