"""`freeze=True`, on networks, linear layers and torchao's weights."""

import contextlib
import copy
import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, host_steps, native_ops, natively, report_of
from torch import nn
from torch.export import Dim
from torchao import quantization

import fxmlir
from fxmlir.freezing.refreezing import FrozenGraph
from fxmlir.tools.bench import workloads

CLOSE = {"rtol": 1e-4, "atol": 1e-4}

pytestmark = pytest.mark.usefixtures("inference")


def norm(channels, kind=nn.BatchNorm2d, **options):
    layer = kind(channels, **options)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        tensor.uniform_(0.5, 1.5)
    return layer


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(True), nn.MaxPool2d(2))
        self.branch = nn.Sequential(
            *(nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), norm(8, affine=False)),
            *(nn.ReLU6(), nn.Conv2d(8, 16, 1, stride=2), norm(16)),
        )
        self.shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, stride=2, bias=False), norm(16))
        self.last = nn.Sequential(nn.Conv2d(16, 4, 3, padding=2, dilation=2), nn.SiLU())
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        y = self.branch(x)
        y += self.shortcut(x)
        return self.last(y.relu())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(64, size) for size in (64, 32, 32))
        self.gate, self.up = (nn.Linear(64, 96, bias=False) for _ in range(2))
        self.down = nn.Parameter(torch.randn(96, 64) / 10)
        self.gain = nn.Parameter(torch.randn(64))

    def forward(self, x):
        x = self.q(x) + torch.cat([self.k(x), self.v(x)], -1) * self.gain.exp()
        return (F.silu(self.gate(x)) * self.up(x)) @ self.down


def frozen(module, *inputs, **options):
    return fxmlir.compile(module, inputs, **{"strict": True, "freeze": True, **options})


def assert_runs_natively(fast, module, *inputs):
    with natively():
        for _ in range(2):
            assert_same(fast(*inputs), module(*inputs), **CLOSE)
    assert not host_steps(fast)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_network_in_either_layout(layout):
    network, x = Network(), torch.randn(2, 3, 20, 18).contiguous(memory_format=layout)
    fast = frozen(network, x)
    assert not native_ops(fast)
    assert_runs_natively(fast, network, x)
    assert_same(torch.fx.Interpreter(fast).run(x), network(x), **CLOSE)
    assert not any("running" in name for name in fast.state_dict())


@pytest.mark.parametrize("options", [{}, {"freeze": False, "products": "fused"}])
def test_a_network_at_other_sizes(options):
    network = Network()
    shapes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC},)
    fast = frozen(network, torch.randn(2, 3, 20, 18), dynamic_shapes=shapes, **options)
    assert not native_ops(fast)
    height = 31 if torch.__version__ >= "2.14" else 30  # an older export guards on its parity
    for x in (torch.randn(3, 3, height, 18), torch.randn(1, 3, 16, 18)):
        assert_same(fast(x), network(x), **CLOSE)


@pytest.mark.parametrize("channels", [(1, 4), (4, 1)])
@pytest.mark.parametrize("size", [1, 5])
def test_sizes_of_one_leave_a_layout_ambiguous(channels, size):
    layer = nn.Sequential(
        nn.Conv2d(*channels, 1), nn.ReLU(), nn.Conv2d(channels[1], 3, 1), nn.Tanh()
    )
    x = torch.randn(2, channels[0], size, size)
    for options in ({}, {"freeze": False, "products": "fused"}):
        assert_same(frozen(layer, x, **options)(x), layer(x), **CLOSE)


def test_an_epilogue_does_not_move_a_read_past_a_write():
    def function(x, weight, other):
        y = F.conv2d(x, weight)
        x.mul_(2)
        z = y + other
        other.zero_()
        return z.relu()

    inputs = torch.randn(1, 4, 5, 5), torch.randn(4, 4, 1, 1), torch.randn(1, 4, 5, 5)
    fast = fxmlir.compile(function, copy.deepcopy(inputs), strict=True, products="fused")
    assert not native_ops(fast)
    assert_same(fast(*copy.deepcopy(inputs)), function(*inputs), **CLOSE)


