"""Each reason, source line and command that a dump's page shows is held against the program.

The FX graphs that were imported are run, so that a sentence about a node is checked on its value.
"""

import copy
import json
import linecache
import operator
import re
import shlex
import subprocess
import sys
from pathlib import Path

import hard_cases
import pytest
import torch
from torch.export import Dim
from torch.fx import Interpreter
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import fxmlir
from fxmlir.dialects.fx import sources, value_names
from fxmlir.frontend import importer
from fxmlir.tools import opt
from fxmlir.tools.bench import zoo

GPU = {"target": "cuda", "arch": "sm_90"}
OPTIONS = {"default": {}, "fused": {"products": "fused"}, "frozen": {"freeze": True}, "gpu": GPU}


class Run(Interpreter):
    """Keeps each node's result, and a copy from before any later write."""

    def __init__(self, root, inputs):
        super().__init__(root, garbage_collect_values=False)
        self.nodes = {node.name: node for node in root.graph.nodes}
        self.results = {}
        self.copies = {}
        with torch.no_grad():
            self.run(*copy.deepcopy(inputs), enable_io_processing=False)

    def run_node(self, node):
        result = self.results[node.name] = super().run_node(node)
        self.copies[node.name] = tree_map_only(torch.Tensor, torch.clone, result)
        if node.op == "get_attr":
            self.results[node.target] = result
        return result

    def ancestors(self, nodes):
        found = set(nodes)
        for node in reversed(self.nodes.values()):
            found.update(node.all_input_nodes if node in found else ())
        return found

    def is_needed(self, name):
        checks = "_assert_tensor_metadata"  # which the types prove
        roots = [n for n in self.nodes.values() if n.is_impure() or n.op == "call_module"]
        roots = [n for n in roots if checks not in str(n.target) or n.name == name]
        return self.nodes[name] in self.ancestors(roots)


class Dump:
    def __init__(self, parent, monkeypatch, model, inputs, **options):
        roots = []

        def noting(root, settings, import_graph=importer.import_graph):
            roots.append(root)
            return import_graph(root, settings)

        with monkeypatch.context() as patch:
            patch.setattr(importer, "import_graph", noting)
            fast = fxmlir.compile(model, inputs, strict=True, dump_dir=parent, **options)
        self.report = fast.meta["fxmlir_report"]
        self.folder = max(parent.iterdir())
        page = (self.folder / "index.html").read_text()
        self.data = json.loads(re.search(r'id="data" type="application/json">([^<]*)', page)[1])
        imports = sum(stage["name"] == "import" for stage in self.data["passes"])
        self.runs = [Run(root, inputs) for root in roots[:imports]]
        self.why = {entry["node"]: entry["why"] for entry in self.data["undrawn"]}

    def run_with(self, *names):
        """The last graph that has them all. None has a node that a rewrite has only just made."""
        return next((r for r in self.runs[::-1] if all(n in r.results for n in names)), None)

    def text(self, position):
        return (self.folder / self.data["passes"][position]["file"]).read_text()

    def reads(self, position):
        """For each node, the nodes that its ops read in a dump, going by the values' names."""
        found, through = {}, {}
        for result, op, operands in re.findall(
            r'(%[\w.]+) = "([\w.]+)"\(([^)]*)\)', self.text(position)
        ):
            read = operands.split(", ")[: 1 if op == "fx.after" else None]
            read = {node for x in read for node in through.get(x, [x[1:].partition(".")[0]])}
            if op in ("fx.read", "fx.after"):
                through[result] = read
            else:
                found.setdefault(result[1:].partition(".")[0], set()).update(read)
        returned = re.search(r"^    return (.*?) :", self.text(position), re.MULTILINE)[1]
        found["the output"] = {x[1:].partition(".")[0] for x in returned.split(", ")}
        return found


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


