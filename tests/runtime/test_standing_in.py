"""A compiled submodule in the place of its original."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
import transformers
from harness import assert_same, natively, report_of
from torch import nn, randn
from torch.export import Dim

import fxmlir

pytestmark = pytest.mark.usefixtures("inference")


class Encoder(nn.Module):
    main_input_name = "x"

    def __init__(self):
        super().__init__()
        self.config = {"width": 32}
        self.layers = nn.ModuleList([nn.Linear(32, 32), nn.Dropout(0.25)])
        self.norm = nn.LayerNorm(32)
        self.shortcuts = [self.layers[0], lambda: self.norm]
        self.eval()

    @property
    def dtype(self):
        return self.layers[0].weight.dtype

    def get_norm(self):
        return self.norm

    def forward(self, x, scale=2.0, mask=None, unread=None, **kwargs):
        y = self.norm(self.layers[0](x)) * scale
        y = y if mask is None else y * mask
        y = y.relu() if kwargs.get("clip", True) else y
        return {"y": y} if kwargs.get("as_dict") else (y,)


@pytest.fixture(scope="module")
def pair():
    model = Encoder()
    with torch.no_grad():
        return model, fxmlir.compile(model, (randn(2, 32),), strict=True, freeze=True)


@pytest.mark.parametrize("way", [lambda fast: fast, copy.deepcopy])
def test_it_has_the_attributes(pair, way):
    model, fast = pair[0], way(pair[1])
    assert fast.config is model.config and fast.main_input_name == "x"
    assert (len(fast.layers), fast.layers[0].in_features, fast.layers[-1].p) == (2, 32, 0.25)
    assert fast.dtype is torch.float32
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert_same(fast.get_norm()(x := randn(2, 32)), model.norm(x))
    assert not hasattr(fast, "absent") and not hasattr(fast.layers[0], "weight")
    assert_same(fast(x=x), model(x))


def test_it_takes_calls_that_compute_the_same(pair):
    (model, fast), x = pair, randn(2, 32)
    calls = [{}, {"scale": 2.0, "mask": None}, {"clip": True, "other": 3}, {"unread": x}]
    with natively():
        for keywords in calls * 2:
            assert_same(fast(x=x, **keywords), model(x))
        assert_same(fast(x, 2.0), model(x))
    fast.recompile()
    assert_same(fast(x=x), model(x))


@pytest.mark.parametrize(
    "keywords", [{"scale": 3.0}, {"clip": False}, {"as_dict": True}, {"mask": torch.ones(32)}]
)
def test_it_refuses_the_others(pair, keywords):
    with pytest.raises(ValueError, match=f"unlike its example, this call has .*{min(keywords)}"):
        pair[1](randn(2, 32), **keywords)


def test_a_call_may_lack_what_the_example_had():
    model, x = Encoder(), randn(2, 32)
    example = {"x": x, "scale": 2.0, "clip": True, "as_dict": True}
    fast = fxmlir.compile(model, (), example, strict=True)
    assert_same(fast(x, as_dict=True)["y"], model(x)[0])
    with pytest.raises(ValueError, match="no 'as_dict'"):
        fast(x)


def test_the_original_is_let_go():
    model = Encoder()
    fast = fxmlir.compile(model, (x := randn(2, 32),), strict=True, freeze=True)
    gone, expected = [weakref.ref(model), weakref.ref(model.layers[0].weight)], model(x)
    del model
    gc.collect()
    assert [reference() for reference in gone] == [None, None]
    assert_same(fast(x, other=None), expected)


class Outer(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x):
        return self.encoder(x=x, mask=None)[0] / self.encoder.layers[0].in_features


def test_the_model_around_it_can_be_compiled_and_saved(pair):
    outer, x = Outer(pair[1]), randn(2, 32)
    expected = Outer(pair[0])(x)
    assert_same(torch.compile(outer, backend="fxmlir", fullgraph=True)(x), expected)
    assert_same(fxmlir.compile(outer, (x,), strict=True)(x), expected)
    fxmlir.save(pair[1], file := io.BytesIO())
    assert_same(fxmlir.load(io.BytesIO(file.getvalue()))(x), pair[0](x))


def seq2seq(name):
    sizes = {"d_model": 32, "vocab_size": 64, "decoder_start_token_id": 1, "pad_token_id": 0}
    if name in ("t5", "mt5"):
        sizes |= {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    else:
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 32}
        sizes |= {"bos_token_id": 1, "eos_token_id": 2, "init_std": 0.5}
    if name == "whisper":
        sizes |= {"num_mel_bins": 8, "max_source_positions": 12, "begin_suppress_tokens": None}
    config = transformers.AutoConfig.for_model(name, **sizes)
    speech = transformers.AutoModelForSpeechSeq2Seq
    auto = speech if name == "whisper" else transformers.AutoModelForSeq2SeqLM
    return auto.from_config(config).eval()


def text(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(3, 64, (rows, length)), "attention_mask": mask}


OTHERS = (pytest.param(name, marks=pytest.mark.sweep) for name in ("bart", "marian", "pegasus"))


@pytest.mark.parametrize("name", ["whisper", "t5", *OTHERS])
def test_generate(name):
    model = seq2seq(name)
    owner = model if name == "t5" else model.model
    if name == "whisper":
        example = {"args": (randn(2, 8, 24),)}
        given = {"input_features": randn(2, 8, 24), "attention_mask": torch.ones(2, 24)}
    else:
        example = {"kwargs": text(2, 5)}
        example["dynamic_shapes"] = {key: {0: Dim.AUTO, 1: Dim.AUTO} for key in example["kwargs"]}
        given = text(3, 7)

    def observe():
        tokens = model.generate(**given, min_new_tokens=4, max_new_tokens=4, num_beams=2)
        return tokens, model(**given, decoder_input_ids=tokens[:, :2].contiguous()).logits

    expected = observe()
    owner.encoder = fxmlir.compile(owner.encoder, **example, strict=True, freeze=True)
    assert report_of(owner.encoder).calls
    with natively():
        assert_same(observe(), expected, rtol=1e-3, atol=1e-3)
