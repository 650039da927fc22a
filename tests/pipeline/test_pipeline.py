"""The pipeline: its files, its order, what it tracks, and what a failure leaves."""

import contextlib
import logging
import random
import re
from pathlib import Path

import pytest
import torch
from harness import assert_same, report_of
from torch.export import Dim, export

import fxmlir
from fxmlir import Pipeline, TransformInfo
from fxmlir.api import as_module
from fxmlir.frontend import graphs
from fxmlir.pipeline import registry

aten = torch.ops.aten
FUSION = "mlir_elementwise_fusion"
AUTODEPLOY = f"""\
transforms:
  {FUSION}: {{stage: post_load_fusion, enabled: true, run_shape_prop: false, bypass_ops: []}}
"""
KEPT = TransformInfo(is_clean=True, has_valid_shapes=True)


@pytest.fixture(autouse=True)
def forget_transforms():
    known = dict(registry.TRANSFORMS)
    yield
    for name in registry.TRANSFORMS.keys() - known.keys():
        del registry.TRANSFORMS[name]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 6)

    def forward(self, x):
        return self.linear(x).sin() * 2


def traced():
    return export(Net(), (torch.randn(3, 4),), dynamic_shapes=({0: Dim("rows")},)).module()


def run(module, **transforms):
    return Pipeline({"transforms": transforms}).run(module)


def register(name, action=lambda graph_module, config: None, info=KEPT, **options):
    @fxmlir.register_transform(name, **options)
    def transform(graph_module, config):
        action(graph_module, config)
        return graph_module, info


def node_for(graph_module, target):
    return graph_module.graph.find_nodes(op="call_function", target=target)[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_autodeploys_config_works_as_it_is(encoding, tmp_path, caplog):
    path = tmp_path / "config.yaml"
    path.write_text(AUTODEPLOY, encoding=encoding, newline="\r\n")
    original, x = traced(), torch.randn(5, 4)
    with caplog.at_level(logging.INFO, "fxmlir"):
        fused, infos = Pipeline.from_yaml(path).run(original)
    info = infos[FUSION]
    assert (info.num_matches, info.is_clean, info.has_valid_shapes) == (1, True, False)
    assert info.report.calls[0].nodes == ("sin", "mul")
    assert_same(fused(x), original(x))
    assert fused.linear.weight is original.linear.weight
    assert [m.partition(",")[0] for m in caplog.messages if m] == [
        f"[post_load_fusion] {FUSION}: 1 matches"
    ]


def test_stages_are_sorted_stably():
    order = []
    for name in "abcd":
        register(name, lambda *_, name=name: order.append(name))
    stages = {"d": "compile", "c": "sharding", "a": "sharding", "b": "factory"}
    _, infos = run(traced(), **{name: {"stage": stage} for name, stage in stages.items()})
    assert order == list(infos) == list("bcad")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("transforms: {mlir_fusion: {}}", f"transform 'mlir_fusion'. Did you mean '{FUSION}'"),
        ("transforms: {fuse_addmm: {stage: post_load}}", "Did you mean 'post_load_fusion'"),
        ("transforms: {fuse_addmm: {enable: no}}", "key 'enable'. Did you mean 'enabled'"),
        ("transforms: {fuse_addmm: {bypass_op: []}}", "Did you mean 'bypass_ops'"),
        ("transforms: {fuse_addmm: {bypass_ops: [sliu]}}", "there is no op aten.sliu"),
        ("transforms: {fuse_addmm: {enabled: maybe}}", "fuse_addmm: enabled='maybe'"),
        ("transforms: {mine: {stage: export, run_shape_props: on}}", "mean 'run_shape_prop'"),
        ("transforms: {mine: {}}", "mine: needs the key 'stage'"),
        ("transfroms: {}", "key 'transfroms'. Did you mean 'transforms'"),
        ("transforms: [fuse_addmm]", "transforms=['fuse_addmm']"),
        ("transforms:\n  fuse_addmm:\n  fuse_addmm:", "duplicate key"),
        ("transforms: {", "not valid YAML"),
        ("transforms: !!python/name:os.getcwd", "not valid YAML"),
        ("- a", "needs a mapping"),
        ("", "needs the key 'transforms'"),
    ],
)
def test_bad_file(text, message, tmp_path):
    register("mine")
    (path := tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)^{re.escape(str(path))}.*{re.escape(message)}"):
        Pipeline.from_yaml(path)


