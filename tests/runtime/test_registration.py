"""Registering a kernel as an op."""

import itertools
import sys
import threading

import pytest
import torch
from harness import assert_same, build, report_of

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import program
from fxmlir.passes.fuse.outline import kernel_name
from fxmlir.runtime.kernel import kernels


def interrupter(steps):
    """A trace function that is Ctrl-C after this many lines of ours or of `torch.library`."""
    count = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("kernels.py", "library.py", "fake_impl.py")):
            return None
        if event == "line" and next(count) == steps:
            raise KeyboardInterrupt
        return trace

    return trace


def test_an_interrupt_at_any_line_leaves_the_kernel_usable(monkeypatch):
    # A trace function, unlike a signal, can raise just before a `with` would release its lock.
    monkeypatch.setattr(kernels, "_defining", threading.RLock())
    x = torch.randn(3)
    text = kernels.named(report_of(build(lambda x: x * 0.5, (x,))).calls[0].kernel).text
    tracer, compiled = sys.gettrace(), []
    with ir_context():
        for steps in itertools.count():
            scale = 70_000.0 + steps
            parsed = ir.Module.parse(text.replace("5.000000e-01", repr(scale)))
            kernel_name(function := program.kernels(parsed.operation)[0])
            sys.settrace(interrupter(steps))
            try:
                kernels.register(function)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            op = kernels.register(function).op
            for key in ("CompositeExplicitAutograd", "Autograd", "Negative", "Meta"):
                assert op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key, key)), steps
            assert op(x.to("meta")).shape == x.shape
            compiled.append((scale, op))
    assert steps > 50
    for scale, op in compiled[:: len(compiled) // 4]:
        fast = build(lambda x, scale=scale: x * scale, (x,))
        assert str(op) in fast.code
        assert_same((fast(x), op(x)), (x * scale, x * scale))
        with pytest.raises(RuntimeError, match="no backward"):
            op(x.clone().requires_grad_()).sum().backward()
