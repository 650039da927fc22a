"""What an archive holds besides torch's own files.

Whatever changes the manifest or the IR of kernels needs a new `FORMAT`. Every older one must still
load, so give a new field the default that describes them.
"""

from typing import Any

import pydantic

from fxmlir.report import Report
from fxmlir.runtime.module.original import Original
from fxmlir.runtime.module.preconditions import Preconditions

FORMAT = 3
NAME = "fxmlir.json"


class _Version(pydantic.BaseModel):
    format: int


class Manifest(_Version):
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
        if (version := _Version.model_validate_json(text).format) > FORMAT:
            raise ValueError(
                f"{path} has format {version}, and this fxmlir reads up to {FORMAT}; upgrade it"
            )
        return Manifest.model_validate_json(text)
    except pydantic.ValidationError as error:
        raise ValueError(f"{path} is damaged or not an fxmlir archive: {error}") from None
