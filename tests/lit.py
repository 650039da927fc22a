"""Turns a `RUN:` line into a shell command. A reproducer from anyone may become a test file.

A line is `fxmlir-opt` and `FileCheck` commands, joined by `|` and `&&`. Each may have `not` before
it, and `< %s` or `2>&1` after it. Nothing else in it means anything to the shell.
"""

import re
import shlex

from fxmlir.dialects.core.errors import CompileError
from fxmlir.tools.opt import arguments, run_lines

PRELUDE = 'not() { "$@"; test $? -eq 1; }; FileCheck() { filecheck "$@"; }; '
_COMMAND = re.compile(r"(not )?(fxmlir-opt|FileCheck)( .*?)??( < %s)?( 2>&1)?")


def _command(text, source, scratch):
    if not (found := _COMMAND.fullmatch(text)):
        raise CompileError(f"a RUN line may not run {text!r}")
    negation, program, rest, reads_source, merges = found.groups("")
    words = shlex.split(rest)
    if program == "fxmlir-opt":
        args = arguments.parse(words)
        if args.imports or args.reduce or args.input not in ("-", "%s", "%t"):
            raise CompileError("a RUN line may not import, reduce, or read other than %s and %t")
        if args.output not in ("-", "%t"):
            raise CompileError("a RUN line may not write other than %t")
        run_lines.check_passes(args.passes or ())
    paths = {"%s": str(source), "%t": str(scratch)}
    quoted = shlex.join([program, *(paths.get(word, word) for word in words)])
    return negation + quoted + reads_source.replace("%s", shlex.quote(str(source))) + merges


def script(line, source, scratch):
    parts = re.split(r" (\||&&) ", line)
    parts[::2] = [_command(text, source, scratch) for text in parts[::2]]
    return PRELUDE + " ".join(parts)
