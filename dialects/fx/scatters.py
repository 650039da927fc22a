"""Where a scatter that accumulates stops being fast, since it takes its indices in order."""

FEW_STEPS_ON_GPU = 64  # that any thread may take one after another
MOST_STEPS_ON_GPU = 4096  # where each is a whole row, and most are another owner's
ROW_FOR_AN_OWNER = 64  # elements: so much work pays for each owner reading the index
