"""A kernel has symbols of its own, so torch's names change neither its text nor its hash."""

import torch
from harness import build, compare, on_every_target, report_of
from torch.export import Dim

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import program
from fxmlir.passes import manager
from fxmlir.runtime.kernel import kernels

BOTH = {0: Dim.AUTO, 1: Dim.AUTO}


def test_the_names_of_inputs_and_their_example_sizes_do_not_count():
    def first(x):
        return x[1:].softmax(1) * x.shape[0]

    def second(hidden):
        return hidden[1:].softmax(1) * hidden.shape[0]

    names, torch_names = set(), set()
    for function, shape in ((first, (5, 7)), (second, (11, 6))):
        fast = build(function, (torch.randn(shape),), kernels=1, dynamic_shapes=(BOTH,))
        compare(fast, function, (torch.randn(9, 4),))
        (node,) = fast.graph.find_nodes(op="placeholder")
        torch_names.add(str(node.meta["val"].shape))
        names.add(report_of(fast).calls[0].kernel)
    assert (len(torch_names), len(names)) == (2, 1)
    assert 'sizes = ["s0", "s1"]' in kernels.named(*names).text


@on_every_target
def test_one_kernel_serves_two_sets_of_symbols_in_a_graph(target):
    def f(x, y):
        return x.sin().t().contiguous().msort(), y.msort().sin().t().contiguous()

    inputs = torch.randn(5, 7), torch.randn(12, 3)
    fast = build(f, inputs, target, kernels=2, native=["msort"], dynamic_shapes=(BOTH, BOTH))
    a, b = report_of(fast).calls
    assert a.kernel == b.kernel
    assert (a.after.bytes, b.after.bytes) == (2 * 4 * 5 * 7, 2 * 4 * 12 * 3)
    compare(fast, f, (torch.randn(4, 9), torch.randn(6, 2)), target)


def test_a_kernel_has_the_examples_of_the_symbols_that_it_is_called_with():
    text = """
    !t = tensor<?x?x?xf32, {sizes = ["s1", "u0", "s0"]}>
    module attributes {fx.symbols = {s0 = {example = 3}, s1 = {example = 40}, u0 = {min = 0}}} {
      func.func @f(%x: !t) -> !t {
        %value = "fx.read"(%x) : (!t) -> !t
        %y = "fx.materialize"(%value) : (!t) -> !t
        return %y : !t
      }
    }
    """
    with ir_context():
        module = ir.Module.parse(text)
        manager.run(module.operation, ["fuse"])
        assert list(program.kernel_examples(module.operation).values()) == [{"s0": 40, "s2": 3}]
