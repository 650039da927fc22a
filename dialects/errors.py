"""The errors that the compiler raises."""


class CompileError(Exception):
    """The compiler cannot go on. The message names the place, the cause and, if known, a remedy."""

    def __init__(self, message: str, *, where: str | None = None, note: str | None = None) -> None:
        text = f"{where}: error: {message}" if where else message
        super().__init__(f"{text}\nnote: {note}" if note else text)


class Unsupported(Exception):
    """An op cannot be put in primitives. While decomposing, this is why it stays native."""