def check_removal(dump, entry, step, rest):
    node = entry["node"]
    stages = dump.data["passes"]
    at = next(
        at
        for at, stage in enumerate(stages[: entry["pass"] + 1])
        if stage["name"] == step and node in dump.reads(at - 1 if at else 0) and at
    )
    before, after = dump.reads(at - 1), dump.reads(at)
    if found := re.fullmatch(r", after which (.+) reads (\w+) in its place", rest):
        user, other = found.groups()
        assert node in before[user] - after[user] and other in after[user] - before[user]
    elif found := re.fullmatch(r", after which (.+) no longer reads it", rest):
        assert node in before[found[1]] - after[found[1]]
    elif found := re.fullmatch(r", together with (\w+), which read it", rest):
        assert node in before[found[1]] and (found[1] in dump.why or found[1] not in after)
    elif found := re.fullmatch(r": (\w+) computes the same", rest):
        if run := dump.run_with(node, found[1]):
            own, twin = (run.copies[name].flatten() for name in (node, found[1]))
            torch.testing.assert_close(own, twin, rtol=0, atol=0, equal_nan=True)
    elif found := re.fullmatch(r": (\w+) computes the same on the way to its own result", rest):
        assert node not in after and before[node] - {node} <= before[found[1]] | dump.why.keys()
    else:
        assert rest == ": the types prove what it checks"
        assert entry["op"] == "aten._assert_tensor_metadata.default"


def check_fate(dump, entry):
    node = entry["node"]
    why = re.sub(r"^was rewritten by the pass [\w-]+, and then ", "", entry["why"])
    run = dump.run_with(node)
    if why != entry["why"] and run and entry["op"] == str(run.nodes[node].target):
        run = None  # no FX graph has it as it was rewritten
    value = run.results[node] if run else None
    if why.startswith("is unused: "):
        assert not run or not run.is_needed(node)
    elif found := re.fullmatch(r"was removed by the pass ([\w-]+)(.*)", why):
        assert not run or run.is_needed(node) or found[1] == "effects"
        check_removal(dump, entry, *found.groups())
    elif found := re.fullmatch(r"was split by the pass split-ops into .*, such as (\w+)", why):
        assert run.nodes[found[1]].args[0].name == node and isinstance(value, list | tuple)
    elif found := re.fullmatch(r"is result (\d+) of (\w+)", why):
        if run and found[2] in run.nodes:
            assert run.nodes[node].target is operator.getitem
            assert value is run.results[found[2]][int(found[1])]
    elif found := re.fullmatch(r"gives (\w+) as it is", why):
        if run and found[1] in run.nodes:
            assert torch.equal(value, run.results[found[1]])
    elif found := re.fullmatch(r"is a view of (.+), so it moves no data", why):
        if run:
            source = run.results[run.nodes[node].args[0].name]
            assert {storage(piece) for piece in tree_leaves(value)} == {storage(source)}
    elif found := re.fullmatch(r"is (\S+) of the module, which is listed with the boxes .*", why):
        assert run.nodes[node].target == found[1]
        assert any(found[1] in box["weights"] for box in dump.data["graph"])
    elif why.startswith("is a constant, "):
        assert not run or run.copies[node].unique().numel() <= 1
    elif re.fullmatch(r"(went into \w+, which )?was computed once.* is now a weight", why):
        assert not run or all(n.op != "placeholder" for n in run.ancestors([run.nodes[node]]))
        assert node not in dump.runs[-1].nodes
    else:
        assert why == "neither returns nor writes a tensor"
        assert not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))


def check_reasons(dump):
    for entry in dump.data["undrawn"]:
        try:
            check_fate(dump, entry)
        except (AssertionError, KeyError, StopIteration) as error:
            raise AssertionError(f"false: {entry['node']} {entry['why']}") from error
    boxes = dump.data["graph"]
    explained = {*dump.why, *(node for box in boxes for node in box["nodes"])}
    assert {n.name for n in dump.runs[0].nodes.values() if n.op != "output"} <= explained
    for at, box in enumerate(boxes):
        assert box["kind"] != "native" or box["reasons"]
        for reason in box["reasons"]:
            if reason.endswith(": a native op runs after its producer"):
                node = reason.partition(":")[0]
                producer = next(n for n, b in enumerate(boxes) if node in b["nodes"])
                assert any(b["kind"] == "native" for b in boxes[producer:at]), reason


def line_of_model(node):
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    for file, line in reversed(frames):
        is_wrapper = "*args, **kwargs)" in linecache.getline(file, int(line))
        if not is_wrapper and not file.startswith(torch.__path__[0] + "/"):
            return sources.short(f"{file}:{line}")
    return None


