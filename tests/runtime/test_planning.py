"""A graph is imported once, planned once and scheduled once, and the dump shows what runs."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiling import forget_code
from harness import assert_same, build, compare, host_steps, natively, report_of
from torch.export import Dim

import fxmlir
from fxmlir.dialects import plan
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import program
from fxmlir.frontend import importer
from fxmlir.passes import manager
from fxmlir.pipeline import registry

ROWS = ({0: Dim("rows")}, None, None)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@torch.library.custom_op("test_planning::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def model(x, weight, total):
    """It has a rewrite, a check of its input, two runs with arenas, a host step and a write."""
    for _ in range(2):
        y = ((x @ weight).softmax(-1) @ weight + total) @ weight
        x = opaque(F.gelu(y).sort().values @ weight)
    total += x.squeeze().sum(0)
    return x.reshape(y.shape[0] * 2, 4).cummax(0).values


def inputs(rows=6):
    return torch.randn(rows, 8), torch.randn(8, 8) / 3, torch.randn(8)


@pytest.fixture
def passes():
    """The name of each pass that is run, with "import" for each import."""
    seen = []
    run, import_graph = manager.run, importer.import_graph

    def noting_passes(module, names, **options):
        seen.extend(names)
        return run(module, names, **options)

    def noting_import(*args):
        seen.append("import")
        return import_graph(*args)

    with (
        mock.patch.object(manager, "run", noting_passes),
        mock.patch.object(importer, "import_graph", noting_import),
    ):
        yield seen


@pytest.mark.parametrize("dumps", [False, True])
def test_a_compile_imports_once_and_plans_once(dumps, passes, tmp_path):
    folder = tmp_path if dumps else None
    fast = build(model, inputs(), native=None, dynamic_shapes=ROWS, dump_dir=folder)
    assert "addmm" in fast.code and "fxmlir_checks" in fast.code
    with natively():
        compare(fast, model, inputs(5), **CLOSE)
    assert (passes.count("import"), passes.count("plan")) == (1, 1)


def test_torch_compile_imports_once_and_plans_once(passes):
    torch.compiler.reset()
    fast = torch.compile(model, backend="fxmlir", options={"strict": True})
    compare(fast, model, inputs(), **CLOSE)
    assert (passes.count("import"), passes.count("plan")) == (1, 1)


def test_a_load_schedules_each_kernel_once(passes, monkeypatch):
    monkeypatch.setenv("FXMLIR_CACHE_MB", "0")
    fxmlir.save(build(model, inputs(), native=None, dynamic_shapes=ROWS), file := io.BytesIO())
    forget_code()
    passes.clear()
    loaded = fxmlir.load(io.BytesIO(file.getvalue()))
    with natively():
        compare(loaded, model, inputs(), **CLOSE)
    assert passes.count("schedule") == len(report_of(loaded).by_kernel()) > 1
    assert "import" not in passes and "plan" not in passes


def what_runs(fast):
    """For each run: its slots, its kernel launches and how many steps it has."""
    return [
        (run.assembly.slots, run.assembly.functions.count("launch"), len(run.nodes.steps))
        for run in fast.native_runs
    ]


def what_is_dumped(folder):
    """Likewise, and then the callee of each host step."""
    (dump,) = folder.glob("*/*-plan-memory.mlir")
    with ir_context():
        module = ir.Module.parse(dump.read_text())
        (function,) = program.plans(module.operation)
        runs = []
        for run in plan.runs(function):
            names = [op.name for op in ops.children(run)[:-1]]
            runs.append((plan.slot_sizes(run), names.count("plan.launch"), len(names)))
        return runs, [plan.callee(op) for op in ops.children(function) if op.name == "plan.host"]


def test_the_dumped_plan_is_the_one_that_runs(tmp_path):
    fast = build(model, inputs(), native=None, dynamic_shapes=ROWS, dump_dir=tmp_path)
    runs, callees = what_is_dumped(tmp_path)
    assert runs == what_runs(fast)
    assert len(runs) == 3 and all(slots for slots, _, _ in runs[:2])
    assert "custom.fxmlir_checks.sizes.default" in callees
    assert callees.count("custom.test_planning.opaque.default") == len(host_steps(fast)) == 2


def test_the_dumped_plan_follows_an_edit_after_fusion(tmp_path, monkeypatch):
    def drop_custom_ops(module, config):
        target = torch.ops.test_planning.opaque.default
        for node in module.graph.find_nodes(op="call_function", target=target):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
        return module, fxmlir.TransformInfo()

    transform = registry.Transform(drop_custom_ops, fxmlir.TransformConfig)
    monkeypatch.setitem(registry.TRANSFORMS, "drop", transform)
    changes = {"drop": {"stage": "compile"}}
    fast = build(model, inputs(), native=None, transforms=changes, dump_dir=tmp_path)
    runs, _ = what_is_dumped(tmp_path)
    assert runs == what_runs(fast) and len(runs) == 1
    with natively():
        compare(fast, model, inputs(), **CLOSE)


def test_a_copy_is_planned_from_fx_to_the_same_runs():
    fast = build(model, inputs(), native=None, dynamic_shapes=ROWS)
    twin = copy.deepcopy(fast)
    assert [run[:2] for run in what_runs(twin)] == [run[:2] for run in what_runs(fast)]
    x, weight, total = inputs(9)
    assert_same(twin(x, weight, total.clone()), fast(x, weight, total.clone()), exact=True)
