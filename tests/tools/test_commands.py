"""`fxmlir check` and `fxmlir bench`, and how they outlive a step that fails."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from harness import CUDA

import fxmlir
from fxmlir.tools import check, cli, steps
from fxmlir.tools.bench import products, results, running
from fxmlir.tools.steps import Step

LIMIT = 200


def cannot_run():
    raise steps.Skip("not here")


def test_a_crash_a_hang_and_an_error_each_cost_one_line(capsys):
    planned = [
        Step("first", os.getpid, LIMIT),
        Step("hang", functools.partial(time.sleep, 1000), 0.5),
        Step("crash", functools.partial(signal.raise_signal, signal.SIGKILL), LIMIT),
        Step("error", functools.partial(int, "x"), LIMIT),
        Step("last", os.getpid, LIMIT),
    ]
    assert not check.run("fxmlir check", planned)
    lines, summary = capsys.readouterr().out.split("To paste into a bug report")
    rows = [line.split(maxsplit=4) for line in lines.strip().splitlines()]
    assert [(status, note) for status, *_, note in rows[1:4]] == [
        ("FAILED", "did not end within 0.5 s"),
        ("FAILED", "crashed with SIGKILL"),
        ("FAILED", "ValueError: invalid literal for int() with base 10: 'x'"),
    ]
    assert len({rows[0][4], rows[4][4], str(os.getpid())}) == 3
    assert summary.count("FAILED") == 3
    assert "2 passed, 3 failed, 0 skipped" in summary


def test_a_budget_ends_the_step_that_runs_and_skips_the_rest():
    planned = [Step("long", functools.partial(time.sleep, 1000), LIMIT), Step("next", int, LIMIT)]
    found = [(outcome.status, outcome.value) for outcome in steps.run(planned, budget=0.5)]
    assert found == [("skipped", "the budget of 0.5 s is spent")] * 2


def test_check_runs_each_kind_of_step_in_the_simulator(capsys):
    wanted = ("versions", "pattern swiglu_fp8", "model conv", "training", "threads", "streams")
    chosen = [s for s in check.all_steps(check.Place("simulate")) if s.name.startswith(wanted)]
    assert check.run("fxmlir check", chosen)
    assert "5 passed, 0 failed, 1 skipped" in capsys.readouterr().out


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["cpu", "simulate", CUDA])
def test_the_whole_check(device, capsys):
    cli.main(["check", "--device", device])
    passed = {"cpu": 22, "simulate": 19, "cuda": 24}[device]
    assert f"{passed} passed, 0 failed" in capsys.readouterr().out


def read_record(folder):
    return json.loads((folder / "kernels-cpu.json").read_text())


def timed_like_the_last(folder):
    """A case that can only succeed if the one before it is on disk already."""
    return results.Result(**read_record(folder)["results"][-1] | {"name": "later"})


def test_bench_keeps_each_result_and_goes_on(tmp_path, monkeypatch, capsys):
    seconds = {"fxmlir": 1e-6, "inductor": 3e-6, "inductor_pdl": 2e-6}
    cases = [
        Step(
            "early", functools.partial(results.Result, "early", "1 row", "float32", seconds), LIMIT
        ),
        Step("broken", os.abort, LIMIT),
        Step("offline", cannot_run, LIMIT),
        Step("later", functools.partial(timed_like_the_last, tmp_path), LIMIT),
    ]
    monkeypatch.setitem(running._SUITES, "kernels", lambda args: cases)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["bench", "--out", str(tmp_path), "--budget", "500"])
    record, page = read_record(tmp_path), capsys.readouterr().out
    assert [result["name"] for result in record["results"]] == ["early", "later"]
    assert [tuple(case.values()) for case in record["missing"]] == [
        ("broken", "failed", "crashed with SIGABRT"),
        ("offline", "skipped", "not here"),
    ]
    assert page == (tmp_path / "kernels-cpu.md").read_text()
    assert " 2.00 |" in page  # against the faster Inductor
    assert (tmp_path / "kernels-cpu.png").stat().st_size


def test_bench_skips_a_model_that_it_cannot_download(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    cli.main(["bench", "models", "--only", "smollm2"])
    assert capsys.readouterr().out.count("its model cannot be had") == 2


def test_bench_products_races_each_contender():
    case = products.FAMILIES["depthwise"][-1]
    result = products.measure("depthwise", case, torch.float32, rounds=1)
    assert result.seconds.keys() == {results.FROZEN, "eager", "onednn"}
    assert (result.operations, result.natives) == (2 * 75 * 19 * 23 * 9, 0)


def test_bench_holds_a_frozen_model_against_the_faster_runtime():
    seconds = {results.FROZEN: 0.002, "openvino": 0.003, "onnxruntime": 0.005, "dynamic": 0.004}
    served = [
        results.Served("both", "serving", seconds, natives=7, error=1.25),
        results.Served("one", "serving", {results.FROZEN: 0.001, "openvino": 0.006}, 0, None),
    ]
    page = results.page([steps.Outcome(row.name, "ok", row, 0) for row in served], "title")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines()[-3:]]
    assert rows == [
        ["both", "2.00", "1.50", "1.50", "2.50", "0.50", "1.25", "7"],
        ["one", "1.00", "", "6.00", "", "", "", "0"],
        ["geometric mean", "", "1.50", "3.00", "2.50", "0.50", "1.25", ""],
    ]


def test_asking_for_gpu_tests_leaves_out_the_sweeps():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu"]
    listed = subprocess.check_output(
        [*command, Path(__file__).parents[1] / "backends/test_numerics.py"]
    )
    assert b"test_transcendentals_are_within_bounds[exp-cuda]" in listed
    assert b"every_float32" not in listed


def test_explain_picks_one_of_several_modules(tmp_path, capsys):
    fast = fxmlir.compile(lambda x: x.sin().exp(), (torch.ones(4),), strict=True)
    fxmlir.save({"first": fast, "second": fast}, path := str(tmp_path / "two.pt2"))
    cli.main(["explain", path, "--module", "second"])
    assert "1 kernel" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="one of its keys: first, second"):
        cli.main(["explain", path])
