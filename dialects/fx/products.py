"""How frozen weights are laid out. It is the same on every machine, so an archive holds them so."""

PANEL = 16  # the columns of a product that lie side by side, for each step of the depth
INT4_BLOCK = 32  # the elements of a row that are packed into neighbouring bytes
FEW_COLUMNS = 4  # a right operand with no more trades places with the left, and is not packed
