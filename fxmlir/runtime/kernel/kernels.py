"""Kernels as ops in `torch.ops.fxmlir`. Each is registered once in a process.

A kernel's name is a hash of its IR, so two kernels of one name compute the same. Profilers show its
label too, which says what it computes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.backends.interface import Program
from fxmlir.dialects import kernel as kernel_form
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.locks import ForkSafeLock
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx import calls, names, sources, tables
from fxmlir.runtime.kernel.calls import CallSite
from fxmlir.runtime.kernel.signature import Signature
from fxmlir.runtime.kernel.variants import Variants

CODE = "fxmlir_code"  # in a module's `meta`: that of the kernels that it calls
NO_BACKWARD = (
    "a module from fxmlir.fuse or fxmlir.compile is for inference, and its kernels have no "
    'backward. To train, use torch.compile(module, backend="fxmlir").'
)

_library = torch.library.Library("fxmlir", "FRAGMENT")
_kernels: dict[str, Kernel] = {}
_kept_for_good: list[Code] = []
_defining = ForkSafeLock()


class _NoBackward(torch.autograd.Function):
    """Lets a kernel run with grad enabled, and stops a backward pass from skipping it silently."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, options: dict[str, Any], *args: Any) -> Any:
        with torch_internals.below_autograd():
            results = torch_internals.tree_leaves(kernel.call(*args, **options))
        written = [args[position] for position in sorted(kernel.signature.written)]
        ctx.mark_dirty(*written)
        return (*(result for result in results if result is not None), *written)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(NO_BACKWARD)


