"""Regions of sizes, each given by *conditions*: expressions that are at least 0 within it.

`cover` finds sizes until their regions fill a box. Say that a kernel is scheduled one way for up to
4 rows, another for up to 16 and a third for more, and that its example has 8:

    in                  it picks   whose region is      which leaves
    all sizes           n = 8      n >= 5, n <= 16      n <= 4;  n >= 5, n >= 17
    n >= 5, n >= 17     n = 256    n >= 5, n >= 17      nothing
    n <= 4              n = 4      n <= 4               nothing
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ranges import Ranges

Sizes = Mapping[str, int]
Box = dict[str, tuple[int, int]]  # inclusive

UNKNOWN_SIZE = 256  # what a size with no example is taken to be
_LARGEST = 1 << 31  # for a symbol with no bound
_MOST_BOXES = 2000  # that one search looks into


def typical(size: Size, examples: Sizes) -> int:
    return expr.evaluate(size, {n: examples.get(n, UNKNOWN_SIZE) for n in expr.symbols(size)})


def holds(conditions: Iterable[Size], sizes: Sizes) -> bool:
    return all(typical(condition, sizes) >= 0 for condition in conditions)


def _halves(box: Box) -> list[Box]:
    """Along its widest side, and by ratio, since most boundaries lie at small sizes."""
    name = max(box, key=lambda name: (box[name][1] - box[name][0]) / (abs(box[name][0]) + 1))
    low, high = box[name]
    middle = math.isqrt(max(low, 1) * high) if 0 <= low < high - 1 else (low + high) // 2
    return [box | {name: (low, middle)}, box | {name: (middle + 1, high)}] if low < high else []


def find(conditions: Sequence[Size], whole: Box) -> dict[str, int] | None:
    """Values of the conditions' symbols that meet them all, as near to a usual size as it finds."""
    sums = (a + b for a, b in itertools.combinations(conditions, 2))
    if any(isinstance(total, int) and total < 0 for total in sums):
        return None
    pending = deque([{name: whole[name] for name in sorted(expr.symbols_of(conditions))}])
    for _ in range(_MOST_BOXES):
        if not pending:
            break
        box = pending.popleft()
        ranges = Ranges(box)
        if any(ranges.nonnegative(-1 - condition) for condition in conditions):
            continue
        usual = {name: min(max(UNKNOWN_SIZE, low), high) for name, (low, high) in box.items()}
        try:
            if holds(conditions, usual):
                return usual
        except ZeroDivisionError:
            pass
        pending += _halves(box)
    return None


def cover(
    bounds: Mapping[str, tuple[int | None, int | None]],
    examples: Sizes,
    region_of: Callable[[Sizes], Sequence[Size]],
) -> None:
    """Calls `region_of`, which gives the conditions of a region around the sizes that it gets."""
    whole = {
        name: (-_LARGEST if low is None else low, _LARGEST if high is None else high)
        for name, (low, high) in bounds.items()
    }
    nonempty = {name: (min(max(low, 1), high), high) for name, (low, high) in whole.items()}
    pending: list[list[Size]] = [[]]
    while pending:
        uncovered = pending.pop()
        sizes = find(uncovered, nonempty) or find(uncovered, whole)
        if sizes is not None:
            new = [each for each in region_of({**examples, **sizes}) if each not in uncovered]
            pending += ([*uncovered, *new[:at], -1 - each] for at, each in enumerate(new))
