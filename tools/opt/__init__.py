"""`fxmlir-opt`, which follows `mlir-opt`. Torch is imported only by what needs it."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from fxmlir import files
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.errors import CompileError
from fxmlir.passes import manager
from fxmlir.tools import isolation, loading
from fxmlir.tools.opt import arguments, diagnostics, job, reading, run_lines
from fxmlir.tools.opt.diagnostics import Diagnostic
from fxmlir.tools.opt.reading import Input

_PROGRAM = "fxmlir-opt"


def _process(source: Input, args: argparse.Namespace) -> bytes:
    parsed = reading.parse(source)
    module, values = parsed.operation, source.values
    if args.inputs is not None and job.executes(args):
        from fxmlir.tools.opt import running

        job.name_nodes(module)
        values = values | running.read_values(args.inputs, module)
    if args.reduce:
        from fxmlir.tools.opt import reducing

        return reducing.reduce(module, source.name, args, values)
    return job.perform(module, args, values)


def _write(output: bytes, args: argparse.Namespace) -> None:
    if args.output != "-":
        files.write(Path(args.output), output)
    elif args.emit_bytecode and sys.stdout.isatty():
        raise CompileError("bytecode is not for a terminal; use -o", where=_PROGRAM)
    else:
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()


def _run(args: argparse.Namespace) -> list[str]:
    """Returns the errors. After any, a file for the output is left as it was."""
    source = reading.read(args.input)
    says_what_fails = args.passes is not None or job.executes(args) or args.emit != "mlir"
    if args.run_reproducer or (args.reduce and not says_what_fails):
        run_lines.follow(args, source.text)
        manager.check(args.passes or ())
    outputs, problems = [], list[Diagnostic]()
    for part in source.split() if args.split_input_file else [source]:
        found = []
        try:
            outputs.append(_process(part, args))
        except Exception as error:
            outputs.append(b"")
            found = diagnostics.of_exception(error)
        problems += (
            diagnostics.unmet(found, part.text, part.name) if args.verify_diagnostics else found
        )
    if not problems or args.output == "-":
        _write(f"{arguments.SEPARATOR}\n".encode().join(outputs), args)
    return [problem.render(source.name, source.text.split("\n")) for problem in problems]


def _guarded(argv: Sequence[str]) -> list[str]:
    name = _PROGRAM
    try:
        args = arguments.parse(argv)
        loading.run_imports(args.imports)  # which may register passes
        if args.list_passes:
            print(arguments.pass_list())
            return []
        with ir_context():
            manager.check(args.passes or ())
            name = reading.name_of(args.input)
            return _run(args)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return []
    except Exception as error:
        return [problem.render(name, ()) for problem in diagnostics.of_exception(error)]


def main(argv: Sequence[str] | None = None) -> None:
    """As a command it works in a child process, since bad input can crash MLIR's own code."""
    try:
        if argv is None:
            # As an exception, so that the child is ended too.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            problems = isolation.call(lambda: _guarded(sys.argv[1:]))
        else:
            problems = _guarded(argv)
    except isolation.Crash as crash:
        problems = [f"{_PROGRAM}: error: crashed with {crash}; if the input parses, try --reduce"]
    except KeyboardInterrupt:
        sys.exit(130)
    if problems:
        sys.exit("\n".join(problems))
