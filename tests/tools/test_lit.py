"""What the suite's own runner lets a `RUN:` line do."""

import shlex

import lit
import pytest

from fxmlir.dialects.core.errors import CompileError


@pytest.mark.parametrize(
    "line",
    [
        "touch marker",
        "fxmlir-opt %s | tee marker",
        "fxmlir-opt %s > marker",
        "fxmlir-opt %s; touch marker",
        "fxmlir-opt %s -o marker",
        "fxmlir-opt %s -o %t/../marker",
        "fxmlir-opt %s --import=touch.py",
        "fxmlir-opt model.pt2",
        "fxmlir-opt %s --snapshot-op-locations=filename=marker",
    ],
)
def test_refused(line):
    with pytest.raises(CompileError):
        lit.script(line, "in.mlir", "scratch")


def test_arguments_are_quoted():
    script = lit.script("not fxmlir-opt -o %t < %s 2>&1 | FileCheck %s $(id)", "a b", "scratch")
    expected = f"not fxmlir-opt -o scratch < 'a b' 2>&1 | FileCheck 'a b' {shlex.quote('$(id)')}"
    assert script == lit.PRELUDE + expected
