"""Where a matrix product stops being a kernel of ours, and how one is marked in kernel form.

With few rows a product is bound by reading its weight, and gains from whatever is fused into it.
With many it is bound by arithmetic, at which a library is better.
"""

FEW_ROWS = 32  # on a CPU
FEW_ROWS_ON_GPU = 8
INT4_BLOCK = 32  # the elements of a row that `freeze` packs into neighbouring bytes

# On a `kernel.reduce` that sums products, which need not be rounded before they are added. Each
# lane of its accumulator takes one `single` product in a step, or `pairs` of 16-bit ones, or those
# pairs by the processor's `instruction` for bfloat16.
DOT = "dot"
DOTS = ("single", "pairs", "instruction")

# What a CPU may have, beyond the width of its vectors.
BFLOAT16_DOT = "bfloat16-dot"  # AVX512-BF16
FAST_ONEDNN = "fast-onednn"  # oneDNN multiplies float32 faster than torch's BLAS does
FEATURES = (BFLOAT16_DOT, FAST_ONEDNN)
