"""How frozen weights are laid out. It is the same on every machine, so an archive holds them so.

A *panel* is 16 columns of a product, side by side for each step of the depth. Narrow elements are
in 32-bit *words*, each of which holds several steps of one column. Even steps fill the low half of
a word and odd steps the high half, so one shift and one mask give two neighbouring steps as a pair
of 16-bit numbers, which is what a CPU's dot instructions take. From the lowest bit up:

    bfloat16    0 | 1
    8 bits      0 2 | 1 3
    4 bits      0 2 4 6 | 1 3 5 7

An integer is stored as its excess over the least that the word can hold, so it has no sign.
"""

CONTRACTIONS = ("fx.contract", "fx.grouped_contract")

PANEL = 16
INT4_BLOCK = 32  # outside panels, the elements of a row that are packed into neighbouring bytes
FEW_COLUMNS = 4  # a right operand with no more trades places with the left, and is not packed
