"""The table of op traits is complete, and nothing is assumed of an op that it lacks."""

import pytest

from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.errors import CompileError, Unsupported
from fxmlir.dialects.fx import traits
from fxmlir.passes import manager


def test_every_registered_op_has_a_row_and_every_row_an_op():
    prefixes = tuple(f"{module.Dialect.DIALECT_NAMESPACE}." for module in (fx, kernel))
    registered = {name for name in ops.NOTES if name.startswith(prefixes)}
    assert registered == {name for name in traits.TABLE if name.startswith(prefixes)}


def test_a_pointwise_row_gives_its_scalar_ops_their_traits():
    for name, row in fx.POINTWISE.items():
        scalar_ops = filter(None, (row.on_float, row.on_int, row.on_bool))
        assert all(traits.of(op).is_elementwise for op in (name, *scalar_ops))
    assert traits.of("math.exp").cost == traits.of("fx.exp").cost == fx.POINTWISE["fx.exp"].cost


@pytest.mark.parametrize("name", ["fx.cumsum", "arith.ceildivsi", "aten.add.Tensor"])
def test_an_op_with_no_row_is_an_error(name):
    with pytest.raises(Unsupported, match=f"'{name}' has no row"):
        traits.of(name)


_FLIP_AND_NEGATE = """
!t = tensor<4xf32>
func.func @f(%x: !t) -> !t {
  %value = "fx.read"(%x) : (!t) -> !t
  %flipped = "fx.slice"(%value) {dim = 0, start = "3", step = "-1"} : (!t) -> !t
  %negated = "fx.neg"(%flipped) : (!t) -> !t
  %y = "fx.materialize"(%negated) : (!t) -> !t
  return %y : !t
}
"""


def _run(*passes):
    with ir_context():
        module = ir.Module.parse(_FLIP_AND_NEGATE)
        manager.run(module.operation, passes)


@pytest.mark.parametrize("name", ["canonicalize", "fuse"])
def test_a_pass_stops_at_an_op_with_no_row(name, monkeypatch):
    monkeypatch.delitem(traits.TABLE, "fx.slice")
    with pytest.raises(CompileError, match=r"'fx\.slice' has no row"):
        _run(name)


@pytest.mark.parametrize("like", ["fx.permute", "fx.gather", "fx.constant", "fx.reduce"])
def test_only_an_elementwise_op_is_followed_without_a_rule(like, monkeypatch):
    monkeypatch.setitem(traits.TABLE, "fx.neg", traits.of(like))
    with pytest.raises(CompileError, match=r"'fx\.neg' has no rule for the indices"):
        _run("fuse", "schedule")