@pytest.mark.parametrize("kind", ["linear", "conv1d"])
def test_other_batch_norms_fold(kind):
    first, shape = (
        (nn.Linear(6, 8), (3, 6)) if kind == "linear" else (nn.Conv1d(6, 8, 2), (3, 6, 5))
    )
    layer, x = nn.Sequential(first, norm(8, nn.BatchNorm1d)).eval(), torch.randn(shape)
    fast = frozen(layer, x)
    assert not native_ops(fast)
    assert not any("running" in name for name in fast.state_dict())
    assert_same(fast(x), layer(x), **CLOSE)


@pytest.mark.parametrize("rows", [2, 40, 300])
def test_products_of_one_input_are_merged(rows):
    block, x = Block(), torch.randn(1, rows, 64)
    fast = frozen(block, x)
    assert not native_ops(fast)
    assert_runs_natively(fast, block, x)
    shapes = sorted(tuple(weight.shape) for weight in fast.state_dict().values())
    assert shapes == [(4, 96, 16), (8, 64, 16), (12, 64, 16), (64,), (128,)]
    report, held = report_of(fast), sum(weight.nbytes for weight in block.parameters())
    assert report.folded_bytes == report.dropped_bytes == held


def test_dynamic_rows():
    block = Block()
    fast = frozen(block, torch.randn(2, 5, 64), dynamic_shapes=({0: Dim("a"), 1: Dim("b")},))
    assert not native_ops(fast)
    for shape in [(1, 1), (2, 3), (3, 50)]:
        assert_runs_natively(fast, block, torch.randn(*shape, 64))


LAYOUTS = {
    "gaps": lambda x: torch.stack([x, x + 1], -1)[..., 0],
    "expanded": lambda x: x[:1].expand_as(x),
    "reversed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
}


class Layers(nn.Module):
    def __init__(self, lay_out):
        super().__init__()
        shapes = {"matrix": (24, 16), "row": (24,), "filters": (8, 4, 3, 3), "levels": (8,)}
        for name, shape in shapes.items():
            self.register_buffer(name, lay_out(torch.randn(shape)))

    def forward(self, x, image, residual):
        convolved = F.conv2d(image, self.filters, self.levels, padding=1)
        return F.linear(x, self.matrix, self.row), (convolved + residual).relu()


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layers_operands_may_have_any_strides(layout, freeze):
    model, shapes = Layers(LAYOUTS[layout]), [(40, 16), (2, 4, 9, 9), (2, 8, 9, 9)]
    inputs = [LAYOUTS[layout](torch.randn(shape)) for shape in shapes]
    fast = frozen(model, *inputs, freeze=freeze, products="fused")
    assert not native_ops(fast)
    assert_runs_natively(fast, model, *inputs)


def test_without_freeze_weights_stay_shared():
    block, x = Block(), torch.randn(40, 64)
    fast = frozen(block, x, freeze=False, products="fused")
    assert list(map(id, fast.parameters())) == list(map(id, block.parameters()))
    fast(x)
    block.up.weight.data.mul_(2)
    assert_runs_natively(fast, block, x)


def test_the_originals_are_let_go():
    block, x = Block(), torch.randn(2, 64)
    fast, expected, weight = frozen(block, x), block(x), weakref.ref(block.q.weight)
    del block
    gc.collect()
    assert weight() is None
    assert_same(fast(x), expected, **CLOSE)


