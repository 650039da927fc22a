"""Frozen quantised weights, in the forms that people write, held against float64."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from accuracy import MACHINES, codes, on_machine, randn
from harness import assert_same, build, report_of
from torch.export import Dim

import fxmlir

BF16 = torch.bfloat16
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def grouped(x, scales):
    return x.unflatten(1, (scales.shape[1], -1))


def interleaved(w):
    return torch.stack([w & 15, w >> 4], -1).flatten(1)


def halves_of_groups(w):
    w = w.unflatten(1, (-1, 16))
    return torch.cat([w & 15, w >> 4], -1).flatten(1)


def scaled(values, m):
    return (grouped(values.to(m.scales.dtype), m.scales) * m.scales).flatten(1)


def in_int32(m):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    fields = (m.codes[..., None] >> shifts & 15).flatten(1)
    return ((grouped(fields, m.scales) - (m.zeros & 15)).to(m.scales.dtype) * m.scales).flatten(1)


def with_minimum(m):
    values = grouped(interleaved(m.codes), m.scales).to(m.scales.dtype)
    return (values * m.scales - m.zeros.to(values.dtype) / 256).flatten(1)


def mxfp4(m):
    values = grouped(m.table[interleaved(m.codes).long()], m.scales)
    return torch.ldexp(values, m.zeros.int() - 127).flatten(1)


# For each: the codes in one element, that element, and how the weight is made of them.
FORMATS = {
    "int8": (1, torch.int8, lambda m: m.codes.to(m.scales.dtype) * m.scales[:, 0]),
    "int8 in groups": (1, torch.int8, lambda m: scaled(m.codes, m)),
    "int4 in bytes": (1, None, lambda m: scaled(m.codes, m)),
    "interleaved": (2, torch.uint8, lambda m: scaled(interleaved(m.codes).to(torch.int8) - 8, m)),
    "halves": (2, torch.uint8, lambda m: scaled(halves_of_groups(m.codes).float() - 8, m)),
    "signed halves of rows": (
        2,
        torch.int8,
        lambda m: scaled(torch.cat([m.codes << 4 >> 4, m.codes >> 4], 1), m),
    ),
    "int32 with zero points": (8, torch.int32, in_int32),
    "with a minimum": (2, torch.uint8, with_minimum),
    "fp8": (1, torch.float8_e4m3fn, lambda m: scaled(m.codes, m)),
    "mxfp4": (2, torch.uint8, mxfp4),
    "a table": (2, torch.uint8, lambda m: scaled(m.table[halves_of_groups(m.codes).long()], m)),
}


class Layer(torch.nn.Module):
    def __init__(self, name, columns, depth=192, dtype=BF16):
        super().__init__()
        per_element, held_as, self.unpack = FORMATS[name]
        shape = columns, depth // per_element
        if held_as is None:
            held = codes(*shape, low=-8, high=8)
        else:
            held = randn(*shape, dtype=held_as) if name == "fp8" else codes(*shape, dtype=held_as)
        self.register_buffer("codes", held)
        self.register_buffer("scales", randn(columns, depth // 32, 1, dtype=dtype) / 8)
        self.register_buffer(
            "zeros", codes(columns, depth // 32, 1, dtype=torch.uint8, low=118, high=126)
        )
        self.register_buffer("table", torch.tensor(E2M1 + [-x for x in E2M1], dtype=dtype))

    def forward(self, x):
        return F.linear(x, self.unpack(self))


def in_float64(model):
    """Bytes of fp8 are left as they are."""
    wide = copy.deepcopy(model)
    for module in wide.modules():
        for name, x in module.named_buffers(recurse=False):
            if x.is_floating_point() and x.element_size() > 1:
                setattr(module, name, x.double())
    return wide


def assert_as_accurate(fast, model, x):
    truth = in_float64(model)(x.double())
    ours, eagers = ((y.double() - truth).norm() for y in (fast(x), model(x)))
    assert ours <= 2 * eagers, (ours, eagers)


def held_bytes(module):
    return sum(x.nbytes for x in module.state_dict().values())


def schedule_in(folder):
    return next(folder.rglob("*-schedule.mlir")).read_text()


@pytest.mark.parametrize("name", FORMATS)
@torch.no_grad()
def test_each_format_is_one_pass_over_panels_for_any_rows(name, tmp_path):
    layer = Layer(name, 80)
    x = randn(50, 192, dtype=BF16)
    shapes = ({0: Dim("rows")},)
    fast = build(layer, (x,), kernels=1, freeze=True, dynamic_shapes=shapes, dump_dir=tmp_path)
    assert_as_accurate(fast, layer, x)
    assert torch.equal(fast(x[:1].clone()), fast(x)[:1])
    packed = layer.codes.nbytes // (2 if name == "int4 in bytes" else 1)
    assert packed <= report_of(fast).packed_bytes <= held_bytes(fast) <= held_bytes(layer) * 1.1
    schedule = schedule_in(tmp_path)
    assert ('"dot-i16"' in schedule) == (name != "fp8")
    assert "kernel.nest" not in schedule
    assert re.search(r'"kernel.dot"\((%[\w.]+, ){3}', schedule), (
        "a group's scale multiplies its sum"
    )
    assert "gather" not in next(tmp_path.rglob("*.ll")).read_text()


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize("machine", MACHINES)
@torch.no_grad()
def test_each_format_on_each_machine(name, dtype, machine):
    layer = Layer(name, 75, 1056, dtype)
    x = randn(101, 1056, dtype=dtype)
    with on_machine(machine):
        fast = build(layer, (x,), kernels=1, freeze=True, dynamic_shapes=({0: Dim("rows")},))
        assert_as_accurate(fast, layer, x)
        for rows in (1, 3):
            assert torch.equal(fast(x[:rows].clone()), fast(x)[:rows])


@torch.no_grad()
def test_activations_of_any_size_keep_their_digits_and_no_nan_is_lost():
    layer = Layer("int4 in bytes", 32)
    x = randn(8, 192, dtype=BF16)
    x[0] *= 1e30
    x[1] *= 1e-25
    x[2, :64] = 0
    x[3, 5] = 3000
    x[4] = 0
    x[5, 100] = math.nan
    x[6, 7] = -math.inf
    fast = build(layer, (x,), kernels=1, freeze=True)
    got = fast(x)
    truth = in_float64(layer)(x.double())
    for row in (0, 1, 2, 3, 7):
        assert (got[row] - truth[row]).norm() <= 2**-8 * truth[row].norm()
    assert not got[4].any()
    assert got[5:7].isnan().all()


@torch.no_grad()
def test_a_weight_of_zero_gives_exactly_zero():
    layer = Layer("int8", 32)
    layer.codes[3] = 0
    x = randn(2, 192, dtype=BF16) * 1000
    assert not build(layer, (x,), kernels=1, freeze=True)(x)[:, 3].any()


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@torch.no_grad()
def test_each_entry_of_a_table_is_exact(dtype):
    layer = Layer("a table", 32, 32, dtype)
    layer.table.copy_(torch.linspace(-1, 0.9, 16).mul(2048).round() / 2048)
    layer.scales.fill_(4)
    x = torch.eye(32, dtype=dtype)
    assert torch.equal(build(layer, (x,), kernels=1, freeze=True)(x), layer(x))


class Siblings(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x):
        return torch.cat([layer(x).tanh() for layer in self.layers], -1)


@pytest.mark.parametrize("name", ["int8", "interleaved", "int32 with zero points"])
@torch.no_grad()
def test_layers_of_one_input_are_merged_without_being_unpacked(name, tmp_path):
    model = Siblings(Layer(name, columns) for columns in (48, 16, 32))
    x = randn(3, 192, dtype=BF16) / 100
    fast = build(model, (x,), freeze=True, dump_dir=tmp_path)
    assert_as_accurate(fast, model, x)
    assert next(tmp_path.rglob("*-fuse.mlir")).read_text().count('"fx.contract"') == 1
    assert held_bytes(fast) <= held_bytes(model)


def with_torchao(name, model):
    q = pytest.importorskip("torchao.quantization")
    if name == "nf4":
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight = torch.nn.Parameter(q.to_nf4(layer.weight.data, 64, 16), False)
        return model
    in_groups = torch.int4, q.PerGroup(32)
    configs = {
        "int8": q.Int8WeightOnlyConfig,
        "fp8": q.Float8WeightOnlyConfig,
        "int4": lambda: q.IntxWeightOnlyConfig(*in_groups),
        "asymmetric": lambda: q.IntxWeightOnlyConfig(
            *in_groups, mapping_type=q.MappingType.ASYMMETRIC
        ),
    }
    q.quantize_(model, configs[name]())
    return model


@pytest.mark.parametrize(
    ("name", "bits"), [("int8", 8), ("fp8", 8), ("int4", 4), ("asymmetric", 4), ("nf4", 4)]
)
@torch.no_grad()
def test_torchaos_weights(name, bits, tmp_path):
    layers = (torch.nn.Linear(256, columns, bias=False) for columns in (64, 32))
    model = with_torchao(name, Siblings(layers).bfloat16().requires_grad_(False))
    x = randn(3, 256, dtype=BF16)
    fast = build(model, (x,), freeze=True, dump_dir=tmp_path)
    assert_same(fast(x), model(x), atol=0.02, rtol=0)
    weights = 96 * 256
    assert weights * bits / 8 <= report_of(fast).packed_bytes <= weights * (bits + 0.8) / 8
    assert "gather" not in "".join(path.read_text() for path in tmp_path.rglob("*.ll"))
    fxmlir.save(fast, tmp_path / "model.pt2")
    assert torch.equal(fxmlir.load(tmp_path / "model.pt2")(x), fast(x))


class Tied(Layer):
    def forward(self, tokens):
        return super().forward(F.embedding(tokens, self.unpack(self)).tanh())


@torch.no_grad()
def test_a_tied_head_is_packed_once_and_never_widened(tmp_path):
    model = Tied("int4 in bytes", 400)
    tokens = torch.tensor([0, 17, 399])
    fast = build(model, (tokens,), freeze=True, dump_dir=tmp_path)
    assert_same(fast(tokens), model(tokens), atol=0.1, rtol=0.02)
    assert held_bytes(fast) == held_bytes(model) - model.codes.nbytes // 2
    stored = re.findall(r'"fx.materialize".*-> tensor<(\d+)x', schedule_in(tmp_path))
    assert set(stored) == {"3"}


@torch.no_grad()
def test_torchaos_tied_head_is_packed_once():
    model = torch.nn.Sequential(torch.nn.Embedding(400, 64), torch.nn.Linear(64, 400, bias=False))
    model = with_torchao("int4", model.bfloat16().requires_grad_(False))
    model[0].weight = model[1].weight
    tokens = torch.tensor([0, 17, 399])
    fast = build(model, (tokens,), freeze=True)
    assert_same(fast(tokens), model(tokens), atol=0.02, rtol=0.02)
    assert held_bytes(fast) == 400 * 64 * 4.5 / 8


@pytest.mark.parametrize("target", ["cpu", "simulate"])
def test_each_scale_of_an_mx_format_is_exact(target):
    def scales(codes):
        return torch.pow(2.0, codes.int() - 127)

    every = torch.arange(256, dtype=torch.uint8)
    exact = torch.ldexp(torch.ones(256, dtype=torch.float64), every.int() - 127).float()
    assert torch.equal(build(scales, (every,), target)(every), exact)
