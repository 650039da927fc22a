"""Runs transforms by stage. It cleans up and propagates shapes only where one of them asks."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.nn import Module

from fxmlir import options as option_parsing
from fxmlir.dialects.core.context import ir_context
from fxmlir.driver import Compilation
from fxmlir.frontend import graphs
from fxmlir.options import Options
from fxmlir.pipeline import config as configuration
from fxmlir.pipeline import transforms
from fxmlir.pipeline.config import STAGES, PipelineFile, TransformConfig
from fxmlir.pipeline.registry import TRANSFORMS, Transform
from fxmlir.report import Report, TransformInfo
from fxmlir.runtime.module import preconditions
from fxmlir.runtime.plan.planning import Plan

_log = logging.getLogger("fxmlir")


def _read(path: Path) -> Any:
    with path.open("rb") as stream:
        try:
            return YAML(typ="safe", pure=True).load(stream)
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is not valid YAML: {error}") from None


@functools.cache
def _defaults() -> Mapping[str, Mapping[str, Any]]:
    return dict(_read(Path(__file__).with_name("default.yaml"))["transforms"])


@dataclass(frozen=True)
class _State:
    """A module, those of its graphs that are MLIR at present, and what is known of them all."""

    module: Module
    compilation: Compilation
    is_clean: bool = False
    has_valid_shapes: bool = False

    def as_fx(self) -> Any:
        """The module, with all that our transforms have done to it."""
        module = graphs.each_with_path(self.module, self.compilation.export, nested=False)
        self.compilation.close()
        return module

    def brought_up_to(self, *, clean: bool, shapes: bool) -> _State:
        state = self
        if (clean or shapes) and not state.is_clean:
            module = graphs.each(state.as_fx(), graphs.clean)
            state = dataclasses.replace(state, module=module, is_clean=True)
        if shapes and not state.has_valid_shapes:
            module = graphs.each(state.as_fx(), graphs.propagate_shapes)
            state = dataclasses.replace(state, module=module, has_valid_shapes=True)
        return state


@dataclass(frozen=True)
class _Step:
    name: str
    transform: Transform
    config: TransformConfig
    keys: Mapping[str, Any]  # that the config was made from

    @classmethod
    def of(cls, name: str, keys: Mapping[str, Any], transform: Transform | None = None) -> _Step:
        if transform is None and name not in TRANSFORMS:
            raise ValueError(option_parsing.unknown("transform", name, TRANSFORMS))
        transform = transform or TRANSFORMS[name]
        keys = {"stage": _defaults()[name]["stage"], **keys} if name in _defaults() else keys
        return cls(name, transform, configuration.validate(transform.config, keys, name), keys)

    def apply(self, state: _State) -> tuple[Module, list[TransformInfo]]:
        module = state.module
        infos: list[TransformInfo] = []

        def call(*args: Any) -> Module:
            match self.transform.function(*args, self.config):
                case (Module() as result, TransformInfo() as info):
                    infos.append(info)
                    return result
            raise TypeError(f"the transform {self.name!r} must return (module, TransformInfo)")

        per_graph = self.transform.works_on_ir or self.config.run_per_gm
        if per_graph and not any(isinstance(part, GraphModule) for part in module.modules()):
            raise TypeError(
                f"the transform {self.name!r} needs a graph, and a {type(module).__name__} holds "
                "none. Export it with torch.export.export first."
            )
        if self.transform.works_on_ir:
            on_graph = functools.partial(call, state.compilation)
            return graphs.each_with_path(module, on_graph, nested=False), infos
        module = graphs.duplicate(state.as_fx())
        module = graphs.each(module, call) if per_graph else call(module)
        for part in module.modules():
            if isinstance(part, GraphModule):
                part.recompile()
        return module, infos

    def run(self, state: _State) -> tuple[_State, TransformInfo]:
        config = self.config
        state = state.brought_up_to(
            clean=config.requires_clean_graph, shapes=config.requires_shape_prop
        )
        module, infos = self.apply(state)
        ran = [info for info in infos if not info.skipped]
        state = _State(
            module,
            state.compilation,
            state.is_clean and all(info.is_clean for info in ran),
            state.has_valid_shapes and all(info.has_valid_shapes for info in ran),
        ).brought_up_to(clean=config.run_graph_cleanup, shapes=config.run_shape_prop)
        report = sum((info.report for info in ran), Report())
        matches = sum(info.num_matches for info in ran)
        return state, TransformInfo(not ran, matches, report=report)


def _by_stage(steps: Iterable[_Step]) -> list[_Step]:
    return sorted(steps, key=lambda step: STAGES.index(step.config.stage))


class Pipeline:
    """Transforms in the order of their stages, and within a stage in the order given."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        """`config` is `{"transforms": {name: keys}}`. Without it, this is the default pipeline."""
        given = {"transforms": _defaults()} if config is None else config
        listed = configuration.validate(PipelineFile, given, "pipeline").transforms
        self._steps = _by_stage(_Step.of(name, keys or {}) for name, keys in listed.items())

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Pipeline:
        content = _read(Path(path))
        try:
            return cls({} if content is None else content)
        except ValueError as error:
            raise ValueError(f"{path}: {str(error).removeprefix('pipeline: ')}") from None

    def run(self, graph_module: Module | ExportedProgram) -> tuple[Any, dict[str, TransformInfo]]:
        """Leaves its argument unchanged, and shares its parameters with the result."""
        if not isinstance(graph_module, Module | ExportedProgram):
            raise TypeError(f"a pipeline runs on a module, not a {type(graph_module).__name__}")
        with Compilation() as compilation:
            return self._run(graph_module, compilation)

    def _run(
        self, given: Module | ExportedProgram, compilation: Compilation
    ) -> tuple[Any, dict[str, TransformInfo]]:
        if isinstance(given, Module):
            state = _State(given, compilation)
        else:
            state = _State(preconditions.module_of(given), compilation, has_valid_shapes=True)
        infos = {}
        for step in self._steps:
            started = time.perf_counter()
            info = TransformInfo(skipped=True)
            level = logging.INFO
            outcome = "disabled"
            if step.config.enabled:
                undo = state.compilation.checkpoint()
                try:
                    state, info = step.run(state)
                    outcome = "skipped" if info.skipped else f"{info.num_matches} matches"
                except Exception as error:
                    if not step.config.skip_on_error:
                        error.add_note(f"in the transform {step.name!r} ({step.config.stage})")
                        raise
                    undo()
                    level = logging.WARNING
                    outcome = f"failed, so skipped: {error!r}"
            flags = {"is_clean": state.is_clean, "has_valid_shapes": state.has_valid_shapes}
            infos[step.name] = dataclasses.replace(info, **flags)  # type: ignore[arg-type]
            facts = step.config.stage, step.name, outcome, time.perf_counter() - started
            _log.log(
                level,
                "[%s] %s: %s, %.2f s, is_clean=%s, has_valid_shapes=%s",
                *facts,
                *flags.values(),
            )
        return state.as_fx(), infos


Source = Pipeline | str | os.PathLike[str]


def for_options(
    options: Mapping[str, Any], changes: Mapping[str, Any] | None, pipeline: Source | None = None
) -> Pipeline:
    """A pipeline as `compile` runs it: with these options over its keys, and `changes` over both.

    `pipeline` is a `Pipeline`, which is left unchanged, or its file. None is the default one.
    """
    option_parsing.parse(options)  # so that a wrong one is not blamed on a transform
    if isinstance(pipeline, str | os.PathLike):
        pipeline = Pipeline.from_yaml(pipeline)
    elif not isinstance(pipeline, Pipeline | None):
        raise TypeError(
            f"pipeline must be a file's path or a fxmlir.Pipeline, not a {type(pipeline).__name__}"
        )
    listed = {step.name: step for step in (pipeline or Pipeline())._steps}
    given = configuration.validate(PipelineFile, {"transforms": changes or {}}, "transforms")
    # Our passes drop dead code themselves, and know more of effects than a cleanup does.
    no_cleanup = {"requires_clean_graph": False, "run_graph_cleanup": False}

    def step_for(name: str) -> _Step:
        old = listed.get(name)
        transform, keys = (old.transform, old.keys) if old else (TRANSFORMS.get(name), {})
        if transform and transform.takes_options:
            keys = {**no_cleanup, **keys, **options}
        return _Step.of(name, {**keys, **(given.transforms.get(name) or {})}, transform)

    result = Pipeline({"transforms": {}})
    result._steps = _by_stage(map(step_for, listed | given.transforms))
    return result


def run_and_plan(
    pipeline: Pipeline,
    given: GraphModule | ExportedProgram,
    *,
    strict: bool,
    edit: Callable[[GraphModule], GraphModule] = lambda module: module,
) -> tuple[GraphModule, Plan | None]:
    """Runs a pipeline and then `edit`, which must not change its argument, and plans the result."""
    with ir_context(), Compilation(ends_in_plan=True) as compilation:
        module = edit(pipeline._run(given, compilation)[0])
        return module, compilation.plan(module, strict=strict)


def fusion_options(pipeline: Pipeline, options: Mapping[str, Any]) -> Options:
    """What its fusion runs with. Where it has none, these options."""
    configs = (s.config for s in pipeline._steps if s.name == transforms.FUSION)
    found = (config for config in configs if config.enabled and isinstance(config, Options))
    return next(found, None) or option_parsing.parse(options)


def keys_of(pipeline: Pipeline) -> dict[str, dict[str, Any]]:
    """Those of each transform, as they were validated, without `dump_dir`."""
    return {step.name: step.config.model_dump(exclude={"dump_dir"}) for step in pipeline._steps}
