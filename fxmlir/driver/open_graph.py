"""One FX graph while it is MLIR: imported once, and then changed by one pass after another."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import GraphModule

from fxmlir.diagnosis import reproducers
from fxmlir.diagnosis.excerpts import Original
from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program
from fxmlir.dialects.fx.program import Settings
from fxmlir.dumps import Dumps
from fxmlir.frontend import importer
from fxmlir.options import Options
from fxmlir.passes import manager


@dataclass(frozen=True)
class Step:
    """A transform's options, and those of them and of the graph that passes read."""

    options: Options
    settings: Settings


@dataclass(frozen=True)
class Rewrite:
    name: str  # of the pass
    step: Step


def _nodes(function: ir.Operation) -> set[str]:
    return {native.node_of(op) for op in ops.children(function) if native.is_native(op.name)}


class OpenGraph:
    """It knows the rewrites that have fired, so its IR can be dropped and made again.

    That serves a pass that failed half way, and a second try at fusion.
    """

    def __init__(self, source: GraphModule, rewrites: Sequence[Rewrite] = ()) -> None:
        self.source = source
        self.rewrites = list(rewrites)
        self._module: ir.Module | None = None
        self._history = Dumps(None)  # of the IR so far, which has no folder until it is used

    @property
    def module(self) -> ir.Module:
        assert self._module is not None
        return self._module

    def drop_ir(self) -> None:
        self._module = None

    def module_for(self, step: Step, dumps: Dumps) -> ir.Operation:
        """The module after `effects` and the rewrites so far, set up for a step's passes."""
        if self._module is None or (dumps.is_wanted and not self._history.is_wanted):
            self._import(step, dumps)
        elif dumps.is_wanted:
            dumps.take_over(self._history)
        self._history = Dumps(None)
        return self._configure(step, dumps)

    def _import(self, step: Step, dumps: Dumps) -> None:
        first = self.rewrites[0].step if self.rewrites else step
        self._module = importer.import_graph(self.source, first.settings)
        dumps.start(self._module)
        self._run(["effects"], first, dumps, after=[])
        for at, rewrite in enumerate(self.rewrites):
            self._configure(rewrite.step, dumps)
            self._run([rewrite.name], rewrite.step, dumps, after=self.passes_so_far[: at + 1])

    @property
    def passes_so_far(self) -> list[str]:
        return ["effects", *(rewrite.name for rewrite in self.rewrites)]

    def _configure(self, step: Step, dumps: Dumps) -> ir.Operation:
        module = self.module.operation
        old = Settings.read(module)
        new = dataclasses.replace(step.settings, device=old.device, symbols=old.symbols)
        if new != old:
            new.write(module)
            dumps.after_edit("options")
        return module

    def _run(self, names: Sequence[str], step: Step, dumps: Dumps, after: Sequence[str]) -> None:
        module = self.module
        self._module = None  # a failure may leave it in any state
        with reproducers.of_passes(
            [*after, *names],
            lambda: importer.import_graph(self.source, step.settings),
            dumps.folder,
        ):
            manager.run(module.operation, names, verify=step.options.strict, after=dumps.after)
        self._module = module

    def run(self, names: Sequence[str], step: Step, dumps: Dumps) -> None:
        """Runs passes on what `module_for` gave."""
        self._run(names, step, dumps, after=self.passes_so_far)

    def rewrite(self, name: str, step: Step) -> list[str]:
        """Returns the nodes that the pass marked or, if a user's marks none, those it removed.

        One of ours that marks nothing has changed nothing.
        """
        if self._module is None:
            self._history = Dumps(None, in_memory=step.options.dump_dir is not None)
            self._import(step, self._history)
        function = program.graphs(self._configure(step, self._history))[0]
        is_users = manager.PASSES[name].function is not None
        before = _nodes(function) if is_users else set()
        self._history.start_clock()
        self.run([name], step, Dumps(None))
        marked = [
            op
            for op in ops.children(function)
            if name in attributes.get(op, native.REWRITES, ()) or native.CONSTANT in op.attributes
        ]
        if is_users or marked:
            self.rewrites.append(Rewrite(name, step))
            self._history.after(name)
        removed = sorted(before - _nodes(function)) if is_users and not marked else []
        return [*map(native.node_of, marked), *removed]

    def as_imported(self, step: Step) -> Original | None:
        """What `verify` holds the rewrites against, if this step or one of theirs asks for it."""
        steps = [step, *(rewrite.step for rewrite in self.rewrites)]
        if not self.rewrites or not any(each.options.verify for each in steps):
            return None
        module = importer.import_graph(self.source, self.rewrites[-1].step.settings)
        return Original(module.operation)
