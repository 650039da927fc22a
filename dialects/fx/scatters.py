"""Where a scatter that accumulates stops being fast, since it takes its indices in order."""

FEW_STEPS_ON_GPU = 64  # that any thread may take one after another
MOST_STEPS_IN_A_CHUNK = 1024  # on a GPU, where many chunks run at once
FEW_ROWS_ON_GPU = 4096  # steps that each move a row, of which most are another owner's
MOST_ROWS_ON_GPU = 1 << 17  # likewise, into a tensor that is too large to have a copy per chunk
ROW_ON_GPU = 16  # elements
ROW_FOR_AN_OWNER = 64  # on a CPU: so much work pays for each owner reading the index
