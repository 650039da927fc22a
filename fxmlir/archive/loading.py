"""Reads an archive: each module from a snapshot if there is one, and otherwise through torch."""

import contextlib
import functools
import gc
import logging
import pickle
from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from fxmlir import cache, torch_internals, weights
from fxmlir.archive import programs, tensors
from fxmlir.archive.container import Reader
from fxmlir.archive.programs import Stored
from fxmlir.archive.snapshots import Snapshot
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.context import ir_context
from fxmlir.freezing import watches
from fxmlir.runtime.module.compiled import CompiledModule, with_plan
from fxmlir.runtime.plan import warming
from fxmlir.runtime.plan.planning import plan_of
from fxmlir.runtime.plan.warming import Examples

_log = logging.getLogger("fxmlir")


def resolve(device: str | torch.device | int) -> torch.device:
    """With its index, if it has one."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device={device!r}: {str(error).splitlines()[0]}") from None


def _read_again(
    stored: Stored, path: str, renamed: dict[str, str], values: tensors.Values
) -> GraphModule:
    from fxmlir.archive.rebuilding import Source

    return Source.of(stored, path, renamed).module(values)


def _watch_folded(module: GraphModule, stored: Stored, values: tensors.Values) -> None:
    for folded_by, paths in stored.folded.items():
        watches.add(module, weights.find(module, paths), folded_by)
    if tensors.FOLDED in values:
        watches.add(module, values[tensors.FOLDED], "freeze=True")


class Loader:
    def __init__(self, archive: Reader, device: torch.device | None, *, may_map: bool) -> None:
        self.archive = archive
        self.path = archive.path
        self.device = device
        self.keys = programs.read_keys(archive)
        self.tensors = tensors.TensorReader(archive, may_map=may_map)
        with self._explaining_failure():
            models = programs.models_for(self.keys)
            self.stored = {model: Stored.read(archive, model) for model in models}
            for stored in self.stored.values():
                self.tensors.unmapped |= stored.watched_files()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if errors.is_out_of_memory(error):
                raise
            raise ValueError(
                f"torch {torch.__version__} cannot load {self.path}: {error.__cause__ or error}\n"
                "note: import whatever defines its custom ops and its input and output classes "
                "first, and give `device` if it was saved on one that is not here"
            ) from error

    def _snapshot(self, name: str) -> Snapshot | None:
        """The cache's comes first, since it is there only if the archive's has not served."""
        found: Snapshot | None = cache.get(name)
        if found is None and name in self.archive.entries:
            found = pickle.loads(self.archive.read(name))
        return found

    def _restore(self, stored: Stored, name: str) -> tuple[GraphModule, Examples] | None:
        """If this fails for a lack of the process's own, `_rebuild` fails too, and says why."""
        try:
            snapshot = self._snapshot(name)
            if snapshot is None or (self.device and snapshot.devices - {self.device}):
                return None
            values = self.tensors.read(stored.tables, snapshot.dtypes)
            read_again = functools.partial(_read_again, stored, self.path, snapshot.renamed)
            module, examples = snapshot.restore(stored.tables, values, read_again)
        except Exception as error:
            if errors.is_out_of_memory(error):
                raise
            _log.info("%s is planned anew: %s", self.path, errors.describe(error))
            return None
        _watch_folded(module, stored, values)
        return module, examples

    def _rebuild(self, stored: Stored, name: str) -> tuple[GraphModule, Examples]:
        from fxmlir.archive import migrations, rebuilding, retargeting

        with ir_context():
            source = rebuilding.Source.of(stored, self.path, {})
            move = rebuilding.move_for(source, self.path, self.device) if self.device else None
            source.renamed.update(rebuilding.register_kernels(source.contents, self.path))
            with self._explaining_failure():
                source = source.moved(move) if move else source
                locations = move.locations if move else None
                dtypes = torch_internals.dtypes_by_code()
                values = self.tensors.read(source.stored.tables, dtypes, locations)
                module = source.module(values)
            plan = plan_of(module, strict=False)
            is_wrong = migrations.has_wrong_kernel(source.contents)
            is_as_saved = not move and not is_wrong
            if plan and is_as_saved and (snapshot := source.snapshot(module, plan, values)):
                cache.put(name, snapshot)
            module = with_plan(module, plan, strict=False)
        _watch_folded(module, stored, values)
        if (move and move.changes_kind) or is_wrong:
            module = retargeting.for_its_device(module)
        return module, Examples.of(module)

    def modules(self, *, warm: bool) -> list[GraphModule]:
        found = []
        for model, stored in self.stored.items():
            name = stored.snapshot_name(model)
            module, examples = self._restore(stored, name) or self._rebuild(stored, name)
            if warm:
                assert isinstance(module, CompiledModule)
                warming.warm(examples, module.native_runs)
            found.append(module)
        if warm:
            gc.collect()  # a full collection is nearly due, and would stall a call for 0.1 s
        return found
