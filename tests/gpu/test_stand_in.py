"""Without a GPU, the tests of CUDA's host side run in a process that has a stand-in for one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from stand_in import run

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the tests run on this machine's GPU"),
    pytest.mark.skipif(bool(run.why_not()), reason=str(run.why_not())),
]


def under_stand_in(folder, *arguments):
    environment = run.environment(folder) | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_host_side_of_cuda(tmp_path):
    files = sorted(Path(__file__).parent.glob("test_cuda_*.py"))
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda_host"]
    summary = under_stand_in(tmp_path, "pytest", *options, *files).splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary
