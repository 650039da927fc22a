"""What each row of a profile stands for, its share of the machine's limit, and the advice."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

import fxmlir
from fxmlir import machine
from fxmlir.diagnosis import advice, limits, peak, timing
from fxmlir.diagnosis.profile import Profile, Timing, common_module
from fxmlir.diagnosis.work import Product, Work
from fxmlir.dialects.core import multiplies
from fxmlir.tools.bench import zoo

CPU = torch.device("cpu")
FUSED = {"products": "fused"}
FROZEN = {"freeze": True}


@pytest.fixture
def profile(monkeypatch, made_up_machine):
    monkeypatch.setattr(timing, "_ROUNDS", range(1, 2))
    with torch.no_grad():
        yield fxmlir.profile


def step_of(found, node):
    (step,) = (step for step in found.steps if node in step.eager_nodes)
    return step


def assert_products_are_credited(found):
    for step in found.steps:
        assert (step.eager_seconds > 0) == bool(step.eager_nodes), step
        assert step.eager_nodes or not step.operations, step


def convolutions():
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(32, 16, 3), nn.BatchNorm2d(16)).eval()


@pytest.mark.parametrize("options", [FROZEN, FUSED, {}], ids=str)
def test_a_convolution_counts_towards_the_step_that_multiplies(options, profile):
    found = profile(convolutions(), (torch.randn(2, 3, 8, 8),), strict=True, **options)
    assert_products_are_credited(found)
    first, second = step_of(found, "conv2d"), step_of(found, "conv2d_1")
    assert (first.operations, first.module) == (2 * (2 * 8 * 8) * 27 * 32, "0")
    assert (second.operations, second.module) == (2 * (2 * 6 * 6) * 288 * 16, "3")
    if options:
        assert step_of(found, "batch_norm") == first
        assert not found.steps[0].eager_nodes
        assert found.steps[0].module == ("0" if options is FROZEN else "*")  # it copies filters too


@pytest.mark.sweep
def test_a_depthwise_convolution_does_not_count_towards_the_copy_of_its_filters(profile):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32))
    found = profile(model, (torch.randn(2, 3, 32, 32),), strict=True, **FUSED)
    assert "conv2d_1" in found.steps[0].nodes
    assert step_of(found, "conv2d_1") != found.steps[0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        heads = (layer(x).unflatten(-1, (2, 16)).transpose(1, 2) for layer in self.children())
        mixed = F.scaled_dot_product_attention(next(heads), next(heads), next(heads))
        return self.out(mixed.transpose(1, 2).flatten(2))


def test_merged_layers_count_towards_their_one_product(profile):
    model = nn.Sequential(Attention())
    found = profile(model, (torch.randn(1, 12, 32),), strict=True, **FROZEN)
    merged = step_of(found, "linear")
    assert merged == step_of(found, "linear_1") == step_of(found, "linear_2")
    assert (merged.shapes, merged.module) == ("float32[12,32] @ [32,96]", "0")
    assert step_of(found, "scaled_dot_product_attention").operations >= 2 * 2 * 2 * 12 * 12 * 16
    assert step_of(found, "linear_3").module == "0.out"
    assert not found.eager_is_frozen


@pytest.mark.sweep
def test_a_frozen_archive_at_another_size(profile, tmp_path):
    sizes = ({1: Dim.DYNAMIC},)
    model = nn.Sequential(Attention())
    fast = fxmlir.compile(model, (torch.randn(1, 12, 32),), dynamic_shapes=sizes, **FROZEN)
    fxmlir.save(fast, tmp_path / "model.pt2")
    loaded = fxmlir.load(tmp_path / "model.pt2")
    with torch.profiler.profile() as profiler:
        found = profile(loaded, (torch.randn(1, 20, 32),))
    names = [event.name for event in profiler.events()]
    assert names.count("fxmlir_library::unpack_panels") == 2  # once for each weight
    assert_products_are_credited(found)
    merged = step_of(found, "linear_merged")
    assert (merged.shapes, merged.module) == ("float32[20,32] @ [32,96]", "0")
    assert merged.weight_bytes == (32 + 1) * 96 * 4
    assert step_of(found, "linear_3").module == "0.out"
    assert found.eager_is_frozen and "eager ran on the frozen weights" in str(found)


@pytest.mark.sweep
def test_an_archive_that_does_not_say_which_call_computes_a_node(profile):
    fast = fxmlir.compile(convolutions(), inputs := (torch.randn(2, 3, 8, 8),), **FROZEN)
    report = fast.meta["fxmlir_report"]
    calls = tuple(dataclasses.replace(call, computes=()) for call in report.calls)
    fast.meta["fxmlir_report"] = dataclasses.replace(report, calls=calls)
    assert step_of(profile(fast, inputs), "batch_norm").operations


@pytest.mark.sweep
def test_an_archive_whose_products_were_replaced_credits_nothing(profile):
    loaded = fxmlir.load(Path(__file__).parents[1] / "archives/released-frozen-format-2.pt2")
    found = profile(loaded, (torch.randn(4, 3, 6, 6),))
    assert found.eager_seconds and {step.eager_seconds for step in found.steps} == {None}


def test_a_product_that_took_in_an_add(profile):
    found = profile(lambda x, w, b: x @ w + b, (torch.ones(2, 3, 8), *torch.ones(9, 8).split(8)))
    (step,) = found.steps
    assert (step.name, step.eager_nodes) == ("aten.addmm.default", ("matmul", "add"))
    assert (step.operations, step.shapes) == (2 * 6 * 8 * 8, "float32[6,8] by [8,8]")


def test_a_dropout_counts_towards_its_draw(profile):
    found = profile(lambda x: F.dropout(x, 0.5).sin(), (torch.ones(4, 8),))
    assert step_of(found, "dropout").name == "aten.bernoulli_.float"


@pytest.mark.sweep
def test_flex_attention_counts_towards_its_own_kernel(profile):
    def f(q, w):
        return flex_attention(q, q, q, lambda score, *_: score * 2).msort() @ w

    found = profile(f, (torch.randn(1, 2, 32, 16), torch.randn(16, 24)), strict=True, **FUSED)
    assert step_of(found, "flex_attention").operations == 2 * 2 * 2 * 32 * 32 * 16


@pytest.mark.sweep
@pytest.mark.parametrize("options", [FROZEN, FUSED, {}], ids=str)
@pytest.mark.parametrize("name", ["resnet", "llama_eager", "llama_sdpa", "gpt2", "t5", "mixtral"])
def test_each_product_of_a_model_counts_towards_a_step_that_multiplies(name, options, profile):
    model, inputs = zoo.MODELS[name]()
    found = profile(model, inputs, strict=True, **options)
    assert_products_are_credited(found)
    is_product = re.compile(r"(linear|conv2d|matmul|addmm|\w*grouped_mm\w*|\w+_attention)(_\d+)?")
    graph = torch.export.export(model, inputs).graph
    for node in (node for node in graph.nodes if is_product.fullmatch(node.name)):
        step = step_of(found, node.name)
        assert step.operations or step.kernel is None, node
        assert step.module.startswith("model")


def test_module_paths():
    assert common_module(["layers.0.mlp.up", "layers.1.mlp.gate"]) == "layers.*.mlp"
    assert common_module(["layers.*.mlp", "layers.2.mlp"]) == "layers.*.mlp"
    assert common_module(["a.b", "ab"]) == common_module([]) == ""


# Limits


def test_what_sets_the_least_time(made_up_machine):
    def least(moved, weights, all_weights, operations=0, dtype=torch.float32):
        work = Work(moved, weights, (Product(operations, dtype, 1, ""),), "")
        seconds, bound = limits.least_seconds(work, CPU, all_weights)
        return round(seconds * 1e6), bound

    assert least(10**6, 0, 10**9) == (10, "cache")
    assert least(10**8, 0, 0) == (10_000, "memory")
    assert least(10**6, 10**6, 10**6) == (10, "cache")
    assert least(10**6, 10**6, 10**9) == (100, "memory")  # the other layers push these out
    assert least(10**6, 0, 0, 10**8) == (2000, "arithmetic")
    assert least(10**6, 0, 0, 10**8, torch.bfloat16) == (1000, "arithmetic")


@pytest.mark.parametrize("multiply", multiplies.available(machine.features()), ids=lambda x: x.name)
def test_the_peak_loop_runs_each_instruction(multiply, monkeypatch):
    monkeypatch.setattr(peak, "_TRIES", 2)
    assert peak._measure.__wrapped__(multiply, 2) > 0


def test_this_machine_is_measured_once():
    assert limits.bandwidth(CPU, 100) is limits.bandwidth(CPU, 1 << 20)
    assert limits.operations_per_second(CPU, torch.float16) == peak.operations_a_second()


# Advice

KERNEL = Timing(
    name="linear_0000",
    kernel="kernel_0000",
    nodes=("linear",),
    sources=("model.py:7",),
    seconds=1.0,
    eager_seconds=2.0,
    bytes=1000,
    share=1.0,
    eager_nodes=("linear",),
    module="head",
    shapes="float32[1,8] @ [8,8]",
    weight_bytes=900,
    has_quantised_weights=False,
    operations=128,
    least_seconds=0.1,
    bound="memory",
    reason=None,
)
NATIVE = {"kernel": None, "name": "aten.linear.default", "reason": "matrix product: it is better"}
CUSTOM = {**NATIVE, "name": "my.op.default", "reason": "has no registered decomposition"}


@pytest.mark.parametrize(
    ("changes", "settings", "said"),
    [
        ({}, FROZEN, None),
        ({}, FUSED, "freeze=True"),
        ({"weight_bytes": 0}, FUSED, None),
        (NATIVE, {}, 'take 100% of the time. products="fused" .* freeze=True'),
        (
            NATIVE,
            FROZEN,
            r"^aten.linear.default at model.py:7 .*\(matrix product: it is better\).$",
        ),
        (CUSTOM, {}, "register_decomposition"),
        ({"least_seconds": 0.9}, FROZEN, "reading 900 B of weights.* Quantised"),
        ({"least_seconds": 0.9, "has_quantised_weights": True}, FROZEN, "would share that.$"),
        ({"least_seconds": 0.9, "bound": "arithmetic"}, FROZEN, "bfloat16 that peak is 2.0 times"),
        ({"eager_seconds": 0.5}, FROZEN, "linear_0000 at model.py:7 takes .* bypass_ops"),
        ({"eager_seconds": 0.0}, FROZEN, None),
    ],
)
def test_advice_follows_from_the_rows(changes, settings, said, made_up_machine):
    found = Profile((dataclasses.replace(KERNEL, **changes),), 1.0, 2.0, 1e10, "cpu")
    texts = advice.of(found, settings, ())
    assert len(texts) == (said is not None)
    assert all(re.search(said, text) for text in texts)


def test_no_share_of_the_limit_exceeds_the_whole():
    found = Profile((dataclasses.replace(KERNEL, least_seconds=1.1),), 1.0, 2.0, 1e10, "cpu")
    assert json.loads(found.to_json())["rows"][0]["of_limit"] == 1
    assert "100% memory" in str(found) and str(found).endswith("nothing stands out")
    skipping = Profile((dataclasses.replace(KERNEL, least_seconds=3.0),), 1.0, 2.0, 1e10, "cpu")
    assert skipping.rows[0].of_limit is None and "memory" not in str(skipping)


@torch.library.custom_op("test_profile_rows::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def test_it_ends_with_a_host_step_and_its_reason(profile):
    fast = fxmlir.compile(lambda x: twice(x.sin()), inputs := (torch.ones(4),))
    (host_step,) = fast.meta["fxmlir_report"].host_steps
    found = profile(fast, inputs)
    assert host_step.op in found.advice[-1] and host_step.reason in found.advice[-1]
    assert " ".join(str(found).split()).endswith(found.advice[-1])
