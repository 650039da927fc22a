"""`fxmlir check`: whether fxmlir works on this machine, in a summary fit for a bug report."""

import functools
import textwrap
import time
from collections import Counter
from collections.abc import Sequence

from fxmlir.tools import steps
from fxmlir.tools.bench import patterns
from fxmlir.tools.check import probes
from fxmlir.tools.check.probes import Place as Place
from fxmlir.tools.steps import Outcome, Step

BUDGET = 450  # seconds, which with starting and ending is under 8 minutes
_LIMIT = 90  # seconds for a step; the usual is a few
_TIMED = ("add_rms_norm", "swiglu", "softcap_softmax")
_MACHINE = "versions and device"


def all_steps(place: Place) -> list[Step]:
    functions = {_MACHINE: probes.machine}
    for name in patterns.PATTERNS:
        functions[f"pattern {name}"] = functools.partial(probes.pattern, name)
    for name in probes.MODELS:
        functions[f"model {name}"] = functools.partial(probes.model, name)
    functions["frozen quantised model"] = probes.frozen_quantised
    functions["tensor cores"] = probes.tensor_cores
    functions["scatters"] = probes.scatters
    functions["float8"] = probes.float8
    functions["training step"] = probes.training
    functions["threads"] = probes.threads
    functions["streams"] = probes.streams
    functions["graph capture"] = probes.graph_capture
    functions["CUDA graphs"] = probes.cuda_graphs
    functions["moved archive"] = probes.moved_archive
    for name in _TIMED:
        functions[f"speed of {name}"] = functools.partial(probes.speed, name)
    return [Step(name, functools.partial(f, place), _LIMIT) for name, f in functions.items()]


def _line(outcome: Outcome) -> str:
    note = textwrap.shorten(str(outcome.value), 400)
    status = outcome.status.upper() if outcome.status == "failed" else outcome.status
    return f"{status:8}{outcome.name:34}{outcome.seconds:6.1f} s  {note}"


def run(command: str, chosen: Sequence[Step], budget: float = BUDGET) -> bool:
    """Prints each step as it ends. Returns whether none failed or was left for lack of time."""
    start, outcomes = time.monotonic(), []
    for outcome in steps.run(chosen, budget):
        print(_line(outcome), flush=True)
        outcomes.append(outcome)
    seconds, counts = time.monotonic() - start, Counter(outcome.status for outcome in outcomes)
    telling = [o for o in outcomes if o.status != "ok" or o.name.startswith((_MACHINE, "speed"))]
    totals = f"{counts['ok']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
    summary = [f"$ {command}", *map(_line, telling), f"{totals}, in {seconds:.0f} s"]
    print("\nTo paste into a bug report:\n\n```", *summary, "```", sep="\n", flush=True)
    return not counts["failed"] and seconds < budget
