"""`profile`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxmlir import api, dumps
from fxmlir import options as option_parsing
from fxmlir import pipeline as pipelines
from fxmlir.diagnosis import timing
from fxmlir.diagnosis.profile import Profile
from fxmlir.diagnosis.verify import Check
from fxmlir.report import REPORT
from fxmlir.runtime.module import original


@dataclass(frozen=True)
class Compiled:
    """What compiling a module leaves that the module does not hold."""

    folders: Sequence[Path]  # of its dumps
    unfrozen: Sequence[GraphModule]  # the module as it was before `freeze`, if that was on


@contextlib.contextmanager
def compiling() -> Iterator[Compiled]:
    with dumps.noting_folders() as folders, original.noting_unfrozen() as unfrozen:
        yield Compiled(folders, unfrozen)


def profile(
    module: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    pipeline: pipelines.Source | None = None,
    transforms: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> Profile:
    """Times each kernel and native op on these inputs, beside the eager ops that it replaced.

    A module or a function is first compiled, as by `compile`. So is an exported program, which
    needs no inputs if it has examples. What `compile`, `fuse` or `load` gave is timed as it is.
    """
    if args is None and kwargs is None:
        if not isinstance(module, ExportedProgram) or module.example_inputs is None:
            raise TypeError("profile needs inputs to run on; write profile(module, (x,))")
        args, kwargs = module.example_inputs
    if not isinstance(args := () if args is None else args, tuple | list):
        raise TypeError(f"args must be a tuple, not a {type(args).__name__}; write (x,) for one")
    dump_dir = option_parsing.parse(options).dump_dir
    given = {"dynamic_shapes": dynamic_shapes, "pipeline": pipeline, "transforms": transforms}
    with compiling() as compiled:
        if isinstance(module, GraphModule) and REPORT in module.meta:
            named = [name for name, value in (given | options).items() if value is not None]
            if unusable := [name for name in named if name != "dump_dir"]:
                raise ValueError(f"this module is fused already, so {unusable[0]} cannot apply")
            fused = module
        elif isinstance(module, ExportedProgram) and dynamic_shapes is not None:
            raise ValueError("this program is exported already, so dynamic_shapes cannot apply")
        else:
            fused = api.compile(module, args, kwargs, **given, **options)
    return of_fused(fused, args, kwargs or {}, compiled, dump_dir)


def of_fused(
    fused: GraphModule,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    compiled: Compiled,
    dump_dir: Path | None,
) -> Profile:
    """The times go to the folders of its graphs or, with none, to a new one in `dump_dir`."""
    if any(isinstance(part, Check) for part in fused.modules()):
        raise ValueError("with verify=True each kernel runs eager's ops too; profile it without")
    found = timing.measure(fused, args, kwargs, next(iter(compiled.unfrozen), None))
    for folder in compiled.folders or ([dumps.new_folder(dump_dir)] if dump_dir else []):
        dumps.add_profile(folder, found.to_json())
    return found
