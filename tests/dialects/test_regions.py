"""Covering a box of sizes with regions."""

import itertools

import pytest

from fxmlir.dialects.core import expr, regions

m, n = expr.symbol("m"), expr.symbol("n")


@pytest.mark.parametrize(
    "questions",
    [
        [(m, 4), (m, 16)],
        [(m * n, 1), (m * n, 6), (n, 7), (m * n, 96)],
        [(m * n * n, 5000), (expr.floordiv(n + 1, 2), 16), (m, 2), (m - n, 0)],
        [(m * n, 36), (m * n, 37), (n, 1)],
    ],
)
def test_each_size_lies_in_a_region_and_no_region_is_found_twice(questions):
    def region_of(sizes):
        pairs = ((most - e, e - most - 1) for e, most in questions)
        return tuple(yes if regions.holds([yes], sizes) else no for yes, no in pairs)

    def noting(sizes):
        assert 1 <= sizes["m"] <= 40 and 1 <= sizes["n"] <= 60
        found.append(region_of(sizes))
        return found[-1]

    found = []
    regions.cover({"m": (1, 40), "n": (1, 60)}, {"m": 8, "n": 8}, noting)
    points = itertools.product(range(1, 41), range(1, 61))
    assert set(found) == {region_of({"m": a, "n": b}) for a, b in points}
    assert len(found) == len(set(found))


def test_sizes_with_no_bound():
    whole = {"m": (0, 1 << 31), "n": (0, 1 << 31)}
    conditions = [m * n - (1 << 24), 3 - m]
    assert regions.holds(conditions, regions.find(conditions, whole))
    assert regions.find([m * n - 17, 4 - m * n], whole) is None
