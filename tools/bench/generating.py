"""Milliseconds a token: `generate` under `torch.compile`, beside a loop over a saved step.

    python -m fxmlir.tools.bench.generating [--dtype bfloat16] [--calls]

Both are SmolLM2, frozen, with a static cache of one size. A token's cost is the difference between
a long run and a short one, so the prompt and the set-up cancel. `--calls` counts the function
calls for each token instead, by the package that makes them.
"""

import argparse
import cProfile
import io
import pstats
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transformers

import fxmlir
from fxmlir.tools.bench import workloads

Generator = Callable[[int], list[int]]  # gives that many tokens

_PROMPT = 128
_SHORT, _LONG = 8, 72  # tokens
_CACHE = 256
_ROUNDS = 7
_PACKAGES = ("transformers", "torch/_dynamo", "torch/_functorch", "torch", "fxmlir")


def saved_step(model: Any, prompt: torch.Tensor) -> Generator:
    step = workloads.DecodeStep(model, prompt[:, :-1], 0, _CACHE)
    example = prompt[:, -1:].clone(), torch.tensor([_PROMPT - 1])
    fxmlir.save(fxmlir.compile(step, example, freeze=True, strict=True), file := io.BytesIO())
    file.seek(0)
    loaded = fxmlir.load(file, warm=True)

    def generate(count: int) -> list[int]:
        tokens = [example[0]]
        for position in range(_PROMPT - 1, _PROMPT - 1 + count):
            tokens.append(loaded(tokens[-1], torch.tensor([position])).argmax(-1))
        return list(map(int, tokens[1:]))

    return generate


def under_torch_compile(model: Any, prompt: torch.Tensor) -> Generator:
    options: dict[str, Any] = {"freeze": True, "strict": True}
    model.forward = torch.compile(model.forward, backend="fxmlir", fullgraph=True, options=options)
    cache = transformers.StaticCache(config=model.config, max_cache_len=_CACHE)
    settings = {"do_sample": False, "disable_compile": True, "eos_token_id": None}

    def generate(count: int) -> list[int]:
        cache.reset()
        tokens = model.generate(prompt, past_key_values=cache, max_new_tokens=count, **settings)
        return list(map(int, tokens[0, _PROMPT:]))

    return generate


def milliseconds(generate: Generator) -> float:
    seconds = []
    for count in (_SHORT, _LONG):
        start = time.perf_counter()
        generate(count)
        seconds.append(time.perf_counter() - start)
    return 1000 * (seconds[1] - seconds[0]) / (_LONG - _SHORT)


def calls(generate: Generator) -> dict[tuple[str, str], float]:
    """By the file and the name of each Python function: its calls, and those that it makes of C."""
    found = Counter[tuple[str, str]]()
    for count, sign in ((_SHORT, -1), (_LONG, 1)):
        profile = cProfile.Profile()
        profile.runcall(generate, count)
        for (file, _, name), (_, total, _, _, callers) in vars(pstats.Stats(profile))[
            "stats"
        ].items():
            if file != "~":
                found[file, name] += sign * total
                continue
            for (calling_file, _, caller), (made, *_) in callers.items():
                found[calling_file, caller] += sign * made
    return {key: count / (_LONG - _SHORT) for key, count in found.items() if count}


def _package(file: str) -> str:
    path = file.rpartition("site-packages")[2]
    return next((name for name in _PACKAGES if f"/{name}/" in path), "other")


def _print_calls(label: str, generate: Generator) -> None:
    found = calls(generate)
    print(f"{label}: {sum(found.values()):.0f} calls a token")
    for package in (*_PACKAGES, "other"):
        own = sorted(((n, key[1]) for key, n in found.items() if _package(key[0]) == package))
        most = ", ".join(f"{name} {count:.0f}" for count, name in own[:-5:-1])
        print(f"  {package:<17}{sum(count for count, _ in own):6.0f}  {most}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--calls", action="store_true")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*past_key_values")  # newer releases call it `cache`
    step, _ = workloads.decode("cpu", getattr(torch, arguments.dtype))
    prompt = torch.randint(1000, 20_000, (1, _PROMPT), generator=torch.Generator().manual_seed(0))
    racers = {
        "saved step": saved_step(step.model, prompt),
        "generate": under_torch_compile(step.model, prompt),
    }
    for _ in range(3):  # the second compiles again, for a cache that has been used
        tokens = [generate(_SHORT) for generate in racers.values()]
    if arguments.dtype == "float32" and tokens[0] != tokens[1]:
        raise RuntimeError(f"the two give other tokens: {tokens}")
    if arguments.calls:
        for label, generate in racers.items():
            _print_calls(label, generate)
        return
    rounds = [list(map(milliseconds, racers.values())) for _ in range(_ROUNDS)]
    for label, times in zip(racers, zip(*rounds, strict=True), strict=True):
        print(f"{label}: {statistics.median(times):.2f} ms a token")


if __name__ == "__main__":
    main()
