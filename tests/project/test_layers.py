"""Imports run one way, and private names of our dependencies stay in one place each."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A part may import only parts on earlier lines. docs/architecture.md says what each is.
LAYERS = [
    {"dialects", "files", "torch_internals"},
    {"cache", "torch_types", "machine", "library_ops", "weights"},
    {"frontend", "backends", "options", "report"},
    {"passes", "viewer", "freezing"},
    {"replay"},
    {"targets", "dumps"},
    {"runtime"},
    {"diagnosis"},
    {"driver"},
    {"pipeline", "tracing"},
    {"api", "dynamo"},
    {"archive", "profiling"},
    {"__init__"},
    {"tools"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def modules():
    """Each source file, its part, and the dotted names that it imports or looks up."""
    for folder in ("fxmlir", "dialects", "passes", "tools"):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            names = set()
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    names |= {f"{node.module}.{alias.name}" for alias in node.names}
                elif isinstance(node, ast.Import):
                    names |= {alias.name for alias in node.names}
                elif isinstance(node, ast.Attribute) and ast.unparse(node).startswith("torch."):
                    names.add(ast.unparse(node))
            yield "/".join(parts), parts[folder == "fxmlir"], [name.split(".") for name in names]


def test_imports_run_one_way():
    uphill = {
        (file, name[1])
        for file, part, names in modules()
        for name in names
        if name[0] == "fxmlir" and name[1:] and name[1] != part and LEVEL[name[1]] >= LEVEL[part]
    }
    assert not uphill


def test_who_may_name_a_dependency():
    def files(is_guarded):
        return {file for file, _, names in modules() if any(map(is_guarded, names))}

    def is_private(name):
        hidden = any(part.startswith("_") and not part.endswith("__") for part in name)
        return name[0] == "torch" and name[1:2] != ["ops"] and hidden

    assert files(lambda name: name[0] == "torch_mlir") == {"dialects/core/bindings"}
    assert {file.rpartition("/")[0] for file in files(is_private)} == {"fxmlir/torch_internals"}
    assert not any(file.startswith("dialects/") for file in files(lambda name: name[0] == "torch"))
