"""The reduction `sum_exp`: the sum of `exp(x - max(x))`, taken in one loop over `x`.

Each lane keeps its sum relative to a *reference*, which is one of its earlier terms. A term that
exceeds the reference by more than `SLACK` takes its place. Either way it costs one exponential:

    gap = x - reference
    if gap > SLACK:   total = total * exp(-gap) + 1;   reference = x
    else:             total = total + exp(gap)

The result is the sum over all lanes of `total * exp(reference - maximum)`.

Without the slack, an ascending row would rescale its total at every term, and those rounding errors
would pile up. With it, each rescaling also shrinks the errors so far by a factor of at least 7.

Where the maximum is infinite or NaN the result may be anything, so its user must test for that.
"""

KIND = "sum_exp"
SLACK = 2.0
FIRST_REFERENCE = -(2 - 2.0**-23) * 2.0**127  # the least finite float32, so -inf is a term of 0
