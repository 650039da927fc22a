"""What an archive holds of a module besides torch's own files.

A change needs a new `programs.FORMAT`. Give a new field the default that describes the older ones.
"""

from typing import Any

import pydantic

from fxmlir.report import Report
from fxmlir.runtime.module.original import Original
from fxmlir.runtime.module.preconditions import Preconditions


class Manifest(pydantic.BaseModel):
    format: int
    kernels: list[str]
    report: Report
    # Since format 2:
    autocast: dict[str, str] | None = None  # the state that it was traced under
    original: Original | None = None
    cuda_graphs: bool = False
    # Since format 3:
    options: dict[str, Any] | None = None  # of its fusion, as `Options.portable` gives them
    preconditions: Preconditions | None = None
    folded: dict[str, list[str]] = {}  # the weights that it holds and has made others of, by what


def parse(text: bytes, path: str) -> Manifest:
    try:
        return Manifest.model_validate_json(text)
    except pydantic.ValidationError as error:
        raise ValueError(f"{path} is damaged or not an fxmlir archive: {error}") from None