def test_mutated_files_load_or_get_a_message(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "mutated.yaml", 0
    for _ in range(400):
        data = bytearray(AUTODEPLOY.encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 6)] = rng.choices(b"{}[]:,&*!?|>#%'\"-. \n\t1\xff\0", k=2)
        path.write_bytes(data)
        try:
            Pipeline.from_yaml(path)
        except ValueError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused > 300


def test_a_transform_gets_its_own_keys():
    class Scaled(fxmlir.TransformConfig):
        factor: float = 1.0

    seen = []
    register("open", lambda _, config: seen.append(config.factor))
    register("declared", lambda _, config: seen.append(config.factor), config=Scaled)
    keys = {"stage": "export", "factor": "2"}
    run(traced(), open=keys, declared=keys)
    assert seen == ["2", 2.0]
    with pytest.raises(ValueError, match=r"key 'fact'\. Did you mean 'factor'"):
        run(traced(), declared={"stage": "export", "fact": 2})
    with pytest.raises(ValueError, match="one of fxmlir's"):
        register(FUSION)


@pytest.fixture
def propagations(monkeypatch):
    calls, propagate = [], graphs.propagate_shapes
    monkeypatch.setattr(graphs, "propagate_shapes", lambda m: calls.append(m) or propagate(m))
    return calls


def test_shapes_are_propagated_only_when_asked_for_and_stale(propagations):
    def widen(graph_module, config):
        graph_module.linear.weight = torch.nn.Parameter(torch.ones(10, 4))
        graph_module.linear.bias = torch.nn.Parameter(torch.ones(10))

    shapes = []
    register("widen", widen, TransformInfo())
    for name in ("look", "ask", "ask_again"):
        register(name, lambda m, _: shapes.append(node_for(m, aten.sin.default).meta["val"].shape))
    original, asks = traced(), {"stage": "sharding", "requires_shape_prop": True}
    plain = {"stage": "sharding"}
    _, infos = run(original, widen=plain, look=plain, ask=asks, ask_again=asks)
    assert len(propagations) == 1
    assert [info.has_valid_shapes for info in infos.values()] == [False, False, True, True]
    assert [shape[1] for shape in shapes] == [6, 10, 10]
    assert isinstance(shapes[1][0], torch.SymInt) and str(shapes[1][0]) == str(shapes[0][0])
    assert node_for(original, aten.sin.default).meta["val"].shape[1] == 6
    assert original.linear.weight.shape == (6, 4)


def test_shapes_propagate_through_kernels_writes_and_data_dependent_sizes(propagations):
    def f(x, cache):
        cache[:2].add_(x[:2].exp())
        return x[x[:, 0] > 0].tanh().sum(0) + cache.sum()

    inputs = torch.randn(5, 3), torch.zeros(4, 3)
    exported = export(as_module(f), inputs, dynamic_shapes=({0: Dim.DYNAMIC}, None))
    fused, infos = run(exported, **{FUSION: {"run_shape_prop": True, "strict": True}})
    assert infos[FUSION].has_valid_shapes and len(propagations) == 1
    x = torch.randn(9, 3)
    assert_same(fused(x, torch.zeros(4, 3)), f(x, torch.zeros(4, 3)))


def test_cleanup_drops_only_what_has_no_effect():
    def f(x, cache):
        x.cos(), cache.add_(1), torch.rand(3)
        return x.sin()

    original = export(as_module(f), (torch.randn(3), torch.zeros(3))).module()
    register("nothing")
    lazy = {"stage": "export", "requires_clean_graph": False, "run_graph_cleanup": False}
    for keys, has_cos in ((lazy, True), ({"stage": "export"}, False)):
        result, infos = run(original, nothing=keys)
        assert ("aten.cos" in result.code, infos["nothing"].is_clean) == (has_cos, not has_cos)
        assert "aten.add_" in result.code and "aten.rand" in result.code
    assert "aten.cos" in original.code


@pytest.mark.parametrize("skip_on_error", [False, True])
def test_a_failed_transform_leaves_the_graph_as_it_was(skip_on_error, caplog):
    def wreck(graph_module, config):
        node_for(graph_module, aten.sin.default).target = aten.cos.default
        node_for(graph_module, aten.mul.Tensor).meta.clear()
        graph_module.linear.bias = None
        graph_module.recompile()
        raise KeyError("half way")

    register("wreck", wreck)
    original, x = traced(), torch.randn(2, 4)
    expected, keys = original(x), {"stage": "export", "skip_on_error": skip_on_error}
    failure = pytest.raises(KeyError, match="in the transform 'wreck'")
    with contextlib.nullcontext() if skip_on_error else failure:
        fused, infos = run(original, wreck=keys, **{FUSION: None})
        assert infos["wreck"].skipped and infos[FUSION].num_matches == 1
        assert "failed, so skipped: KeyError('half way')" in caplog.text
        assert_same(fused(x), expected)
    original.recompile()
    assert torch.equal(original(x), expected)


