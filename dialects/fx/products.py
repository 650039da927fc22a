"""Where a matrix product stops being a kernel of ours.

With few rows a product is bound by reading its weight, and gains from whatever is fused into it.
With many it is bound by arithmetic, at which a library is better.
"""

FEW_ROWS = 32  # on a CPU
FEW_ROWS_ON_GPU = 8
INT4_BLOCK = 32  # the elements of a row that `freeze` packs into neighbouring bytes

# What a CPU may have, beyond the width of its vectors.
BFLOAT16_DOT = "bfloat16-dot"  # AVX512-BF16
FAST_ONEDNN = "fast-onednn"  # oneDNN multiplies float32 faster than torch's BLAS does
FEATURES = (BFLOAT16_DOT, FAST_ONEDNN)
