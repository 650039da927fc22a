"""The algebra behind sizes and index maps agrees with Python's integers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.ranges import Ranges

RANGES = Ranges({"n": (0, None)}).with_indices({"i": 6, "j": expr.symbol("n") + 1})
divisors = st.sampled_from(["1", "2", "3", "4", "6", "12", "(n + 1)", "(2*n + 2)"])
texts = st.recursive(
    st.sampled_from(["i", "j", "n"]) | st.integers(-12, 12).map("({})".format),
    lambda parts: (
        st.builds("({} {} {})".format, parts, st.sampled_from("+-*"), parts)
        | st.builds("({} {} {})".format, parts, st.sampled_from(["//", "%"]), divisors)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), parts, parts)
    ),
    max_leaves=7,
)
POINTS = [{"i": i, "j": j, "n": n} for n in (0, 1, 4) for i in range(6) for j in range(n + 1)]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(texts)
def test_simplifying_and_bounding_are_sound(text):
    e = expr.parse(text)
    assert expr.parse(str(e)) == e
    simpler, low, high = RANGES.substitute(e, {}), RANGES.lower(e), RANGES.upper(e)
    for point in POINTS:
        value = eval(text, dict(point))
        assert expr.evaluate(e, point) == expr.evaluate(simpler, point) == value
        assert low is None or low <= value
        assert high is None or value <= high


@pytest.mark.parametrize(
    ("text", "simplified"),
    [
        ("(6*j + i) // 6", "j"),
        ("(6*j + i) // 12", "j // 2"),
        ("(i*(n + 1) + j) % (n + 1)", "j"),
        ("12*(j // 12) + 3*((j // 3) % 4) + j % 3", "j"),
        ("min(j, n)", "j"),
    ],
)
def test_index_maps_cancel(text, simplified):
    assert RANGES.substitute(expr.parse(text), {}) == expr.parse(simplified)


def test_text_is_never_run():
    with pytest.raises(ValueError, match="not an integer expression"):
        expr.parse("print(1)")


def test_the_last_strided_window_is_in_range():
    n = expr.symbol("n")
    ranges = Ranges().with_indices({"i": expr.floordiv(n + 1, 2)})
    assert ranges.within(2 * expr.symbol("i"), n)
    assert not ranges.within(2 * expr.symbol("i") + 1, n)
