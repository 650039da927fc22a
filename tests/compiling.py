"""Shows what is compiled, and makes a process forget what it has compiled."""

import contextlib
from unittest import mock

import triton

from fxmlir import targets
from fxmlir.backends.llvm import jit
from fxmlir.runtime.kernel import kernels


@contextlib.contextmanager
def compiles():
    """Lists each run of `schedule`, of LLVM and of Triton."""
    found = []

    def noting(owner, name, label):
        def call(*args, function=getattr(owner, name), **kwargs):  # noqa: B008
            found.append(label)
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    with (
        noting(targets, "_scheduled", "schedule"),
        noting(jit, "_compile", "llvm"),
        noting(triton, "compile", "triton"),
    ):
        yield found


@contextlib.contextmanager
def nothing_compiled():
    with compiles() as found:
        yield
    assert not found, found


def forget_code():
    """Later modules get none of the code that earlier ones hold, as in a new process."""
    for kernel in kernels._kernels.values():
        kernel._code = lambda: None
