"""`fxmlir bench`: runs a suite's cases, and keeps each result as it comes."""

import argparse
import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable, Collection

import torch
from tqdm import tqdm

from fxmlir.tools import steps
from fxmlir.tools.bench import (
    cliffs,
    counts,
    gpu_cases,
    kernels,
    more_patterns,
    patterns,
    products,
    results,
)
from fxmlir.tools.steps import Outcome, Step

_LIMIT = 900  # seconds for a case, most of them for Inductor's compiles


def _require_known(kind: str, given: list[str], known: list[str]) -> None:
    if unknown := set(given) - set(known):
        raise ValueError(f"no {kind} {min(unknown)!r}; there are {', '.join(known)}")


def _kernel_cases(args: argparse.Namespace) -> list[Step]:
    groups: dict[str, Collection[str]] = {
        "patterns": patterns.PATTERNS,
        "more_patterns": more_patterns.PATTERNS,
    }
    if args.count:
        groups["gpu_cases"] = gpu_cases.CASES
    _require_known("pattern", args.only, [*itertools.chain(*groups.values()), *groups])
    names = [name for given in args.only or groups for name in groups.get(given, [given])]
    own = [
        Step(n, functools.partial(counts.of_gpu_case, n), _LIMIT)
        for n in names
        if n in gpu_cases.CASES
    ]
    names = [name for name in names if name in kernels.PATTERNS]
    rows = args.rows or (*patterns.ROWS, *[patterns.BEYOND_GPU_CACHE] * (args.device == "cuda"))
    dtypes = [getattr(torch, name) for name in args.dtypes] or patterns.DTYPES
    measure = functools.partial(kernels.measure, device=args.device)
    return own + [
        Step(
            f"{name}, {count} rows, {str(dtype).removeprefix('torch.')}",
            functools.partial(counts.of_pattern if args.count else measure, name, count, dtype),
            _LIMIT,
        )
        for count, name, dtype in itertools.product(rows, names, dtypes)
    ]


def _model_cases(args: argparse.Namespace) -> list[Step]:
    from fxmlir.tools.bench import chat, models, workloads, zoo

    members = {"zoo": zoo.MODELS, **workloads.GROUPS, "smollm2": ("prefill", "decode_f32")}
    _require_known("model", args.only, [*zoo.MODELS, *workloads.WORKLOADS, *members])
    contenders = list(results.CONTENDERS) if args.against is None else args.against
    _require_known("contender", contenders, list(results.CONTENDERS))
    choices = models.Choices(args.device, contenders, args.rounds, args.onnx)
    # A name may be both the zoo's and a pretrained model's. Given alone, it stands for both.
    cases: list[tuple[str, Callable[[str, models.Choices], object]]] = []
    for given in args.only or ("zoo", *workloads.GROUPS):
        for name in members.get(given, [given]):
            if name in zoo.MODELS and given not in workloads.GROUPS:
                cases.append((name, models.from_zoo))
            if name in workloads.WORKLOADS and given != "zoo":
                cases.append((name, chat.measure if name in workloads.CHAT else models.pretrained))
    return [
        Step(name, functools.partial(measure, name, choices), _LIMIT)
        for name, measure in dict.fromkeys(cases)
    ]


def _product_cases(args: argparse.Namespace) -> list[Step]:
    if args.device != "cpu":
        raise ValueError("the product benchmark is for the CPU")
    _require_known("family", args.only, list(products.FAMILIES))
    return [
        Step(
            f"{family} {case.name}, {dtype}",
            functools.partial(products.measure, family, case, getattr(torch, dtype), args.rounds),
            _LIMIT,
        )
        for dtype in args.dtypes or ["float32"]
        for family in args.only or products.FAMILIES
        for case in products.FAMILIES[family][: args.cases]
    ]


