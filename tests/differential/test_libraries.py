"""Other people's models against eager: with default options, frozen, and for one training step.

    pytest -m sweep -s tests/differential/test_libraries.py

All of it takes hours, so the models come in an order in which any start is a spread sample.

FXMLIR_TEST_MINUTES  stops it after so many
FXMLIR_TEST_MODELS   a regular expression that chooses among names such as `timm/resnet10t/frozen`
FXMLIR_TEST_RESULTS  a file of JSON lines to add to; what it already holds is not run again
"""

import copy
import importlib
import json
import logging
import os
import re
import signal
import time
import traceback
import warnings
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

import library_models
import pytest
import torch
from harness import has_strides_of
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import fxmlir
from fxmlir.tools import isolation
from fxmlir.tracing.state import DroppedState

SECONDS = 60  # of a processor's time, for one model in one mode
TURNS = {"transformers": 8, "timm": 3, "torchvision": 1, "diffusers": 1}  # shares of the order
EXPORTED = ("right", "right in float64", "wrong", "crashed", "refused", "too slow")
BY_DESIGN = ("matrix product", "convolution", "attention", "allocation")


class Wrong(Exception):
    pass


class Rounded(Exception):
    """A rounding has changed a gradient, as where it flips a ReLU: in float64 all agree."""


class NotExported(Exception):
    """PyTorch fails without us."""


@torch.no_grad()
def perturb(model):
    """Gates and scales that start at 0 or 1 would hide the errors of what they multiply."""
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        is_learned = weight.requires_grad or "running_" in name
        if is_learned and weight.numel() > 1 and weight.min() == weight.max():
            weight.add_(torch.rand_like(weight) / 5)


@torch.no_grad()
def nudged(model):
    """A copy whose weights are off by a rounding, which shows how far roundings carry."""
    twin = copy.deepcopy(model)
    for weight in twin.parameters():
        if weight.is_floating_point():
            weight.mul_(1 + torch.randn_like(weight) * torch.finfo(weight.dtype).eps)
    return twin


def distance(a, b):
    return (a - b).nan_to_num(0, 0, 0).abs().max().item()


def compare(got, want, run_nudged, *, strides):
    """To 1e-4 of each tensor's largest element, or to what roundings do to eager's own result."""
    got, got_structure = tree_flatten(got)
    want, want_structure = tree_flatten(want)
    if got_structure != want_structure:
        raise Wrong(f"gives {got_structure} for {want_structure}")
    noisy = None
    for i, (a, b) in enumerate(zip(got, want, strict=True)):
        if not torch.is_tensor(b):
            continue
        if (a.dtype, a.shape) != (b.dtype, b.shape) or (strides and not has_strides_of(a, b)):
            raise Wrong(f"result {i}: {[(x.dtype, x.shape, x.stride()) for x in (a, b)]}")
        if not b.is_floating_point() or not b.numel():
            if not torch.equal(a, b):
                raise Wrong(f"result {i} has other integers")
            continue
        if not torch.equal(a.isfinite(), b.isfinite()):
            raise Wrong(f"result {i} is finite in other places")
        error = distance(a, b)
        scale = distance(b, 0)
        if error > 1e-4 * scale:
            noisy = noisy or tree_leaves(run_nudged())
            if error > 16 * (noise := distance(noisy[i], b)):
                raise Wrong(f"result {i} is off by {error:.2g} in {scale:.2g}; noise {noise:.2g}")


def seeded(function, args, kwargs):
    torch.manual_seed(1)
    return function(*copy.deepcopy(args), **copy.deepcopy(kwargs))


@torch.no_grad()
def infer(case, **options):
    try:
        fast = fxmlir.compile(case.model, *case.draw(), strict=True, **options)
    except Exception:
        try:
            torch.export.export(case.model, *case.draw()).module()
        except Exception as error:
            raise NotExported(repr(error)) from None
        raise
    for _ in range(3):  # a module learns quicker ways over its first calls
        args, kwargs = case.draw()
        got = seeded(fast, args, dict(reversed(kwargs.items())))
        want = seeded(case.model, args, kwargs)
        run_nudged = partial(lambda *inputs: seeded(nudged(case.model), *inputs), args, kwargs)
        compare(got, want, run_nudged, strides=not options)


def training_step(model, inputs, **compiling):
    """Its results, its gradients and its buffers."""
    torch._dynamo.reset()
    model = copy.deepcopy(model).train()
    results = seeded(torch.compile(model, **compiling) if compiling else model, *inputs)
    results = [x for x in tree_leaves(results) if torch.is_tensor(x)]
    trained = [x for x in results if x.requires_grad]
    if trained:
        generator = torch.Generator().manual_seed(2)
        seeds = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in trained]
        torch.autograd.backward(trained, seeds)
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters()]
    return [x.detach() for x in (*results, *gradients, *model.buffers())]


def agrees_in_float64(model, inputs):
    model = copy.deepcopy(model).double()
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs
    )
    try:
        got = training_step(model, inputs, backend="fxmlir", options={"strict": True})
        want = training_step(model, inputs)
        compare(got, want, lambda: training_step(nudged(model), inputs), strides=False)
    except Exception:
        return False
    return True