class Code:
    """A kernel's compiled programs. The modules that call it hold this, and the kernel does not."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.expected: list[Mapping[str, int]] = []  # the example sizes of loaded plans
        self._variants: dict[tuple[Target, frozenset[int]], Variants] = {}
        self.shared_site = functools.cache(self.site)

    def variants(self, target: Target, contiguous: frozenset[int] = frozenset()) -> Variants:
        if (found := self._variants.get((target, contiguous))) is None:
            name = self.kernel.signature.name
            expected = () if contiguous else self.expected
            found = Variants(
                name, self._named(self.kernel.text, target), target, contiguous, expected
            )
        return self._variants.setdefault((target, contiguous), found)

    def program(
        self,
        target: Target,
        contiguous: frozenset[int],
        examples: Mapping[str, int],
        overwrites: Collection[tuple[int, int]] = (),
    ) -> Program:
        return self.variants(target, contiguous).program(examples, overwrites)

    def citing(
        self, function: ir.Operation, target: Target, examples: Mapping[str, int]
    ) -> Program | None:
        """A GPU's program whose comments have this function's source lines, if the kernel's do not.

        A kernel keeps the lines of the first graph in the process that had it.
        """
        text = ops.to_text(function, locations=True)
        if target.processor != "gpu" or text == self.kernel.text:
            return None
        name = self.kernel.signature.name
        return Variants(name, self._named(text, target), target, frozenset(), ()).program(examples)

    def _named(self, text: str, target: Target) -> str:
        """A GPU's profilers show the function's name, so there it starts with its main ops."""
        kernel = self.kernel
        name = kernel.signature.name
        main_ops = kernel.label.rpartition("_")[0]
        if target.processor == "gpu":
            return text.replace(f"@{name}(", f"@{main_ops}_{name}(")
        return text

    def site(self, detour: Callable[..., Any] | None, **options: Any) -> CallSite:
        bound = detour and functools.partial(detour, **options)
        return CallSite(self.kernel.signature, self.program, bound, **options)

    def __deepcopy__(self, memo: Any) -> Code:
        return self


class Kernel:
    op: torch_internals.OpOverload  # absent until `define_op` has finished
    label: str  # of the latest graph that has it

    def __init__(self, signature: Signature, text: str) -> None:
        self.signature = signature
        read = len(signature.inputs) - len(signature.written)
        are_last = not signature.takes_lists or min(signature.written, default=read) == read
        ops.require(are_last, "calls a kernel of many tensors that does not write its last ones")
        self.text = text
        self._code: Callable[[], Code | None] = lambda: None

    def code(self) -> Code:
        """It is freed with its last holder."""
        if (code := self._code()) is None:
            code = Code(self)
            self._code = weakref.ref(code)
        return code

    def _shared_site(self, detour: Callable[..., Any] | None, **options: Any) -> CallSite:
        """For its op. If no module holds the code, as for a retraced graph, it stays for good."""
        if (code := self._code()) is None:
            code = self.code()
            _kept_for_good.append(code)
        return code.shared_site(detour, **options)

    def define_op(self) -> None:
        """After an interrupt at any point, another call finishes the job."""
        name = self.signature.name
        if not hasattr(torch.ops.fxmlir, name):
            _library.define(self.signature.schema, tags=[torch.Tag.pt2_compliant_tag])
        implementations: dict[str, Callable[..., Any]] = {
            "CompositeExplicitAutograd": self._run,
            "Autograd": self._run_at_autograd,
            "Negative": torch.library.fallthrough_kernel,  # `CallSite` resolves it
        }
        for key, function in implementations.items():
            if not torch_internals.has_kernel(f"fxmlir::{name}", key):
                _library.impl(name, function, key)
        torch_internals.register_fake(_library, name, self._fake)
        self.op = getattr(torch.ops.fxmlir, name).default

    def example_sizes(self, call: Node) -> dict[str, int]:
        """The values that its symbols had when a call of it was traced, where those are known."""
        values: Any = torch.fx.map_arg(call.args, lambda node: node.meta.get("val"))
        try:
            symbols = torch_types.symbol_values(self.signature.bindings, calls.flat(values))
        except (AttributeError, IndexError, TypeError):  # an edit has left no type, or another
            return {}
        sizes = {name: torch_internals.example_size(size) for name, size in symbols.items()}
        return {name: size for name, size in sizes.items() if size is not None}

    def call(self, *args: Any, **options: Any) -> Any:
        """Its op, on its function's arguments."""
        return self.op(*self.signature.grouped(args), **options)

    def direct_site(self, **options: Any) -> CallSite:
        """A way to call it that skips the dispatcher wherever that changes nothing."""
        return self.code().site(self.call, **options)

    def _run(self, *args: Any, **options: Any) -> Any:
        if self.signature.device_source is None and options["device"].type == "meta":
            return self._fake(*args, **options)
        return self._labelled(self._shared_site(None, **options).run, self.signature.flat(args))

    def _run_at_autograd(self, *args: Any, **options: Any) -> Any:
        site = self._shared_site(self._redispatch, **options)
        run = site.check_and_run if torch_internals.has_tangents() else site.run
        return self._labelled(run, self.signature.flat(args))

    def _labelled(self, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        if not torch_internals.is_profiling() or torch_internals.is_intercepted():
            return run(*args)
        with torch.profiler.record_function(self.label):
            return run(*args)

    def _redispatch(self, *args: Any, **options: Any) -> Any:
        tensors = args[: len(self.signature.inputs)]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            results = _NoBackward.apply(self, options, *args)
            return self.signature.pack(results[: len(self.signature.outputs)])
        with torch_internals.below_autograd():
            return self.call(*args, **options)

    def _fake(self, *args: Any, device: torch.device | None = None, **_: Any) -> Any:
        given = calls.flat(args)
        source = self.signature.device_source
        sizes = self.signature.symbols(given)
        device = device if source is None else given[source].device
        return self.signature.pack(
            [torch_types.empty(t, sizes, device) for t in self.signature.outputs]
        )


def register(function: ir.Operation) -> Kernel:
    """The kernel with this IR. Whatever the function was called, it gets that kernel's name."""
    from fxmlir.passes.fuse.outline import kernel_name  # `restore` needs no pass

    name = kernel_name(function)
    if name not in _kernels:
        # Kernel form has raw offsets and any op, and nothing checks that these are safe to run.
        ops.require(
            kernel_form.SCHEDULED not in function.attributes,
            "calls a function in kernel form, and not the kernel that it was scheduled from",
        )
        names.check_kernel(function)
        tables.verify_kernel(function)
        _kernels[name] = Kernel(Signature.read(function), ops.to_text(function, locations=True))
    known = _kernels[name]
    return restore(known.signature, known.text, sources.kernel_labels([function])[name])


def restore(signature: Signature, text: str, label: str) -> Kernel:
    """A kernel that `register` has checked, in this process or in another."""
    with _defining:
        kernel = _kernels.setdefault(signature.name, Kernel(signature, text))
        kernel.label = label
        if not hasattr(kernel, "op"):
            kernel.define_op()
    return kernel


def named(name: str) -> Kernel:
    return _kernels[name]


def behind(target: Any) -> Kernel | None:
    """The kernel that a node's target is, if it is one."""
    ours = isinstance(target, torch_internals.OpOverload) and target.namespace == "fxmlir"
    return _kernels.get(str(target).split(".")[1]) if ours else None


def called_by(root: GraphModule) -> list[Kernel]:
    graphs = (part.graph for part in root.modules() if isinstance(part, GraphModule))
    called = {behind(node.target): None for graph in graphs for node in graph.nodes}
    return [kernel for kernel in called if kernel is not None]
