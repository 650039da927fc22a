"""PyTorch's sample inputs and their gradients, under `torch.compile` with dynamic sizes."""

import pytest
import torch
from harness import duplicate
from test_opinfo import EVERY_ENTRY
from test_opinfo_edges import PARTS, in_parts, some_samples
from torch.utils._pytree import tree_leaves

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]


def results_and_gradients(function, inputs, *, differentiate):
    inputs = duplicate(inputs)
    leaves = [x.requires_grad_() for x in inputs[:1] if differentiate]
    torch.manual_seed(0)
    results = [x for x in tree_leaves(function(*inputs)) if torch.is_tensor(x)]
    losses = [x.sin().sum().real for x in results if x.requires_grad]
    return results, torch.autograd.grad(losses, leaves, allow_unused=True) if losses else ()


def require_eagers(function, inputs, differentiate, backend, **options):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, dynamic=True, **options)
    found, expected = (
        results_and_gradients(f, inputs, differentiate=differentiate) for f in (compiled, function)
    )
    torch.testing.assert_close(found, expected, equal_nan=True)


@in_parts
def test_results_and_gradients_are_eagers(part):
    """In float64, so that the order of a sum does not show. What tracing gets wrong is left out."""
    wrong, tried = [], 0
    defined = (op for op in EVERY_ENTRY[part::PARTS] if "empty" not in op.name)
    for op in (op for op in defined if not op.name.startswith("resize")):
        dtype = torch.float64 if torch.float64 in op.supported_dtypes("cpu") else torch.int64
        for function, inputs in some_samples(op, dtype, lambda xs: xs[0].numel() > 1)[-1:]:
            case = function, inputs, op.supports_autograd and inputs[0].is_floating_point()
            tried += 1
            try:
                require_eagers(*case, "fxmlir", options={"strict": True})
            except Exception as error:
                if not is_traced_wrongly(case):
                    wrong.append(f"{op.full_name}: {error!r:.300}")
    assert tried and not wrong, "\n".join(wrong)


def is_traced_wrongly(case):
    try:
        require_eagers(*case, "aot_eager")
    except Exception:
        return True
    return False
