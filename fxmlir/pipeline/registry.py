"""The transforms that a pipeline can name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fxmlir.pipeline.config import OpenConfig, TransformConfig
from fxmlir.report import TransformInfo

Function = Callable[[Any, Any], tuple[Any, TransformInfo]]
F = TypeVar("F", bound=Function)


@dataclass(frozen=True)
class Transform:
    function: Callable[..., tuple[Any, TransformInfo]]
    config: type[TransformConfig]
    is_ours: bool = False
    works_on_ir: bool = False  # then it takes a `Compilation`, an outermost graph and its path
    takes_options: bool = False  # whether `compile` sets its options as keys


TRANSFORMS: dict[str, Transform] = {}


def check_name(name: str, decorator: str | None = None) -> None:
    if not isinstance(name, str):
        hint = f'write @fxmlir.{decorator}("name")' if decorator else f"{name!r} is not a string"
        raise TypeError(f"a transform needs a name; {hint}")
    if name in TRANSFORMS and TRANSFORMS[name].is_ours:
        raise ValueError(f"{name!r} is one of fxmlir's transforms; choose another name")


def register_transform(name: str, config: type[TransformConfig] | None = None) -> Callable[[F], F]:
    """Registers `function(graph_module, config) -> (graph_module, TransformInfo)` for pipelines.

    The function gets a copy of the graph, which it may change. `config` declares its own keys.
    """
    check_name(name, "register_transform")
    if config is not None and not (
        isinstance(config, type) and issubclass(config, TransformConfig)
    ):
        raise TypeError(f"config must be a subclass of fxmlir.TransformConfig, not {config!r}")

    def register(function: F) -> F:
        TRANSFORMS[name] = Transform(function, config or OpenConfig)
        return function

    return register
