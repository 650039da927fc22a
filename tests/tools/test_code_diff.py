"""The comparison of generated code overlooks names, and nothing else."""

import pytest
import torch

from fxmlir.tools import code_diff
from fxmlir.tools.bench import patterns


def test_names_do_not_count():
    one, other = (
        "def k(a, n):\n  t = a + n  # x\n  return t",
        "def f(p, q):\n  r = p + q\n  return r",
    )
    assert code_diff.anonymous_python(one) == code_diff.anonymous_python(other)
    assert code_diff.anonymous_python(one) != code_diff.anonymous_python(one.replace("+", "-"))
    assert code_diff.anonymous_llvm("%x = add %y, %y") == code_diff.anonymous_llvm(
        "%a = add %b, %b"
    )
    assert code_diff.anonymous_llvm("%x = add %y, %y") != code_diff.anonymous_llvm(
        "%a = add %b, %c"
    )


def test_a_changed_kernel_shows_in_both_back_ends(tmp_path, monkeypatch, capsys):
    def record(name):
        code_diff.main(["record", str(tmp_path / name), "--only", "pattern-swiglu-float32-1$"])
        return str(tmp_path / name)

    before = record("before")
    code_diff.main(["compare", before, record("again")])
    assert capsys.readouterr().out == "0 of 2 listings differ\n"
    function, inputs = patterns.PATTERNS["swiglu"](1, torch.float32)
    doubled = (lambda *args: function(*args) * 2), inputs
    monkeypatch.setitem(patterns.PATTERNS, "swiglu", lambda *_: doubled)
    with pytest.raises(SystemExit):
        code_diff.main(["compare", before, record("after")])
    assert capsys.readouterr().out.endswith("2 of 2 listings differ\n")
