"""Valid IR, changed at random: the tool gives a result or a message, never a crash or a hang."""

import os
import random
import re
import signal
from collections import Counter

import pytest
import torch
from torch.export import Dim

import fxmlir
from fxmlir.tools import isolation, opt

TOKENS = re.compile(
    r'"[^"\n]*"|[%#@!]?[A-Za-z_][\w.]*?(?=x[\d?a-z]|\W)|-?\d+(?:\.\d+(?:e.\d+)?)?|\S'
)
ODD_NUMBERS = ["0", "1", "-1", "2", "7", "64", "4294967296", "9223372036854775807"]


def block(x, w, cache, ids):
    hidden = torch.nn.functional.layer_norm(x @ w + x, (8,)).bfloat16()
    cache[:2].add_(hidden[:1])
    return torch.cat([hidden, hidden.flip(0) * 0.1], 1).softmax(0), x[ids].T.sum(1), x @ w + w[0]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each dump, and the flags that take it from there to machine code."""
    folder = tmp_path_factory.mktemp("dumps")
    inputs = torch.randn(4, 8), torch.randn(8, 8), torch.zeros(5, 8), torch.tensor([1, 0, 3])
    options = {"strict": True, "transforms": {"fuse_addmm": {"enabled": False}}, "dump_dir": folder}
    fxmlir.compile(block, inputs, dynamic_shapes=({0: Dim.DYNAMIC}, None, None, None), **options)
    dumps = sorted(folder.glob("*/[0-9]*.mlir"))
    passes = [f"--{path.stem[3:]}" for path in dumps[1:]]
    passes[:1] = [f"{passes[0]} --fold-repeated-kv --fuse-addmm --reinplace --fold-constants"]
    bare = (re.sub(r" loc\(#\w+\)| *//.*|^#loc.*\n", "", p.read_text(), flags=re.M) for p in dumps)
    return [(text, " ".join(passes[at:]).split()) for at, text in enumerate(bare)]


def kind_of(token):
    return "number" if token[-1].isdigit() and token[0] in "-0123456789" else token[0]


def mutate(text, rng):
    """Mostly one token for another of its kind, so that much of the result gets past the parser."""
    tokens, roll = list(TOKENS.finditer(text)), rng.random()
    if roll < 0.15:
        lines = text.splitlines(keepends=True)
        lines[rng.randrange(len(lines))] = rng.choice([rng.choice(lines), ""])
        return "".join(lines)
    words = [token for token in tokens if len(token[0]) > 1 or token[0].isdigit()]
    old = rng.choice(tokens if roll < 0.25 else words)
    alike = [token[0] for token in tokens if kind_of(token[0]) == kind_of(old[0]) or roll < 0.25]
    new = rng.choice(ODD_NUMBERS if kind_of(old[0]) == "number" else alike)
    everywhere = roll > 0.7
    same = [token for token in tokens if token[0] == old[0]] if everywhere else [old]
    for token in reversed(same):
        text = text[: token.start()] + new + text[token.end() :]
    return text


def outcomes(corpus, seeds, folder):
    def run_all():
        found = Counter()
        for seed in seeds:
            rng = random.Random(seed)
            text, flags = rng.choice(corpus)
            (path := folder / "mutated.mlir").write_text(f"{mutate(text, rng)}// seed {seed}\n")
            flags = [*flags, *rng.choice([[], [], ["--emit=llvm"], ["--emit=triton"]])]
            signal.setitimer(signal.ITIMER_VIRTUAL, 60)  # of processor time, and it kills
            try:
                opt.main([str(path), *flags, "-o", os.devnull])
                found["accepted"] += 1
            except SystemExit as stop:
                assert re.match(rf"{re.escape(str(path))}(:\d+:\d+)?: error: \S", stop.code), seed
                found["refused"] += 1
        return found

    return isolation.call(run_all)  # after a crash, the file is the one that caused it


def test_sample(corpus, tmp_path):
    found = outcomes(corpus, range(100), tmp_path)
    assert min(found["accepted"], found["refused"]) >= 10


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(1000, 6000, 500))
def test_sweep(first, corpus, tmp_path):
    found = outcomes(corpus, range(first, first + 500), tmp_path)
    assert min(found["accepted"], found["refused"]) >= 50
