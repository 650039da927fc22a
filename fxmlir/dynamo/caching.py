"""One graph of AOTAutograd's, and what `aot_compile` keeps of it.

That is the graph as it was traced, and nothing made from it. The pipeline runs again wherever it is
loaded, so it cannot go stale through a decomposition, a pattern, a pass, a frozen weight or another
processor. A saved function names `TracedGraph` by this module's name, so neither may change.
"""

import contextlib
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir import pipeline
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dynamo.compiler import Compiler
from fxmlir.freezing.refreezing import Boxed
from fxmlir.frontend import upsampling
from fxmlir.torch_internals import compilers

_META = ("val", "stack_trace", "unbacked_bindings")  # all that our transforms read of a node


def _settings(compiler: Compiler) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its transforms and its options. Where dumps go is each process's own choice."""
    return pipeline.keys_of(compiler.steps), compiler.options.model_dump(exclude={"dump_dir"})


class TracedGraph(compilers.output_code_class()):  # type: ignore[misc]
    """One graph of AOTAutograd's, which can be called and pickled."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __repr__ = object.__repr__

    def __init__(
        self, graph: GraphModule, weights: Sequence[int] | None, compiler: Compiler, *, kind: str
    ) -> None:
        """`weights` are for `Compiler`. `kind` is "inference", "forward" or "backward"."""
        super().__init__()
        compilers.takes_a_list(self)
        upsampling.after_tracing(graph)
        self.weights = weights
        self.is_backward = kind == "backward"
        self.stored: tuple[bytes, bytes | None] | None = None  # the graph, and the settings
        self.start(graph, compiler)

    def start(self, graph: GraphModule, compiler: Compiler) -> None:
        """A backward graph may never run, so it waits, unless it could add guards on sizes."""
        self.graph = graph
        self.compiler = compiler
        self.lock = threading.Lock()
        self.run: Boxed = self.compile_and_run
        inputs = (node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder"))
        if not self.is_backward:
            self.run = compiler.compile(graph, self.weights)
        elif any(isinstance(value, torch.SymInt) for value in inputs):
            with contextlib.suppress(CompileError):  # the first backward pass raises it
                self.run = compiler.compile(graph, None)

    def compile_and_run(self, args: list[Any]) -> Any:
        with self.lock:
            if self.run == self.compile_and_run:
                self.run = self.compiler.compile(self.graph, None)
        return self.run(args)

    def __call__(self, args: list[Any]) -> Any:
        return self.run(args)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is only of use to store, until its `post_compile`."""
        if self.stored is None:
            settings = None
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                settings = pickle.dumps(_settings(self.compiler))  # a user's keys may be anything
            self.stored = compilers.graph_to_bytes(self.graph, _META), settings
        live = ("graph", "compiler", "lock", "run")
        return {name: value for name, value in vars(self).items() if name not in live}

    def prepare_for_serialization(self) -> None:
        """`__getstate__` has seen to it."""

    def set_triton_bundle(self, bundle: Any) -> None:
        """It is Inductor's."""

    def post_compile(self, *_: Any) -> None:
        """Compiles what was loaded."""
        assert self.stored is not None
        data, settings = self.stored
        graph, count_guards = compilers.graph_from_bytes(data)
        guards = count_guards()
        self.start(graph, _restored(settings))
        if count_guards() != guards:
            raise CompileError(
                "a transform depends on a dynamic size in a way that it did not when the graph was "
                "stored; compile the model again"
            )


def _restored(settings: bytes | None) -> Compiler:
    """For a function from `aot_compile`, which is loaded with no call of the back end."""
    if settings is None:
        raise CompileError("the keys of this function's pipeline could not be pickled with it")
    transforms, options = pickle.loads(settings)
    try:
        steps = pipeline.for_options({}, None, pipeline.Pipeline({"transforms": transforms}))
    except ValueError as error:
        note = "import whatever registers its transforms, patterns and passes first"
        raise CompileError(errors.describe(error), note=note) from None
    return Compiler(steps, pipeline.fusion_options(steps, options))
