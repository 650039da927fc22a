"""An exception in a rule or a probe costs one node its fusion, and under `strict` is an error."""

import tempfile

import pytest
import torch
from harness import compare, report_of
from torch.export import Dim

import fxmlir
from fxmlir.passes.decompose import probes
from fxmlir.passes.decompose.rules import RULES


def model(x, index):
    return ((x + 1).index_fill(1, index, 3.0).flip(1) * 2).exp()


def fail_in_the_rule(patch):
    rule = RULES["aten.index_fill"]

    def half_done(site, *args):
        rule(site, *args).value(site)
        raise KeyError("lost")

    patch.setitem(RULES, "aten.index_fill", half_done)


def failing_probe(name):
    def install(patch):
        probe = getattr(probes, name)

        def failing(call, *args):
            if call.op.overloadpacket is torch.ops.aten.index_fill:
                raise KeyError("lost")
            return probe(call, *args)

        patch.setattr(probes, name, failing)

    return pytest.param(install, id=name)


@pytest.mark.parametrize(
    "install", [fail_in_the_rule, failing_probe("refusal"), failing_probe("breaking_sizes")]
)
def test_one_node_stays_native(install, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # for the reproducer
    inputs = torch.randn(4, 8), torch.tensor([1, 5])
    shapes = {0: Dim("rows")}, None
    bypassed = fxmlir.compile(model, inputs, dynamic_shapes=shapes, bypass_ops=["index_fill"])
    install(monkeypatch)
    fast = fxmlir.compile(model, inputs, dynamic_shapes=shapes)
    (native,) = report_of(fast).native
    assert (native.node, native.reason) == ("index_fill", "cannot be decomposed: KeyError: 'lost'")
    assert fast.code == bypassed.code
    compare(fast, model, inputs)
    with pytest.raises(fxmlir.CompileError, match=r"faults.py:\d+: .* \(node index_fill\) .*lost"):
        fxmlir.compile(model, inputs, dynamic_shapes=shapes, strict=True)
