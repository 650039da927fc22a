"""The examples. Each checks its own results against eager's."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CUDA, report_of
from profiling import fusible_ops

from fxmlir.frontend import graphs

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch):
    def run_example(name):
        path = str(EXAMPLES / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [path])
        return runpy.run_path(path)

    return run_example


def test_packed_qkv_propagates_shapes_only_after_the_swap(run, monkeypatch):
    seen, propagate = [], graphs.propagate_shapes
    monkeypatch.setattr(graphs, "propagate_shapes", lambda m: seen.append(m.code) or propagate(m))
    infos = run("packed_qkv")["infos"]
    assert [(name, i.num_matches, i.has_valid_shapes) for name, i in infos.items()] == [
        ("pack_qkv", 1, False),
        ("mlir_elementwise_fusion", 2, False),
        ("swap_attention", 1, True),
    ]
    assert ["packed_attention" in code for code in seen] == [True]


def test_adapter_fuses_before_the_weights_are_loaded(run):
    assert run("adapter")["info"].num_matches == 1


def test_the_fold_saves_the_repeated_heads(run):
    names = run("rewrites")
    assert [names["infos"][n].num_matches for n in ("fold_repeated_kv", "fuse_addmm")] == [2, 1]
    assert names["before"] - names["after"] >= 2 * 8 * names["k"].nbytes / 2**20


@pytest.mark.parametrize("name", ["train", "save_and_load"])
def test_example(name, run, capfd):
    run(name)
    assert re.search("match(es)? eager", capfd.readouterr().out)


def test_two_ranks_fuse_on_both_sides_of_a_collective():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [*torchrun, EXAMPLES / "tensor_parallel.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
        timeout=300,
    )
    steps = "kernel linear linear kernel linear kernel all_reduce wait_tensor kernel"
    expected = [f"rank {rank} matches eager: {steps}" for rank in (0, 1)]
    assert sorted(done.stdout.splitlines()) == expected, done.stderr


@pytest.mark.hub
def test_smollm2_generates_eagers_tokens(run):
    names = run("generate")
    assert names["tokens"].tolist() == names["expected"].tolist()


@pytest.mark.hub
def test_a_saved_decoding_step_generates_eagers_tokens(run, capfd):
    run("decode")["main"]()
    assert "the same tokens as eager" in capfd.readouterr().out


@pytest.mark.hub
def test_smollm2_matches_eager_with_its_small_ops_gone(run):
    model, fast, prompt = run("smollm2")["main"]()
    before, after = fusible_ops(model, prompt), fusible_ops(fast, prompt)
    print(f"{after.total()} of {before.total()} left: {dict(after)}")
    assert before.total() > 500
    assert after.total() <= 0.05 * before.total()


@pytest.mark.hub
@pytest.mark.parametrize("target", ["simulate", CUDA])
def test_smollm2_generates_eagers_tokens_in_gpu_kernels(target, run, capfd):
    _, fast, _ = run("smollm2")["main"](target)
    assert len(report_of(fast).calls) > 100
    assert "the same greedy tokens as eager" in capfd.readouterr().out


@pytest.mark.hub
def test_a_chat_streams_its_answers_from_one_archive(tmp_path):
    script = EXAMPLES / "chat.py"
    assert len(script.read_text().splitlines()) < 60
    questions = "What is the capital of France?\nAnd of Italy?\n"
    seeded = f"import runpy, torch; torch.manual_seed(0); runpy.run_path({str(script)!r})"
    saving, loading = (
        subprocess.check_output(
            [sys.executable, "-c", seeded], input=questions, cwd=tmp_path, text=True
        )
        for _ in range(2)
    )
    assert [path.name for path in tmp_path.iterdir()] == ["chat.pt2"]
    assert "Paris" in saving
    assert "Paris" in loading
