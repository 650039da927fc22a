"""A graph stays one IR module through our transforms, and each step can be replayed and checked."""

import threading

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, compare, native_ops
from torch.export import Dim, export

import fxmlir
from fxmlir import Pipeline, TransformInfo
from fxmlir.api import as_module
from fxmlir.backends import executor
from fxmlir.backends.llvm import jit
from fxmlir.diagnosis import verify
from fxmlir.frontend import exporter, importer
from fxmlir.passes.rewrite import addmm, building
from fxmlir.pipeline import registry
from fxmlir.tools import opt

FUSION = "mlir_elementwise_fusion"
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def two_layers(q, kv, mask, weight, bias):
    """Three rewrites fire on it, of which two change the same ops."""
    for _ in range(2):
        keys = kv.repeat_interleave(2, dim=1)
        q = F.scaled_dot_product_attention(q, keys, keys, attn_mask=mask).tanh()
    return q @ weight + bias


def inputs(length=5):
    heads = torch.randn(2, 4, length, 8), torch.randn(2, 2, length, 8)
    return *heads, torch.ones(length, length).tril().bool(), torch.randn(8, 6), torch.randn(6)


def exported():
    return export(as_module(two_layers), inputs())


@pytest.fixture
def trips(monkeypatch):
    """Each import and export, in order."""
    seen = []

    def noting(word, function):
        return lambda *args, **kwargs: seen.append(word) or function(*args, **kwargs)

    monkeypatch.setattr(importer, "import_graph", noting("import", importer.import_graph))
    monkeypatch.setattr(exporter, "export_graph", noting("export", exporter.export_graph))
    return seen


def test_the_default_pipeline_imports_and_exports_once(trips):
    fused, infos = Pipeline().run(exported())
    fired = {name: info.num_matches for name, info in infos.items() if info.num_matches}
    assert fired == {"fold_repeated_kv": 2, "share_attention_masks": 2, "fuse_addmm": 1, FUSION: 3}
    assert trips == ["import", "export"]
    compare(fused, two_layers, inputs(), **CLOSE)


def test_a_users_transform_sees_the_rewrites_before_it(trips, monkeypatch):
    seen = []

    def look(module, config):
        seen.append(module.code)
        return module, TransformInfo()

    monkeypatch.setitem(
        registry.TRANSFORMS, "look", registry.Transform(look, fxmlir.TransformConfig)
    )
    stage = {"stage": "post_load_fusion", "run_graph_cleanup": False}
    steps = dict.fromkeys(["fuse_addmm", "look", "fold_repeated_kv", FUSION], stage)
    fused, _ = Pipeline({"transforms": steps}).run(exported())
    assert "addmm" in seen[0] and "enable_gqa" not in seen[0]
    assert trips == ["import", "export"] * 2
    compare(fused, two_layers, inputs(), **CLOSE)


def test_a_rewrite_that_fails_half_way_is_undone_and_the_earlier_ones_stay(monkeypatch):
    def fail(rewriter, op, elements):
        op.result.replace_all_uses_with(op.operands[0])
        raise RuntimeError("planted")

    monkeypatch.setattr(addmm.Rewriter, "replace", fail)
    changes = {"fuse_addmm": {"skip_on_error": True}}
    fast = fxmlir.compile(two_layers, inputs(), transforms=changes, strict=True)
    assert "enable_gqa" in fast.code and "aten.addmm.default" not in native_ops(fast)
    compare(fast, two_layers, inputs(), **CLOSE)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compile_leaves_one_folder_whose_steps_replay(dynamic, tmp_path):
    n = Dim.DYNAMIC
    shapes = ({2: n}, {2: n}, {0: n, 1: n}, None, None) if dynamic else None
    fxmlir.compile(two_layers, inputs(), dynamic_shapes=shapes, dump_dir=tmp_path, strict=True)
    (folder,) = tmp_path.iterdir()
    files = sorted(folder.glob("[0-9]*.mlir"))
    steps = [file.stem.partition("-")[2] for file in files]
    assert steps[:6] == [
        *("import", "effects", "fold-repeated-kv", "share-masks", "fuse-addmm", "decompose")
    ]
    for before, step, after in zip(files, steps[1:], files[1:], strict=False):
        opt.main([str(before), f"--{step}", "--mlir-print-debuginfo", "-o", str(tmp_path / "out")])
        assert (tmp_path / "out").read_text() == after.read_text(), step


def test_verify_checks_each_rewritten_op():
    checked = fxmlir.compile(two_layers, inputs(), verify=True, strict=True)
    assert_same(checked(*(given := inputs())), two_layers(*given), **CLOSE)
    checks = [module for module in checked.modules() if isinstance(module, verify.Check)]
    assert verify.summary(checks).endswith("3 kernel call(s) and 3 rewritten op(s)")


def test_verify_names_a_wrong_rewrite_and_its_reproducer_replays(monkeypatch, tmp_path, capsys):
    make = building.Rewriter.make

    def doubling(self, name, *args, **attrs):
        return make(self, name, *args, **attrs | ({"beta": 2} if "addmm" in name else {}))

    with monkeypatch.context() as patch:
        patch.setattr(building.Rewriter, "make", doubling)
        checked = fxmlir.compile(two_layers, inputs(), verify=True, dump_dir=tmp_path)
        with pytest.raises(fxmlir.CompileError, match="the rewrite fuse-addmm diverges"):
            checked(*inputs())
        replay = [str(tmp_path / "graph-000/reproducer.mlir"), "--run-reproducer"]
        with pytest.raises(SystemExit, match="the rewrite fuse-addmm diverges"):
            opt.main(replay)
    opt.main(replay)
    assert "1 rewritten op(s)" in "".join(capsys.readouterr())


def test_an_op_is_known_by_its_identity_and_not_by_its_location(tmp_path):
    graph = exported().module()
    fxmlir.fuse(graph, dump_dir=tmp_path)
    dump = tmp_path / "graph-000/00-import.mlir"
    opt.main([str(dump), "--strip-debuginfo", "--emit=fx", "-o", str(tmp_path / "out")])
    assert "scaled_dot_product_attention_1 = " in (tmp_path / "out").read_text()


def test_a_failure_in_llvms_thread_leaves_the_ops_native(monkeypatch, tmp_path):
    threads = []

    def fail(module, externals, opt_level):
        threads.append(threading.current_thread())
        raise RuntimeError("no code")

    def function(x):
        return (x * 0.31415).sin() @ x

    x, before = torch.randn(3, 3), threading.active_count()
    executor.address("execute")  # is compiled once in a process, and is no kernel
    monkeypatch.setattr(jit, "_compile", fail)
    with pytest.warns(UserWarning, match="did not compile: no code"):
        fast = fxmlir.compile(function, (x,), dump_dir=tmp_path)
    assert len(threads) == 1 and threads[0] is not threading.current_thread()
    assert "aten.sin.default" in native_ops(fast)
    assert_same(fast(x), function(x))
    assert threading.active_count() == before
