import os

import pytest
import torch

from fxmlir import targets

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers share the cores, and OpenMP threads that spin would starve each other.
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--also-compile-for",
        metavar="ARCH",
        help="compile each interpreted kernel for this GPU too, such as sm_90",
    )


@pytest.fixture(autouse=True)
def also_compile_for(request, monkeypatch):
    arch, build = request.config.getoption("--also-compile-for"), targets.build

    def build_both(text, target, *rest):
        if target.kind == "interpret":
            build(text, targets.Target("cuda", arch), *rest)
        return build(text, target, *rest)

    if arch:
        monkeypatch.setattr(targets, "build", build_both)
