"""Refuses the changes to a tensor's metadata that `torch.export` drops, or fails on obscurely."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fxmlir import torch_internals
from fxmlir.dialects.core.errors import CompileError

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


def _users_line() -> str | None:
    frames = reversed(traceback.extract_stack())
    packages = Path(torch.__file__).parent, Path(__file__).parents[1]
    libraries = tuple(f"{package}{os.sep}" for package in packages)
    users = (frame for frame in frames if not frame.filename.startswith(libraries))
    return next((f"{frame.filename}:{frame.lineno}" for frame in users), None)


def _are_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    def describe(x: torch.Tensor) -> tuple[Any, ...]:
        layout = x.shape, x.stride(), x.storage_offset()
        return torch_internals.storage_id(x), x.dtype, str(layout)

    return describe(a) == describe(b)


class WatchMetadata(torch.overrides.TorchFunctionMode):
    """For an export."""

    def __init__(self) -> None:
        super().__init__()
        self.intermediates: set[int] = set()  # an input outlives them, so its id is never here
        self.reshaped_input: CompileError | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # a body of control flow, which Dynamo checks
            return func(*args, **kwargs)
        if func == _SET_DATA and torch.compiler.is_exporting() and not _are_same_view(*args):
            raise CompileError(
                "the model assigns to a tensor's `.data`, which torch.export would leave out",
                where=_users_line(),
                note='write x.copy_(y) or x = y, or use torch.compile(backend="fxmlir")',
            )
        name = getattr(func, "__name__", "").partition(".")[0]
        is_in_place = bool(args) and name.endswith("_") and not name.endswith("__")
        written = kwargs.get("out", args[0] if is_in_place else None)
        if not isinstance(written, torch.Tensor):
            result = func(*args, **kwargs)
            made = torch_internals.tree_leaves(result)
            self.intermediates.update(set(map(id, made)) - set(map(id, args)))
            return result
        shape = str(written.shape)  # comparing symbolic sizes would add guards
        result = func(*args, **kwargs)
        if str(written.shape) != shape and id(written) not in self.intermediates:
            self.reshaped_input = CompileError(
                f"`{name}` changes an input's shape in place, in a way that torch.export fails on",
                where=_users_line(),
                note='use an op that returns a new tensor, or torch.compile(backend="fxmlir")',
            )
        return result

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        """Export takes some such changes, and fails on the others when it makes its guards."""
        super().__exit__(kind, error, trace)  # type: ignore[no-untyped-call]
        is_in_guards = isinstance(error, IndexError | AssertionError) and any(
            frame.name.startswith("produce_guards") for frame in traceback.extract_tb(trace)
        )
        if is_in_guards and self.reshaped_input is not None:
            raise self.reshaped_input from error
