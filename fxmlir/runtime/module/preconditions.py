"""What a trace took for granted, besides the types of its inputs. Archives keep it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxmlir import torch_internals
from fxmlir.frontend import modes

KEY = "fxmlir_preconditions"  # in a module's `meta`


def _default_dtype() -> str:
    return str(torch.get_default_dtype()).removeprefix("torch.")


@dataclass(frozen=True)
class Mode:
    """`train()` or `eval()`, for a model to which it matters."""

    is_training: bool
    witness: str  # what would do otherwise in the other mode

    def check(self, module: torch.nn.Module) -> None:
        if module.training != self.is_training:
            was, now = ("train", "eval") if self.is_training else ("eval", "train")
            raise RuntimeError(
                f"this module was compiled in {was} mode, and {now}() cannot change what "
                f"{self.witness} does; call {was}() on it, or compile the model in {now} mode"
            )


@dataclass(frozen=True)
class DefaultDtype:
    """Torch's default dtype, for a graph to which it matters."""

    names: tuple[str, ...]  # of those that it may have been
    witness: str

    def check(self, module: torch.nn.Module) -> None:
        if (now := _default_dtype()) not in self.names:
            raise RuntimeError(
                f"this module was compiled with the default dtype {' or '.join(self.names)}, on "
                f"which {self.witness} depends, and it is now {now}; compile the model again"
            )


@dataclass(frozen=True)
class Preconditions:
    mode: Mode | None = None
    default_dtype: DefaultDtype | None = None
    minds_order: bool = False  # of the keys of a dict among the inputs
    tied: tuple[tuple[int, int], ...] = ()  # flat inputs that were traced as one tensor
    # Source for how the model's own Python branched on the sizes of `args`, if that is known.
    branches: tuple[str, ...] | None = None
    # Such branches that no guard of export's covers, and whose other side gives another answer.
    deciding_branches: tuple[str, ...] = ()


def of(module: torch.nn.Module) -> Preconditions:
    return getattr(module, "meta", {}).get(KEY) or Preconditions()


def update(module: GraphModule, **changes: Any) -> None:
    module.meta[KEY] = dataclasses.replace(of(module), **changes)


def with_those_of_graph(module: GraphModule) -> Preconditions:
    """Those that it has, and those that its ops show. Call it before fusion hides the ops."""
    known = of(module)
    if known.mode is None and (mode := modes.of_graph(module)) is not None:
        known = dataclasses.replace(known, mode=Mode(*mode))
    if known.default_dtype is None and (node := modes.using_default_dtype(module)) is not None:
        known = dataclasses.replace(known, default_dtype=DefaultDtype((_default_dtype(),), node))
    return known


def module_of(exported: ExportedProgram) -> GraphModule:
    """Export reads only one of two inputs that had the same example."""
    module: Any = exported.module()
    firsts: dict[int, int] = {}
    tied = []
    for at, x in enumerate(torch_internals.tree_leaves(exported.example_inputs)):
        if isinstance(x, torch.Tensor) and firsts.setdefault(id(x), at) != at:
            tied.append((firsts[id(x)], at))
    update(module, tied=tuple(tied))
    return module  # type: ignore[no-any-return]
