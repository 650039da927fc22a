"""What a pipeline file may say. The keys and stages are those of TensorRT-LLM's AutoDeploy."""

import difflib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args

import pydantic

from fxmlir.options import unknown

Stage = Literal[
    "factory",
    "export",
    "post_export",
    "pattern_matcher",
    "sharding",
    "weight_load",
    "post_load_fusion",
    "cache_init",
    "visualize",
    "compile",
]
STAGES: tuple[str, ...] = get_args(Stage)
Model = TypeVar("Model", bound=pydantic.BaseModel)


class TransformConfig(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The keys of every transform. Subclass it to give a transform keys of its own."""

    stage: Stage
    enabled: bool = True
    run_per_gm: bool = True
    run_graph_cleanup: bool = True
    requires_clean_graph: bool = True
    skip_on_error: bool = False
    run_shape_prop: bool = False
    requires_shape_prop: bool = False


class OpenConfig(TransformConfig, frozen=True, extra="allow"):
    """For a transform that declares no keys. It gets all but those that look like our own."""

    @pydantic.model_validator(mode="after")
    def _refuse_misspellings(self) -> "OpenConfig":
        for key in self.model_extra or ():
            if close := difflib.get_close_matches(key, TransformConfig.model_fields, 1, 0.8):
                raise ValueError(f"unknown key {key!r}. Did you mean {close[0]!r}?")
        return self


class PipelineFile(pydantic.BaseModel, extra="forbid"):
    transforms: dict[str, dict[str, Any] | None]


def validate(model: type[Model], given: Any, place: str) -> Model:
    """Raises a `ValueError` that begins with `place`, and goes on to the key that is wrong."""
    try:
        return model.model_validate(given)
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and says more.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    *path, last = problem["loc"] or ("",)
    if problem["type"] == "extra_forbidden" and not path:
        message = unknown("key", last, model.model_fields)
    elif (problem["type"], last) == ("literal_error", "stage"):
        message = unknown("stage", problem["input"], STAGES)
    elif problem["type"] == "missing":
        message = f"needs the key {last!r}"
    elif not isinstance(given, Mapping):
        message = f"needs a mapping, not {given!r:.60}"
    else:
        key = ".".join(map(str, problem["loc"]))
        value = f"{key}={problem['input']!r:.60}: " if key else ""
        message = value + problem["msg"].removeprefix("Value error, ")
    raise ValueError(f"{place}: {message}")