def train(case):
    inputs = case.draw()

    def run_nudged():
        return training_step(nudged(case.model), inputs)

    try:
        want = training_step(case.model, inputs)
    except Exception as error:
        raise NotExported(f"eager: {error!r}") from None
    try:
        got = training_step(case.model, inputs, backend="fxmlir", options={"strict": True})
        compare(got, want, run_nudged, strides=False)
    except Exception as failure:
        if isinstance(failure, Wrong) and agrees_in_float64(case.model, inputs):
            raise Rounded(failure) from None
        try:
            traced = training_step(case.model, inputs, backend="aot_eager")
            compare(traced, want, run_nudged, strides=False)
        except Exception as error:
            raise NotExported(f"aot_eager: {error!r}") from None
        raise


MODES = {"default": infer, "frozen": partial(infer, freeze=True), "training": train}


def attempt(mode, case):
    reports = []
    handler = logging.Handler()
    handler.emit = lambda record: reports.append(getattr(record, "report", None))
    logger = logging.getLogger("fxmlir")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.DEBUG)
    try:
        MODES[mode](case)
    except NotExported as error:
        return {"outcome": "not exported", "detail": str(error)[:300]}
    except Rounded as error:
        return {"outcome": "right in float64", "detail": str(error)}
    except Wrong as error:
        return {"outcome": "wrong", "detail": str(error)[:1000]}
    except Exception as error:
        is_refusal = isinstance(error, DroppedState) or (
            type(error) is fxmlir.CompileError and error.__cause__ is None
        )
        outcome = "refused" if is_refusal else "crashed"
        return {"outcome": outcome, "detail": traceback.format_exc()[-3000:]}
    reports = list(filter(None, reports))
    return {
        "outcome": "right",
        "kernels": sum(len(report.calls) for report in reports),
        "native": {entry.op: entry.reason for report in reports for entry in report.native},
    }


def records_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def record(path, name, mode, **fields):
    with path.open("a") as file:
        print(json.dumps({"name": name, "mode": mode, **fields}), file=file)


def run_model(path, name, build, modes):
    """In a process of its own, which a signal ends if a step takes too long."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        case = build()
        perturb(case.model)
    except Exception as error:
        record(path, name, "build", outcome="not built", detail=repr(error)[:300])
        return
    record(path, name, "build", outcome="built", seconds=round(time.process_time(), 1))
    found = {}
    for mode in modes:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        start = time.process_time()
        if mode == "training" or found.get("outcome") != "not exported":
            found = attempt(mode, case)
        record(path, name, mode, **found, seconds=round(time.process_time() - start, 1))


def steps_left(path, name):
    done = {r["mode"]: r["outcome"] for r in records_in(path) if r["name"] == name}
    if done.get("build", "built") != "built":
        return []
    chosen = os.environ.get("FXMLIR_TEST_MODELS", "")
    modes = [mode for mode in MODES if mode not in done and re.search(chosen, f"{name}/{mode}")]
    return ["build", *modes] if modes and not done else modes


def in_order():
    places = []
    for library, models in library_models.LIBRARIES.items():
        shuffled = sorted(models().items(), key=lambda item: zlib.crc32(item[0].encode()))
        for i, (name, build) in enumerate(shuffled):
            places.append((i / TURNS[library], f"{library}/{name}", build))
    return [place[1:] for place in sorted(places)]


def summary(records):
    lines = []
    for library in library_models.LIBRARIES:
        own = [r for r in records if r["name"].startswith(f"{library}/")]
        builds = {r["name"]: r["outcome"] for r in own if r["mode"] == "build"}
        built = list(builds.values()).count("built")
        lines.append(f"{library}: {built} of {len(builds)} could be built small")
        for mode in MODES:
            counts = Counter(r["outcome"] for r in own if r["mode"] == mode)
            exported = sum(counts[outcome] for outcome in EXPORTED)
            outcomes = ", ".join(f"{counts[outcome]} {outcome}" for outcome in EXPORTED)
            lines.append(f"  {mode:9}{counts.total()} tried, {exported} exported: {outcomes}")
    natives = {
        (r["name"], op)
        for r in records
        for op, reason in r.get("native", {}).items()
        if not reason.startswith(BY_DESIGN)
    }
    lines.append("Models in which an op stays native, products and the like aside:")
    lines += [f"{n:6} {op}" for op, n in Counter(op for _, op in natives).most_common(25)]
    return "\n".join(lines)


@torch.no_grad()
def load_what_children_share():
    """Without autograd, whose threads would not survive a fork either."""
    importlib.import_module("diffusers.models.modeling_utils")
    case = library_models.transformers_models()["bert"]()
    infer(case, freeze=True)
    seeded(torch.compile(case.model, backend="fxmlir"), *case.draw())


@pytest.mark.sweep
def test_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for library in library_models.LIBRARIES:
        pytest.importorskip(library)
    path = Path(os.environ.get("FXMLIR_TEST_RESULTS", tmp_path / "results.jsonl"))
    end = time.monotonic() + 60 * float(os.environ.get("FXMLIR_TEST_MINUTES", "inf"))
    models = in_order()

    def sweep():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        load_what_children_share()
        for name, build in models:
            while time.monotonic() < end and (steps := steps_left(path, name)):
                modes = [step for step in steps if step in MODES]
                try:
                    isolation.call(partial(run_model, path, name, build, modes))
                except isolation.Crash as crash:
                    outcome = "too slow" if str(crash) == "SIGPROF" else "crashed"
                    step = steps_left(path, name)[0]
                    record(path, name, step, outcome=outcome, detail=str(crash))

    isolation.call(sweep)
    records = records_in(path)
    print(summary(records))
    assert any(r["outcome"] == "right" and r["kernels"] for r in records)
    assert not [r for r in records if r["outcome"] in ("wrong", "crashed") and r["mode"] in MODES]
