"""Programs on which other fusion compilers went wrong."""

import pytest
import torch
from hard_cases import CASES
from harness import build, check, compare, on_every_target

# Random numbers, matmuls, sorts and a GPU's long scatters are PyTorch's. All else is fused.
NATIVE = ("rand_like", "empty", "bernoulli_", "dropout", "sort", "matmul", "index_add_")


@on_every_target
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("hyperbolics")])
def test_equals_eager(name, target):
    torch.manual_seed(0)
    function, inputs = CASES[name]()
    check(function, *inputs, target=target, native=NATIVE)


@on_every_target
def test_hyperbolics_do_not_overflow_early(target):
    """Some releases of eager do overflow here, so the reference is eager in float64."""
    function, inputs = CASES["hyperbolics_do_not_overflow_early"]()

    def reference(*args):
        return tuple(result.float() for result in function(*(x.double() for x in args)))

    compare(build(function, inputs, target), reference, inputs, target)
