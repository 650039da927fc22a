"""The options of `fuse` and `compile`."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import torch

from fxmlir import machine
from fxmlir.dialects.core.target import CHOICES, CPU
from fxmlir.dialects.fx.program import Settings
from fxmlir.torch_internals import OpOverload, OpOverloadPacket

KEY = "fxmlir_options"  # in a fused module's `meta`: `Options.portable`

# Names that users bring from other compilers, or from another of our functions.
_ELSEWHERE = {
    "dynamic": "fxmlir.compile takes dynamic_shapes, and torch.compile takes dynamic itself.",
    "fullgraph": "It is an argument of torch.compile; fxmlir.compile always makes one graph.",
    "mode": "It is torch.compile's argument, and stands for cuda_graphs, autotune and products.",
    "options": "fxmlir.compile and fxmlir.fuse take each option as a keyword.",
    "pipeline": "It is for compile and torch.compile; on a graph, call Pipeline.run.",
}


def _op_name(op: Any) -> str:
    """`namespace.op` or `namespace.op.overload`, from an op or any usual way to write one."""
    if isinstance(op, OpOverload | OpOverloadPacket):
        return str(op)
    if not isinstance(op, str):
        raise ValueError(f'{op!r} is not an op; write torch.ops.aten.silu or "aten.silu"')
    name = op.removeprefix("torch.ops.").replace("::", ".")
    name = (
        f"aten.{name}" if "." not in name or hasattr(torch.ops.aten, name.split(".")[0]) else name
    )
    found: Any = torch.ops
    # A library of custom ops may be loaded later, or never, but ATen is always there.
    for part in name.split(".") if name.startswith("aten.") else ():
        if (found := getattr(found, part, None)) is None:
            raise ValueError(f"there is no op {name}")
    return name


class Options(pydantic.BaseModel, frozen=True, extra="forbid"):
    target: Literal[CHOICES] = "auto"  # type: ignore[valid-type]
    arch: Annotated[str, pydantic.Field(pattern=r"^(sm_\d{2,3}|gfx[0-9a-f]{3,4})$")] | None = None
    numerics: Literal["eager", "fast"] = "eager"
    products: Literal["native", "fused"] = "native"
    freeze: bool = False
    unfrozen: tuple[str, ...] = ()
    bypass_ops: tuple[Annotated[str, pydantic.BeforeValidator(_op_name)], ...] = ()
    implicit_fallbacks: bool = True
    strict: bool = False
    verify: bool = False
    autotune: bool = False
    cuda_graphs: bool = False
    dump_dir: Path | None = pydantic.Field(
        default_factory=lambda: os.environ.get("FXMLIR_DUMP_DIR") or None, validate_default=True
    )

    @pydantic.field_validator("arch")
    @classmethod
    def _can_be_simulated(cls, arch: str | None, info: pydantic.ValidationInfo) -> str | None:
        if info.data.get("target") == "simulate" and arch and not arch.startswith("sm_"):
            raise ValueError('target="simulate" runs PTX, which only NVIDIA GPUs have')
        return arch

    @pydantic.field_validator("dump_dir")
    @classmethod
    def _from_home(cls, folder: Path | None) -> Path | None:
        return folder and folder.expanduser()

    @property
    def fuses_products(self) -> bool:
        return self.freeze or self.products == "fused"

    @property
    def portable(self) -> dict[str, Any]:
        """Those by which a graph is fused again for another device, if they are not the default."""
        names = {"numerics", "products", "freeze", "unfrozen", "bypass_ops"}
        names |= {"autotune", "cuda_graphs"}
        return self.model_dump(mode="json", include=names, exclude_defaults=True)

    @property
    def settings(self) -> Settings:
        """The options that passes read."""
        can_try = self.target == "simulate" or (self.autotune and torch.cuda.is_available())
        return Settings(
            target=self.target,
            vector_bits=machine.vector_bits(),
            features=machine.features() if self.fuses_products else (),
            cache_bytes=machine.cache_bytes() if self.fuses_products else CPU.cache_bytes,
            threads=machine.threads() if self.fuses_products else CPU.threads,
            arch=self.arch or "",
            numerics=self.numerics,
            products="fused" if self.fuses_products else "native",
            tries_products=self.autotune and self.fuses_products and can_try,
            frozen=self.freeze,
            bypass_ops=self.bypass_ops,
            default_dtype=str(torch.get_default_dtype()).removeprefix("torch."),
            implicit_fallbacks=self.implicit_fallbacks,
            strict=self.strict,
        )


def unknown(kind: str, given: object, known: Iterable[str]) -> str:
    """A message for a wrong name, with the nearest right one if any is near."""
    known = list(known)
    nearest = difflib.get_close_matches(str(given).lower(), known, 1)
    hint = "".join(f" Did you mean {name!r}?" for name in nearest)
    return f"unknown {kind} {given!r}.{hint} The {kind}s are {', '.join(known)}."


def parse(given: Mapping[str, Any]) -> Options:
    try:
        return Options.model_validate(given)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0])
    if problem["type"] != "extra_forbidden":
        raise ValueError(f"{name}={given[name]!r}: {problem['msg'].removeprefix('Value error, ')}")
    if name in _ELSEWHERE:
        raise TypeError(f"unknown option {name!r}. {_ELSEWHERE[name]}")
    raise TypeError(unknown("option", name, Options.model_fields))
