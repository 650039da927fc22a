"""Exactly rounded float32 division of many elements by one divisor, in under half the instructions.

With `r` the rounded reciprocal of `d`, and `q` the rounded `x * r`, `q + (x - q*d) * r` in two FMAs
is the rounded `x / d` (Brisebarre, Muller and Raina, 2004), unless something underflows or
overflows. So a divisor far from 1 gets a NaN for its reciprocal, an overflow makes one too, and if
any of a thread's few results is then a NaN or tiny, it divides them in the ordinary way.
"""

import struct

PACK = 4  # elements that share a branch
FURTHEST_DIVISOR, _LEAST_QUOTIENT = 2.0**40, 2.0**-60


def _assembly() -> str:
    """Its operands are each a pack: the results, the dividends, the divisors, their reciprocals."""
    least = f"0f{struct.pack('>f', _LEAST_QUOTIENT).hex()}"
    quick, slow, results = list[str](), list[str](), list[str]()
    for i in range(PACK):
        result, x, d, r = (f"${kind * PACK + i}" for kind in range(4))
        quick += [
            f"mul.rn.f32 q{i}, {x}, {r}",
            f"neg.f32 t, q{i}",
            f"fma.rn.f32 t, t, {d}, {x}",
            f"fma.rn.f32 q{i}, t, {r}, q{i}",
            f"abs.f32 t, q{i}",
            f"setp.ge.f32 {'also' if i else 'ok'}, t, {least}",
            *["and.pred ok, ok, also"] * bool(i),
        ]
        slow.append(f"div.rn.f32 q{i}, {x}, {d}")
        results.append(f"mov.f32 {result}, q{i}")
    declarations = [f".reg .f32 t, q<{PACK}>", ".reg .pred ok, also"]
    before = "; ".join([*declarations, *quick, "@ok bra divided${:uid}", *slow])
    return f"{{ {before}; divided${{:uid}}: {'; '.join(results)}; }}"


ASSEMBLY = _assembly()
CONSTRAINTS = ",".join(["=f"] * PACK + ["f"] * 3 * PACK)