def _compile_cases(args: argparse.Namespace) -> list[Step]:
    from fxmlir.tools.bench import compile_time

    optimizers = [
        Step(
            f"AdamW, {n} tensors, foreach={foreach}",
            functools.partial(compile_time.cold_optimizer, n, args.device, foreach=foreach),
            _LIMIT,
        )
        for n, foreach in compile_time.OPTIMIZER_RUNS
    ]
    models = [
        Step(
            f"{who}, {n} layers", functools.partial(compile_time.cold, who, n, args.device), _LIMIT
        )
        for who, n in compile_time.RUNS
    ]
    return models + optimizers


def _serving_cases(args: argparse.Namespace) -> list[Step]:
    from fxmlir.tools.bench import serving, zoo

    if args.device != "cpu":
        raise ValueError("the serving benchmark is for the CPU")
    _require_known("model", args.only, list(zoo.MODELS))
    names = args.only or ("llama_sdpa", "bert")
    cases = {f"{name}, two threads": functools.partial(serving.two_threads, name) for name in names}
    for n in serving.DEPTHS:  # last, since they slow their process down
        cases[f"prefill, {n} layers"] = functools.partial(serving.prefill_memory, n)
    return [Step(name, function, _LIMIT) for name, function in cases.items()]


def _training_cases(args: argparse.Namespace) -> list[Step]:
    from fxmlir.tools.bench import training

    _require_known("model", args.only, list(training.TASKS))
    measure = functools.partial(training.measure, device=args.device, rounds=args.rounds)
    return [
        Step(name, functools.partial(measure, name), 2 * _LIMIT, spoils_process=True)
        for name in args.only or training.USUAL
    ]


def _flex_cases(args: argparse.Namespace) -> list[Step]:
    from fxmlir.tools.bench import flex

    _require_known("case", args.only, list(flex.CASES))
    names = args.only or flex.CASES
    cases: dict[str, Callable[[], object]] = {
        f"{name}, {dtype}": functools.partial(flex.call_time, name, args.device, dtype, args.rounds)
        for dtype, name in itertools.product(args.dtypes or ["float32"], names)
    }
    for tokens in flex.LENGTHS if args.device == "cpu" else ():  # last, as they slow their process
        cases[f"memory, {tokens} tokens"] = functools.partial(flex.call_memory, names[-1], tokens)
    return [Step(name, function, _LIMIT) for name, function in cases.items()]


def _cliff_cases(args: argparse.Namespace) -> list[Step]:
    _require_known("op", args.only, list(cliffs.OPS))
    measure = functools.partial(cliffs.measure, device=args.device)
    drawn = (cliffs.Case.draw(args.seed, number) for number in range(args.cases))
    return [
        Step(str(case), functools.partial(counts.of_case if args.count else measure, case), _LIMIT)
        for case in drawn
        if case.op in (args.only or cliffs.OPS)
    ]


_SUITES = {
    "kernels": _kernel_cases,
    "models": _model_cases,
    "products": _product_cases,
    "serving": _serving_cases,
    "training": _training_cases,
    "flex": _flex_cases,
    "compile": _compile_cases,
    "cliffs": _cliff_cases,
}


def run(args: argparse.Namespace) -> bool:
    """Returns whether no case failed."""
    needed = ["matplotlib"] * bool(args.out) + ["transformers"] * (
        args.suite not in ("kernels", "cliffs", "products")
    )
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise ValueError(
            f"this needs {' and '.join(missing)}; install fxmlir with its [bench] extra"
        )
    if args.count and args.suite not in ("kernels", "cliffs"):
        raise ValueError("--count is for the suites kernels and cliffs")
    cases, outcomes = _SUITES[args.suite](args), list[Outcome]()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    title, stem = results.machine(args.device), f"{args.suite}-{args.device}"
    if args.count:
        title, stem = f"sm_90, estimated, torch {torch.__version__}", f"{args.suite}-counts"
    try:
        for outcome in tqdm(steps.run(cases, args.budget), total=len(cases), disable=None):
            outcomes.append(outcome)
            tqdm.write(results.line(outcome), file=sys.stderr)
            if args.out:
                results.write(outcomes, title, args.out / stem)
    finally:
        print(results.page(outcomes, title), flush=True)
    if args.out:
        results.chart(outcomes, title, args.out / f"{stem}.png")
    return all(outcome.status != "failed" for outcome in outcomes)