def check_lines(dump):
    lines = [line["at"] for line in dump.data["lines"]]
    nodes = {name: node for run in dump.runs[::-1] for name, node in run.nodes.items()}
    of_model = set(map(line_of_model, nodes.values()))
    report = dump.report
    cited = [entry.source for entry in (*report.native, *report.host_steps)]
    cited += [source for call in report.calls for source in call.sources]
    cited += [split.source for call in report.calls for split in call.splits]
    assert {sources.short(source) for source in cited if source} <= of_model
    calls = (box for box in dump.data["graph"] if box["kind"] == "kernel")
    for box, call in zip(calls, report.calls, strict=True):
        own = {lines[place[0]] for place in box["places"]}
        assert own == set(map(sources.short, call.sources))
        cited = (other["line"] for other in box["counterparts"].values())
        assert not own or own & {lines[at] for at in cited if at is not None}
        for other in box["counterparts"].values():
            if other["node"] in nodes and other["line"] is not None:
                assert lines[other["line"]] == line_of_model(nodes[other["node"]])
    for first, *_ in report.by_kernel().values():
        for file in dump.folder.glob(f"{first.label}.py"):
            comments = set(re.findall(r"^ +# (.*:\d+: .*)", file.read_text(), re.MULTILINE))
            assert comments <= set(map(sources.quote, first.sources)), first.label


def check_kernel_form(dump):
    """Scheduling moves and copies these functions, and adds none."""
    text = next(dump.folder.glob("*-schedule.mlir")).read_text()
    functions = "(cos|sin|tanh|erf|sqrt)"
    given = re.findall(rf'"fx\.{functions}"\(.*// (\S+)$', text, re.MULTILINE)
    scheduled = re.findall(rf"= math\.{functions} .*// (\S+)$", text, re.MULTILINE)
    assert set(scheduled) <= set(given)


def commands_of(dump):
    """Each with the file that it must print."""
    stages = dump.data["passes"]
    assert all(bool(stage["command"]) != bool(stage["note"]) for stage in stages)
    return [(shlex.split(s["command"]), dump.folder / s["file"]) for s in stages if s["command"]]


def check_commands(dump, monkeypatch, *, in_a_new_process):
    """Only a new process shows whether a command imports what defines the graph's ops."""
    commands = commands_of(dump)
    assert {words[0] for words, _ in commands} == {"fxmlir-opt"}
    runs = [[*words[1:], "-o", f"{file.name}.again"] for words, file in commands]
    monkeypatch.chdir(dump.folder)
    if in_a_new_process:
        script = f"from fxmlir.tools import opt\nfor words in {runs}: opt.main(words)"
        subprocess.run([sys.executable, "-c", script], check=True)
    else:
        for words in runs:
            opt.main(words)
    differ = [f.name for _, f in commands if Path(f"{f}.again").read_text() != f.read_text()]
    assert differ == []


@pytest.mark.parametrize(
    ("name", "option"),
    [
        pytest.param(n, o, marks=() if (n, o) == ("mixtral", "default") else pytest.mark.sweep)
        for n in zoo.MODELS
        for o in OPTIONS
    ],
)
def test_zoo(name, option, tmp_path, monkeypatch):
    dump = Dump(tmp_path, monkeypatch, *zoo.MODELS[name](), **OPTIONS[option])
    assert (dump.folder / "report.json").read_text().strip() == dump.report.to_json()
    check_reasons(dump)
    check_lines(dump)
    check_kernel_form(dump)
    has_imports = "--import" in commands_of(dump)[0][0]
    check_commands(dump, monkeypatch, in_a_new_process=has_imports and option == "frozen")


@pytest.mark.sweep
@pytest.mark.parametrize("name", hard_cases.CASES)
def test_hard_cases(name, tmp_path, monkeypatch):
    torch.manual_seed(0)
    dump = Dump(tmp_path, monkeypatch, *hard_cases.CASES[name]())
    check_reasons(dump)
    check_commands(dump, monkeypatch, in_a_new_process=False)


