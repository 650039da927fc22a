"""Takes graphs through our transforms. From one to the next they stay MLIR.

A graph is imported by the first transform that has work on it, and exported by fusion, or when
something needs it as FX. Until then the module that holds it lacks the rewrites that have fired.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from torch.fx import GraphModule
from torch.nn import Module

from fxmlir import torch_internals
from fxmlir.diagnosis import instrumenting, verify
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import assumptions, program
from fxmlir.dialects.fx.program import Settings
from fxmlir.driver.fusion import Fusion
from fxmlir.driver.open_graph import OpenGraph, Step
from fxmlir.driver.time_products import ProductTimer
from fxmlir.driver.untyped import with_untyped_nodes
from fxmlir.dumps import Dumps
from fxmlir.freezing import folding
from fxmlir.frontend import (
    autocast,
    copies,
    draws,
    effects,
    exporter,
    flex_attention,
    inference,
    overlap,
    strides,
)
from fxmlir.options import Options
from fxmlir.passes.decompose import policy
from fxmlir.report import Report
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.module import guarded
from fxmlir.runtime.module.original import Original
from fxmlir.runtime.plan.planning import Plan, plan_of

FROM_DYNAMO = "fxmlir_from_dynamo"  # in the `meta` of a graph whose inputs Dynamo guards


@dataclasses.dataclass(frozen=True)
class _Fused:
    module: GraphModule
    report: Report
    cases: list[assumptions.Case]  # that the graph around it must check


def _has_values(root: GraphModule) -> bool:
    calls = [node for node in root.graph.nodes if node.op.startswith("call_")]
    return not calls or any("val" in node.meta for node in root.graph.nodes)


def unfrozen_patterns(root: GraphModule, options: Options) -> tuple[str, ...]:
    """Under `torch.compile` such weights stay inputs, and the others have lost their names."""
    return () if FROM_DYNAMO in root.meta else options.unfrozen


def _written_out(root: GraphModule, settings: Settings) -> GraphModule:
    """With ops that can be fused in the place of those that an option takes in."""
    if settings.products == "fused" and not policy.is_bypassed("py.flex_attention", settings):
        root = flex_attention.inlined(root, settings.autocast)
    if settings.numerics == "fast":
        root = draws.rewritten(root, lambda x: not policy.is_bypassed(str(x.target), settings))
    return root


def _nested_graphs(module: Module, prefix: str = "") -> Iterator[tuple[str, GraphModule]]:
    """By their paths, and without those that are nested in them."""
    for name, child in torch_internals.children(module).items():
        if isinstance(child, GraphModule):
            yield prefix + name, child
        elif child is not None:
            yield from _nested_graphs(child, f"{prefix}{name}.")


class Compilation(contextlib.AbstractContextManager["Compilation"]):
    """Each method takes an outermost graph with its path, and sees to the graphs nested in it."""

    def __init__(self, *, ends_in_plan: bool = False) -> None:
        """With `ends_in_plan`, the fused graph stays open until `plan`. Hold `ir_context` then."""
        self._ends_in_plan = ends_in_plan
        self._fusion: Fusion | None = None  # that is kept for `plan`
        self._dumping = contextlib.ExitStack()  # finishes the dumps of that one
        self._open: dict[str, OpenGraph] = {}  # by path
        self._dumps: dict[str, Dumps] = {}  # of graphs that were exported before fusion
        self._autocast: dict[str, autocast.State] = {}
        self._context: contextlib.ExitStack | None = None

    def __exit__(self, *error: Any) -> None:
        try:
            self._dumping.__exit__(*error)
        finally:
            self._fusion = None
            self.close()

    def close(self) -> None:
        """Forgets the open graphs, and lets other threads compile."""
        context = self._context
        self._context = None
        self._open.clear()
        self._autocast.clear()
        if context is not None:
            context.close()

    def checkpoint(self) -> Callable[[], None]:
        """A function that undoes all that is done from now on."""
        saved = {path: (graph.source, list(graph.rewrites)) for path, graph in self._open.items()}

        def restore() -> None:
            self._open = {path: OpenGraph(*state) for path, state in saved.items()}

        return restore

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        if self._context is None:
            self._context = contextlib.ExitStack()
            self._context.enter_context(ir_context())
        with torch_internals.without_dispatch_modes():
            yield

    def _graph(self, root: GraphModule, path: str, step: Step, *, is_outermost: bool) -> OpenGraph:
        if path not in self._open:
            root = inference.with_values(root, step.settings.autocast)
            corrects = is_outermost and FROM_DYNAMO not in root.meta
            self._open[path] = OpenGraph(strides.corrected(root) if corrects else root)
        graph = self._open[path]
        if (source := _written_out(graph.source, step.settings)) is not graph.source:
            self._open[path] = OpenGraph(source, graph.rewrites)
        return self._open[path]

    def _step(self, root: GraphModule, path: str, options: Options) -> Step:
        if path not in self._autocast:
            self._autocast[path] = autocast.of_graph(root)
        settings = dataclasses.replace(
            options.settings,
            autocast=self._autocast[path],
            inputs_are_guarded=FROM_DYNAMO in root.meta,
            unfrozen=folding.unfrozen(root, unfrozen_patterns(root, options)),
        )
        return Step(options, settings)

    def _dumps_for(self, path: str, graph: OpenGraph, folder: Path | None = None) -> Dumps:
        """A graph keeps its folder when it is exported and imported again."""
        asked = (folder, *(rewrite.step.options.dump_dir for rewrite in graph.rewrites))
        parent = next(filter(None, asked), None)
        earlier = self._dumps.pop(path, None)
        return earlier if earlier and earlier.parent == parent else Dumps(parent)

    def rewrite(
        self,
        root: GraphModule,
        path: str,
        name: str,
        options: Options,
        may_match: Callable[[GraphModule], bool],
        *,
        is_outermost: bool = True,
    ) -> dict[str, list[str]]:
        """Runs a rewrite pass. Returns the nodes that it marked, by the path of their graph."""
        found = {}
        if may_match(root):
            with self._working():
                step = self._step(root, path, options)
                graph = self._graph(root, path, step, is_outermost=is_outermost)
                found[path] = graph.rewrite(name, step)
        for inner, child in _nested_graphs(root):
            place = f"{path}.{inner}"
            found |= self.rewrite(child, place, name, options, may_match, is_outermost=False)
        return found

    def export(self, root: GraphModule, path: str) -> GraphModule:
        """The module with its rewrites. It is the same one, if none has fired."""
        result = self._export(root, path)
        if result is not root and FROM_DYNAMO not in root.meta:  # a rewrite, too, trusts the types
            Original.of(root).attach(result, root)
        return result

    def _export(self, root: GraphModule, path: str) -> GraphModule:
        graph = self._open.pop(path, None)
        children = self._export_nested(root, path)
        if graph is None or not graph.rewrites:
            own = copies.copy_graph(root.graph)[0] if children else None
            return root if own is None else copies.with_graph(root, own, children)
        step = graph.rewrites[-1].step
        with self._working(), self._dumps_for(path, graph) as dumps:
            self._dumps[path] = dumps
            function = program.graphs(graph.module_for(step, dumps))[0]
            exported = exporter.export_graph(function, graph.source.graph)
            references = instrumenting.References(graph.as_imported(step))
            replay = verify.Replay((), dumps.folder)
            children |= instrumenting.instrument(exported, references, dir(root), replay)
        return copies.with_graph(root, exported.graph, children)

    def _export_nested(
        self, root: GraphModule, path: str, without: Container[str] = ()
    ) -> dict[str, Any]:
        return {
            inner: result
            for inner, child in _nested_graphs(root)
            if inner not in without and (result := self._export(child, f"{path}.{inner}")) != child
        }

    def fuse(
        self, root: GraphModule, path: str, options: Options, earlier: Report
    ) -> tuple[GraphModule, Report]:
        """`earlier` has what the report is to say of the steps before fusion."""
        if not _has_values(root):
            raise ValueError(
                'no node of the graph has meta["val"], so its shapes and dtypes are unknown. '
                "Make it with torch.export.export or make_fx, or run FakeTensorProp on it."
            )
        step = self._step(root, path, options)
        failures: list[str] = []
        step = Step(options, dataclasses.replace(step.settings, **overlap.settings_for(root)))
        with self._working():
            fused = self._fuse(root, path, step, failures, earlier)
        if FROM_DYNAMO not in root.meta:
            traced = root.meta.get(guarded.AUTOCAST, step.settings.autocast)
            fused.module.meta[guarded.AUTOCAST] = traced
            Original.of(root).attach(fused.module, root)
        if failures:
            warnings.warn(
                f"{len(failures)} kernel(s) failed to compile, so their ops run unfused; "
                f"strict=True raises instead. The first failure: {failures[0]}",
                stacklevel=3,
            )
        return fused.module, fused.report

    def plan(self, root: GraphModule, *, strict: bool) -> Plan | None:
        """Of the final graph: from the open module, unless that graph was edited after fusion."""
        fusion = self._fusion
        with self._working():
            return plan_of(
                root,
                strict=strict,
                graph=fusion.ir_of(root.graph) if fusion else None,
                dumps=fusion.dumps if fusion else None,
                owns_inputs=FROM_DYNAMO in root.meta,
            )

    def _fuse(
        self,
        root: GraphModule,
        path: str,
        step: Step,
        failures: list[str],
        earlier: Report,
        outer: Container[str] | None = None,
    ) -> _Fused:
        """`outer` has the symbols of the graph that runs this one, if it is a body."""
        graph = self._graph(root, path, step, is_outermost=outer is None)
        del self._open[path]
        with contextlib.ExitStack() as dumping:
            failed: tuple[str, ...] = ()
            timer: ProductTimer | None = None
            while True:
                dumps = dumping.enter_context(self._dumps_for(path, graph, step.options.dump_dir))
                slower = timer.slower_nodes if timer else {}
                settings = dataclasses.replace(
                    step.settings, failed_nodes=failed, slower_nodes=slower
                )
                fusion = Fusion(graph, Step(step.options, settings), dumps)
                if not fusion.failed_nodes:
                    if timer or not fusion.timer:
                        break
                    timer = fusion.timer
                    timer.run(fusion.module)
                    if not timer.slower_nodes:
                        break
                failures += fusion.failures
                failed += tuple(fusion.failed_nodes)
                dumping.close()
                graph.drop_ir()
            report = with_untyped_nodes(fusion.report(), fusion)
            report += earlier + Report(timings=tuple(timer.timings) if timer else ())
            dumps.report = report
            cases = assumptions.read(fusion.function)
            children = {}
            symbols = Settings.read(fusion.module).symbols
            for node in root.graph.nodes:
                for inner, body in effects.bodies(node, root).items():
                    if inner not in children and _has_values(body):
                        state = autocast.inside(node, dict(step.settings.autocast))
                        changes = {"autocast": state, "inputs_may_be_apart": False}
                        within = Step(step.options, dataclasses.replace(step.settings, **changes))  # type: ignore[arg-type]
                        fused = self._fuse(
                            body, f"{path}.{inner}", within, failures, Report(), symbols
                        )
                        children[inner] = fused.module
                        report += fused.report
                        cases += fused.cases
            # A body's checks go to the outermost graph that can make them, before anything has run.
            left = [c for c in cases if outer is not None and all(s in outer for s in c.sizes)]
            own = assumptions.merged([case for case in cases if case not in left])
            result, checks = fusion.export(own)
            if self._ends_in_plan and not path:
                self._fusion = fusion
                self._dumping.enter_context(dumping.pop_all())
        children |= self._export_nested(root, path, without=children) | checks
        is_guarded = outer is None and not step.settings.inputs_are_guarded
        cls = guarded.class_for(root) if is_guarded else None
        module = copies.with_graph(root, result, children, cls)
        module.meta[kernels.CODE] = tuple(fusion.code.values())
        return _Fused(module, report, left)