@pytest.mark.parametrize("entry", ["compile", "fuse"])
@pytest.mark.parametrize("change", ["in place", "data", "state dict"])
def test_a_change_to_a_folded_weight_is_an_error(entry, change, tmp_path):
    block, x = Block(), torch.randn(2, 64)
    exported = torch.export.export(block, (x,))
    fast = frozen(block, x) if entry == "compile" else fxmlir.fuse(exported, freeze=True)[0]
    twin, expected = copy.deepcopy(fast), block(x)
    assert_same(fast(x), expected, **CLOSE)
    if change == "in place":
        block.k.weight.add_(1)
    elif change == "data":
        block.k.weight.data = torch.randn(32, 64)
    else:
        block.k.load_state_dict(nn.Linear(64, 32).state_dict())
    for use in (lambda: fast(x), lambda: fxmlir.save(fast, tmp_path / "m.pt2")):
        with pytest.raises(RuntimeError, match=r"'k\.weight'.* changed after freeze=True"):
            use()
    assert_same(twin(x), expected, **CLOSE)


def test_a_buffer_that_the_graph_writes_is_not_frozen():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(3))

        def forward(self, x):
            self.count.add_(1)
            return x * self.count.exp()

    x = torch.ones(3)
    fast, reference = frozen(Counting(), x), Counting()
    for _ in range(3):
        assert_same(fast(x), reference(x))


@pytest.mark.parametrize("model", ["network", "few rows", "many rows"])
def test_a_frozen_model_saves_and_loads(model, tmp_path):
    shape = {"network": (2, 3, 20, 18), "few rows": (2, 64), "many rows": (40, 64)}[model]
    module, x = Network() if model == "network" else Block(), torch.randn(shape)
    fast = frozen(module, x)
    fxmlir.save(fast, tmp_path / "m.pt2")
    loaded = fxmlir.load(tmp_path / "m.pt2")
    assert all(weight.layout == torch.strided for weight in loaded.state_dict().values())
    assert host_steps(loaded) == host_steps(fast)  # whose nodes saving renames
    assert replace(report_of(loaded), host_steps=report_of(fast).host_steps) == report_of(fast)
    assert_runs_natively(loaded, module, x)
    assert torch.equal(loaded(x), fast(x))


@pytest.mark.parametrize("options", [{}, {"freeze": False, "products": "fused"}])
def test_verify_and_dumps(options, tmp_path):
    for module, x in [(Network(), torch.randn(1, 3, 12, 12)), (Block(), torch.randn(2, 64))]:
        assert_same(
            frozen(module, x, verify=True, dump_dir=tmp_path, **options)(x), module(x), **CLOSE
        )
    assert bool(list(tmp_path.glob("*/*freeze.mlir"))) == (not options)


def test_the_report_points_to_the_options():
    block, x = Block(), torch.randn(2, 64)
    assert 'products="fused"' in str(report_of(fxmlir.compile(block, (x,))))
    assert not report_of(frozen(block, x)).hints
    assert not report_of(fxmlir.compile(lambda x: x.exp(), (x,))).hints


def test_freeze_needs_the_weights():
    with pytest.raises(ValueError, match="freeze=True needs the weights"):
        frozen(Block().to("meta"), torch.randn(2, 64, device="meta"))


def under_torch_compile(module):
    return torch.compile(module, backend="fxmlir", options={"strict": True, "freeze": True})


def counting_compiles():
    return mock.patch.object(FrozenGraph, "compile", autospec=True, side_effect=FrozenGraph.compile)


@pytest.mark.parametrize(
    ("make", "shape"), [(Block, (1, 2, 64)), (Block, (40, 64)), (Network, (1, 3, 12, 12))]
)
def test_torch_compile_freezes_each_instance(make, shape):
    modules, x = [make(), make()], torch.randn(shape)
    compiled = list(map(under_torch_compile, modules))
    with counting_compiles() as compiles:
        for is_first in (True, False):  # AOTAutograd watches the ops of a graph's first call
            with contextlib.nullcontext() if is_first else natively():
                for module, fast in zip(modules, compiled, strict=True):
                    assert_same(fast(x), module(x), **CLOSE)
    assert compiles.call_count == 2


def test_torch_compile_follows_weights_that_keep_changing():
    block, x = Block(), torch.randn(2, 64)
    fast = under_torch_compile(block)
    with counting_compiles() as compiles:
        for _ in range(6):
            assert_same(fast(x), block(x), **CLOSE)
            block.q.weight.mul_(0.9)
    assert compiles.call_count == 3