class Sundries(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.scale = torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        x.cos()
        values, indices = F.dropout(self.layer(x), training=False).topk(2)
        twice = x.sin() + x.sin() * torch.full_like(x, 3.0)
        scaled = (twice * 1).exp() * self.scale.sigmoid()
        first, second = torch._foreach_neg([x, scaled])
        return values.sum() + second, indices + 1, first.squeeze(0).msort()


def test_each_kind_of_reason(tmp_path, monkeypatch):
    shapes = ({0: Dim("rows")},)
    inputs = (torch.randn(4, 8),)
    dump = Dump(tmp_path, monkeypatch, Sundries(), inputs, freeze=True, dynamic_shapes=shapes)
    expected = {
        "cos": "is unused: no result or effect of the graph depends on it",
        "dropout": "gives linear as it is",
        "getitem": "is result 0 of topk",
        "sin_1": "was removed by the pass cse: sin computes the same",
        "full_like": "is a constant, which is written into the kernels that use it",
        "mul_1": "was removed by the pass canonicalize, after which exp reads add in its place",
        "_foreach_neg": "was split by the pass split-ops into an op for each result, "
        "such as getitem_2",
        "sigmoid": "was computed once, and its result is now a weight",
        "scale": "went into sigmoid, which was computed once and is now a weight",
    }
    assert {node: dump.why[node] for node in expected} == expected
    check_reasons(dump)
    check_lines(dump)
    assert json.loads((dump.folder / "report.json").read_text())["folded_bytes"]
    assert "insert-checks" in (stage["name"] for stage in dump.data["passes"])
    check_commands(dump, monkeypatch, in_a_new_process=False)


def test_a_store_and_a_copied_op_keep_their_lines(tmp_path, monkeypatch):
    def model(x):
        wave = x.cos()
        both = torch.cat([wave, x.sin()]).tanh()
        total = (x + 1).erf()
        return both, total, total.amax(1, keepdim=True) * x

    dump = Dump(tmp_path, monkeypatch, model, (torch.ones(64, 64),), **GPU)
    assert "split-concatenations" in (stage["name"] for stage in dump.data["passes"])
    check_kernel_form(dump)
    source = "".join(file.read_text() for file in dump.folder.glob("*.py"))
    stored = re.findall(r"# \S+ (\w+)[^#]*?tl\.store", source)
    assert set(stored) == {"both", "total", "return"}


def test_eagers_cost_has_no_unpacking_of_frozen_weights():
    model = torch.nn.Linear(64, 64).requires_grad_(False)
    inputs = (torch.ones(8, 64),)
    plain, frozen = (
        fxmlir.compile(model, inputs, strict=True, freeze=freeze).meta["fxmlir_report"]
        for freeze in (False, True)
    )
    assert frozen.packed_bytes
    assert frozen.before == frozen.calls[0].before == plain.before


def test_triton_cites_this_graph_where_an_earlier_one_had_the_kernel(tmp_path, monkeypatch):
    def earlier(x):
        return x.atan() * 7

    def later(x):
        return x.atan() * 7  # the same kernel

    dumps = [Dump(tmp_path, monkeypatch, f, (torch.ones(5),), **GPU) for f in (earlier, later)]
    (label,) = {call.label for dump in dumps for call in dump.report.calls}
    assert "# the same kernel" in (dumps[1].folder / f"{label}.py").read_text()


USERS_CODE = """
import torch
import fxmlir

@torch.library.custom_op("truth::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

twice.register_fake(torch.empty_like)
fxmlir.register_decomposition(torch.ops.truth.twice.default)(lambda x: x + x)
"""


@pytest.mark.sweep
def test_a_command_imports_the_users_ops(tmp_path, monkeypatch):
    (tmp_path / "users_code.py").write_text(USERS_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    twice = __import__("users_code").twice
    dump = Dump(tmp_path / "dumps", monkeypatch, lambda x: twice(x).sin(), (torch.ones(3),))
    assert dump.report.native == ()
    check_commands(dump, monkeypatch, in_a_new_process=True)


def test_a_value_is_named_after_its_own_node():
    printed = """func.func @f(%x: i8 loc("x")) {
      %add = "a"(%x) loc(#loc1)
      %add_8:2 = "b"(%add) ({
      ^bb0(%add_9: i8 loc("add"(#loc))):
        "c"(%add_9) {text = "%add_9"} loc(#loc1)
      }) loc(#loc1)
      %add_8_10 = "d"(%add_8#1) loc(#loc2)
    }\n#loc1 = loc("add"(#loc))\n#loc2 = loc("add_8")"""
    names = re.findall(r"%[\w.#]+", value_names.by_node(printed))
    assert " ".join(names) == "%x %add %x %add.1 %add %add.2 %add.2 %add_9 %add_8 %add.1#1"