def test_failed_propagation_names_the_node():
    register(
        "narrow", lambda m, _: setattr(m.linear.weight, "data", torch.ones(6, 3)), TransformInfo()
    )
    with pytest.raises(ValueError, match="shape propagation failed at node 'linear'"):
        run(traced(), narrow={"stage": "export", "run_shape_prop": True})


def test_run_per_gm():
    def branchy(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() + 1, (x,))

    x, host = torch.randn(3), torch.nn.ModuleDict({"first": traced()})
    host["second"] = export(as_module(branchy), (x,)).module()
    register("count", info=TransformInfo(num_matches=1))
    for per_gm, calls in ((True, 4), (False, 1)):
        keys = {"stage": "export", "run_per_gm": per_gm}
        fused, infos = run(host, count=keys, **{FUSION: {"strict": True}})
        assert (infos["count"].num_matches, infos[FUSION].num_matches) == (calls, 4)
        assert_same(fused["second"](x), branchy(x))
    assert "fxmlir" not in host["first"].code


def test_a_transform_of_the_export_stage_can_make_the_graph():
    @fxmlir.register_transform("export")
    def export_it(module, config):
        return export(module, (torch.randn(3, 4),)).module(), KEPT

    _, infos = run(Net(), export={"stage": "export", "run_per_gm": False}, **{FUSION: None})
    assert infos[FUSION].num_matches == 1
    with pytest.raises(TypeError, match="needs a graph, and a Net holds none"):
        Pipeline().run(Net())


def test_a_wrong_return_value_is_an_error():
    fxmlir.register_transform("forgets")(lambda graph_module, config: graph_module)
    with pytest.raises(TypeError, match=r"'forgets' must return \(module, TransformInfo\)"):
        run(traced(), forgets={"stage": "export"})


def test_compile_takes_changes_to_the_default_pipeline():
    def to_cos(graph_module, config):
        node_for(graph_module, aten.sin.default).target = aten.cos.default

    register("to_cos", to_cos)
    net, x = Net(), torch.randn(3, 4)
    fast = fxmlir.compile(net, (x,), transforms={"to_cos": {"stage": "export"}}, strict=True)
    assert report_of(fast).calls[0].ops[0] == "aten.cos.default"
    assert_same(fast(x), net.linear(x).cos() * 2)
    with pytest.raises(ValueError, match="Did you mean 'fuse_addmm'"):
        fxmlir.compile(net, (x,), transforms={"addmm": {"enabled": False}})


@pytest.mark.parametrize("form", [str, Path, Pipeline.from_yaml])
def test_compile_and_torch_compile_take_a_pipeline(form, tmp_path):
    def to_cos(graph_module, config):
        node_for(graph_module, aten.sin.default).target = aten.cos.default

    register("to_cos", to_cos)
    (path := tmp_path / "mine.yaml").write_text(AUTODEPLOY + "  to_cos: {stage: export}\n")
    net, x, options = Net(), torch.randn(3, 4), {"pipeline": form(path), "strict": True}
    fast = fxmlir.compile(net, (x,), **options)
    assert report_of(fast).calls[0].ops == ("aten.cos.default", "aten.mul.Tensor")
    assert_same(fast(x), net.linear(x).cos() * 2)
    torch.compiler.reset()
    with torch.no_grad():
        assert_same(torch.compile(net, backend="fxmlir", options=options)(x), fast(x))


def test_options_override_a_pipelines_keys_and_leave_it_unchanged():
    mine = Pipeline({"transforms": {FUSION: {"bypass_ops": ["sin"], "strict": True}}})

    def fused(**more):
        fast = fxmlir.compile(Net(), (torch.randn(3, 4),), pipeline=mine, **more)
        return [op.split(".")[1] for op in report_of(fast).calls[0].ops]

    assert fused(bypass_ops=["mul"]) == ["sin"]
    assert fused(bypass_ops=["mul"], transforms={FUSION: {"bypass_ops": []}}) == ["sin", "mul"]
    assert fused() == ["mul"]
    with pytest.raises(TypeError, match=r"path or a fxmlir\.Pipeline, not a dict"):
        fxmlir.compile(Net(), (torch.randn(3, 4),), pipeline={"transforms": {}})
