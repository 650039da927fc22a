"""The errors that the compiler raises."""

import re


class CompileError(Exception):
    """The compiler cannot go on. The message names the place, the cause and, if known, a remedy."""

    def __init__(self, message: str, *, where: str | None = None, note: str | None = None) -> None:
        self.message, self.where, self.note = message, where, note
        text = f"{where}: error: {message}" if where else message
        super().__init__(f"{text}\nnote: {note}" if note else text)


class PassError(CompileError):
    """A pass raised what it should not have, or left invalid IR. That is a bug in the pass."""


class Unsupported(Exception):
    """An op cannot be put in primitives. While decomposing, this is why it stays native."""


def describe(error: BaseException) -> str:
    """An exception of any kind, in one line."""
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's allocators raise a RuntimeError, and its C++ a MemoryError."""
    says_so = re.search("can't allocate memory|out of memory|bad_alloc", str(error), re.IGNORECASE)
    cause = error.__cause__
    return isinstance(error, MemoryError) or bool(says_so or (cause and is_out_of_memory(cause)))
