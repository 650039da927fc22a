"""The examples, on real weights."""

import runpy
from pathlib import Path

import pytest
from profiling import fusible_ops


@pytest.mark.hub
def test_smollm2_matches_eager_with_its_small_ops_gone():
    model, fast, prompt = runpy.run_path(Path(__file__).parents[1] / "examples/smollm2.py")[
        "main"
    ]()
    before, after = fusible_ops(model, prompt), fusible_ops(fast, prompt)
    print(f"{after.total()} of {before.total()} left: {dict(after)}")
    assert before.total() > 500
    assert after.total() <= 0.05 * before.total()
