"""A stored module as torch reads it, with a fake tensor for each node, and then planned."""

import logging
from dataclasses import dataclass, replace

import torch
from torch.fx import GraphModule

from fxmlir import cache, torch_internals
from fxmlir.archive import manifest, migrations, moving, patches
from fxmlir.archive.manifest import Manifest
from fxmlir.archive.programs import Stored
from fxmlir.archive.snapshots import Snapshot
from fxmlir.archive.tensors import Values
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import program
from fxmlir.report import REPORT
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.plan import replay
from fxmlir.runtime.plan.planning import Plan
from fxmlir.runtime.plan.warming import Examples

_log = logging.getLogger("fxmlir")


def register_kernels(contents: Manifest, path: str) -> dict[str, str]:
    """Returns the new name of each kernel whose name in the archive is not that of its text."""
    renamed = {}
    for text in contents.kernels:
        try:
            parsed = ir.Module.parse(text)
            (function,) = program.kernels(parsed.operation)
            stored = program.name_of(function)
            name = kernels.register(function).signature.name
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{path} has an invalid kernel: {errors.describe(error)}") from error
        if name != stored:
            renamed[stored] = name
    return renamed


@dataclass(frozen=True)
class Source:
    """A stored module whose kernels are registered."""

    stored: Stored
    contents: Manifest
    renamed: dict[str, str]

    @classmethod
    def of(cls, stored: Stored, path: str, renamed: dict[str, str]) -> "Source":
        return cls(stored, manifest.parse(stored.manifest, path), renamed)

    def moved(self, move: moving.Move) -> "Source":
        return replace(self, stored=move.stored(self.stored), contents=move.manifest(self.contents))

    def module(self, values: Values) -> GraphModule:
        graph = patches.applied(self.stored.graph.decode(), self.renamed).encode()
        held = values["weights"], values["constants"]
        module: GraphModule = torch_internals.deserialize(
            graph, self.stored.sample_inputs, *held
        ).module()
        module.meta[REPORT] = patches.with_new_names(self.contents.report, self.renamed)
        module.meta[replay.ENABLED] = self.contents.cuda_graphs
        module.meta[kernels.CODE] = [kernel.code() for kernel in kernels.called_by(module)]
        migrations.complete(module, self.contents)
        if self.contents.original is not None:
            self.contents.original.attach(module)
        return module

    def snapshot(self, module: GraphModule, plan: Plan, values: Values) -> Snapshot | None:
        """None for a module that holds what cannot be pickled. That only makes `load` slower."""
        if not cache.is_source_unchanged():
            return None
        try:
            return Snapshot.of(
                module,
                plan,
                Examples.of(module),
                values,
                devices=moving.sources_in(self.stored.graph.decode()),
                dtypes=torch_internals.dtypes_by_code(),
                renamed=self.renamed,
            )
        except Exception as error:
            _log.info("each load will plan this module anew: %s", errors.describe(error))
            return None


def move_for(source: Source, path: str, device: torch.device) -> moving.Move | None:
    try:
        return moving.Move.of(source.stored.graph.decode(), source.contents, device)
    except ValueError as error:
        raise ValueError(f"{path} cannot be moved to {device}: {error}") from None
