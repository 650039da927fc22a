"""The input: MLIR text, MLIR bytecode or an exported program, told apart by their first bytes."""

import contextlib
import io
import operator
import re
import sys
import zipfile
from dataclasses import dataclass, field
from typing import Any

from fxmlir.dialects import plan
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.fx import program, sources
from fxmlir.tools import loading
from fxmlir.tools.opt import diagnostics, validation
from fxmlir.tools.opt.arguments import SEPARATOR
from fxmlir.tools.opt.diagnostics import Diagnostic, Rejected

_BYTECODE, _ZIP = b"ML\xefR", b"PK\x03\x04"
MAX_BYTES, MAX_DEPTH = 256 << 20, 128
_STRINGS_AND_COMMENTS = r'"(?:[^"\\\n]|\\.)*+"|//.*'
_BRACKETS = re.compile(rf"{_STRINGS_AND_COMMENTS}|->|[<>]=|([(\[{{<])|([)\]}}>])")


@dataclass(frozen=True)
class Input:
    name: str
    content: str | bytes
    values: dict[str, Any] = field(default_factory=dict)  # that an exported program came with

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else ""

    def split(self) -> list["Input"]:
        """Its parts, each after as many empty lines as keep its line numbers."""
        parts, skipped = [], 0
        for text in re.split(rf"^{SEPARATOR}(?=[ \t]*$)", self.text, flags=re.MULTILINE):
            parts.append(Input(self.name, "\n" * skipped + text))
            skipped += text.count("\n")
        return parts if len(parts) > 1 else [self]


def _exported(data: bytes, name: str) -> Input:
    from fxmlir import torch_internals
    from fxmlir.frontend import importer

    if not name.endswith((".pt2", ".pt", name_of("-"))) and zipfile.is_zipfile(io.BytesIO(data)):
        raise CompileError(
            "this is not IR but an archive, and loading one can run code",
            note="if it is an exported program that you trust, give it as a file named *.pt2",
        )
    exported = loading.program(data, name)
    root = exported.module()
    inputs = (node.name for node in root.graph.find_nodes(op="placeholder"))
    values = dict(zip(inputs, torch_internals.tree_leaves(exported.example_inputs), strict=False))
    for node in root.graph.find_nodes(op="get_attr"):
        values[node.name] = operator.attrgetter(node.target)(root)
    module = importer.import_graph(root, program.Settings())
    return Input(name, sources.listing(module.operation), values)


def name_of(path: str) -> str:
    return "<stdin>" if path == "-" else path


def read(path: str) -> Input:
    name = name_of(path)
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
        data = stream.read(len(_ZIP))
        if data == _ZIP:
            return _exported(data + stream.read(), name)
        data += stream.read(MAX_BYTES)
    if len(data) > MAX_BYTES:
        raise CompileError(f"IR may have at most {MAX_BYTES >> 20} MiB")
    if data.startswith(_BYTECODE):
        return Input(name, data)
    try:
        return Input(name, io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read())
    except UnicodeDecodeError:
        raise CompileError("not UTF-8 text, MLIR bytecode or an exported program") from None


def _name_the_file(module: ir.Operation, name: str) -> None:
    """MLIR calls the file of a string `-`."""

    def named(place: ir.Location) -> ir.Location:
        unnamed = isinstance(place, ir.FileLineColLoc) and place.filename == "-"
        return ir.Location.file(name, place.start_line, place.start_col) if unnamed else place

    for op in ops.walk(module):
        op.location = named(op.location)
        for block in (block for region in op.regions for block in region.blocks):
            for argument in block.arguments:
                argument.set_location(named(argument.location))


def _check_depth(text: str, name: str) -> None:
    """MLIR's parser recurses with no limit."""
    depth = 0
    for found in _BRACKETS.finditer(text):
        depth = max(depth + bool(found[1]) - bool(found[2]), 0)
        if depth > MAX_DEPTH:
            line, column = text.count("\n", 0, at := found.start()), at - text.rfind("\n", 0, at)
            problem = f"brackets may nest at most {MAX_DEPTH} deep"
            raise CompileError(problem, where=f"{name}:{line + 1}:{column}")


def _parse(content: str | bytes, name: str) -> ir.Module:
    try:
        if isinstance(content, str):
            _check_depth(content, name)
        module = ir.Module.parse(content)
        _name_the_file(module.operation, name)
        validation.check(module.operation)
        plan.verify(module.operation)
    except ir.MLIRError as error:
        found = list(diagnostics.of_mlir(error.error_diagnostics, name))
        raise Rejected(*found or [Diagnostic("error", error.message)]) from None
    except CompileError as error:
        raise Rejected(*diagnostics.of_exception(error)) from None
    return module


def parse(source: Input) -> ir.Module:
    try:
        return _parse(source.content, source.name)
    except Rejected as error:
        # A dump's locations point at the model, but what needs mending is a line of the dump.
        origin = error.found[0].where
        if not source.text or sources.split(origin or "")[0] == source.name:
            raise
        bare = re.sub(r"(?<!=) loc\(#\w+\)", lambda found: " " * len(found[0]), source.text)
        try:
            _parse(bare, source.name)
        except Rejected as placed:
            note = [Diagnostic("note", f"it comes from {origin}")] if origin else []
            raise Rejected(*placed.found, *note) from None
        raise