def test_training_is_not_frozen():
    block, x = Block(), torch.randn(2, 64)
    with torch.enable_grad():
        losses = under_torch_compile(block)(x).sum(), block(x).sum()
        assert_same(
            *(torch.autograd.grad(loss, block.parameters()) for loss in losses),
            strides=False,
            **CLOSE,
        )


TORCHAO = {
    "int8": lambda: quantization.Int8WeightOnlyConfig(),
    "int4": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "asymmetric int4": lambda: quantization.IntxWeightOnlyConfig(
        torch.int4, quantization.PerGroup(64), quantization.MappingType.ASYMMETRIC
    ),
    "fp8": lambda: quantization.Float8WeightOnlyConfig(),
    "dynamic int8": lambda: quantization.Int8DynamicActivationInt8WeightConfig(),
}


def quantised(name):
    model = nn.Sequential(nn.Linear(128, 192), nn.SiLU(), nn.Linear(192, 64)).requires_grad_(False)
    quantization.quantize_(model.bfloat16(), TORCHAO[name]())
    return model, torch.randn(2, 128).bfloat16()


def assert_near(actual, expected):
    assert (actual.float() - expected.float()).norm() < 0.015 * expected.float().norm()


@pytest.mark.parametrize("name", TORCHAO)
def test_torchao_fuses_with_eagers_bits_by_default(name):
    model, x = quantised(name)
    fast = fxmlir.compile(model, (x,), strict=True)
    assert len(native_ops(fast)) == 2 and not host_steps(fast), report_of(fast)
    with natively():
        assert_same(fast(x), model(x), exact=True)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", TORCHAO)
def test_torchao_weights_are_unpacked_in_the_product(name, freeze, tmp_path):
    model, x = quantised(name)
    fast = frozen(model, x, freeze=freeze, products="fused")
    assert len(report_of(fast).calls) == 2 and not native_ops(fast), report_of(fast)
    with natively():
        assert_near(fast(x), model(x))
    if freeze:
        codes = 128 * 192 + 192 * 64
        held = sum(weight.nbytes for weight in fast.state_dict().values())
        assert held < codes * (0.6 if "int4" in name else 1.1)
    fxmlir.save(fast, tmp_path / "m.pt2")
    assert torch.equal(fxmlir.load(tmp_path / "m.pt2")(x), fast(x))


@pytest.mark.parametrize("name", TORCHAO)
def test_torchao_under_torch_compile(name):
    model, x = quantised(name)
    with counting_compiles() as compiles:
        fast = under_torch_compile(model)
        for _ in range(2):
            assert_near(fast(x), model(x))
    assert compiles.call_count == 1


def test_a_change_to_packed_codes_is_an_error():
    model, x = quantised("int4")
    fast = frozen(model, x)
    model[0].weight.qdata.zero_()
    with pytest.raises(RuntimeError, match=r"0\.weight\.qdata"):
        fast(x)


def test_int4_on_the_simulator():
    model, x = quantised("int4")
    fast = frozen(model, x, target="simulate")
    assert not native_ops(fast)
    assert_near(fast(x), model(x))


@pytest.mark.hub
@pytest.mark.parametrize("name", [*workloads.SERVING, "decode_f32", "decode_bf16"])
@torch.no_grad()
def test_a_pretrained_models_error_is_at_most_twice_eagers(name):
    module, inputs = workloads.WORKLOADS[name]("cpu")
    got, theirs = frozen(module, *inputs)(*inputs), module(*inputs)
    if name in workloads.DECODING:
        wide = workloads.DecodeStep(module.model.double(), inputs[0], 0)
        for target, source in zip(wide.buffers(False), module.buffers(False), strict=True):
            target.copy_(source)
    else:
        wide = module.double()
    exact = wide(*(x.double() if x.is_floating_point() else x for x in inputs))
    ratio = (got - exact).norm() / (theirs - exact).norm()
    print(f"{name}: {ratio:.2f} times eager's error")
    assert ratio <= 2
