"""A dict of modules in one archive."""

import io

import pytest
import torch
import transformers
from harness import assert_same, build, natively, report_of
from torch.export import Dim

import fxmlir

randn = torch.randn


class Chat(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(512, 512)
        self.register_buffer("memory", torch.zeros(2, 512))
        self.newest = self.memory[1]

    def write(self, x):
        self.newest.copy_(self.linear(x).sum(0))
        return x + 1

    def read(self, x):
        return (self.linear(x).sin()[:, None] + self.memory).sum(1)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_what_they_shared_is_stored_once_and_stays_shared(freeze, tmp_path):
    model, x, path = Chat(), randn(3, 512), tmp_path / "chat.pt2"
    methods = {"write/../x": model.write, "": model.read}
    modules = {key: build(f, (x,), native=None, freeze=freeze) for key, f in methods.items()}
    for _ in range(2):
        fxmlir.save(modules, path)
        assert path.stat().st_size < 1.2 * model.linear.weight.nbytes
        modules = fxmlir.load(path, warm=True)
        assert list(modules) == list(methods)
        for key, method in methods.items():
            with natively():
                assert_same(modules[key](x := randn(3, 512)), method(x), atol=1e-4, rtol=1e-4)
        largest = [max(m.state_dict().values(), key=torch.numel) for m in modules.values()]
        assert largest[0].data_ptr() == largest[1].data_ptr()
        assert largest[0].dim() == 2 + freeze
    moved = fxmlir.load(path, "meta")
    assert all(module(x.to("meta")).is_meta for module in moved.values())


@torch.no_grad()
def test_a_write_by_one_to_what_another_has_folded_is_noticed(tmp_path):
    model, x = Chat(), randn(3, 512)
    modules = {
        "write": build(model.write, (x,), native=None, freeze=True),
        "total": build(lambda x: x + model.memory.sum(0), (x,), freeze=True),
    }
    for _ in range(2):
        fxmlir.save(modules, tmp_path / "chat.pt2")
        modules = fxmlir.load(tmp_path / "chat.pt2")
        assert_same(modules["total"](x), x.clone())
    modules["write"](x)
    with pytest.raises(RuntimeError, match="memory' changed after freeze=True"):
        modules["total"](x)


def test_equal_weights_that_were_apart_stay_apart():
    first, second = (build(torch.nn.LayerNorm(8), (randn(2, 8),)) for _ in range(2))
    fxmlir.save({"first": first, "second": second, "again": first}, stream := io.BytesIO())
    loaded = fxmlir.load(io.BytesIO(stream.getvalue()))
    assert loaded["first"].weight is loaded["again"].weight
    assert loaded["first"].weight.data_ptr() != loaded["second"].weight.data_ptr()


def test_bad_dicts(tmp_path):
    fast = build(lambda x: x.sin(), (randn(2),))
    for given, problem in [
        ({}, "one key or more"),
        ({1: fast}, r"each a str; it has \[1\]"),
        ({"a": fast, "b": torch.nn.ReLU()}, "not a ReLU for 'b'"),
        ([fast], "not a list"),
    ]:
        with pytest.raises(TypeError, match=problem):
            fxmlir.save(given, tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def small_whisper():
    sizes = {"d_model": 256, "vocab_size": 6000, "max_source_positions": 24, "init_std": 0.2}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 4, f"{part}_ffn_dim": 1536}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(**sizes, **tokens, eos_token_id=2)
    return transformers.WhisperForConditionalGeneration(config), [1, 7]


def pretrained_whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return model, [50258, 50259, 50359, 50363]


@pytest.mark.parametrize(
    ("make", "freeze"),
    [
        (small_whisper, True),
        pytest.param(small_whisper, False, marks=pytest.mark.sweep),
        pytest.param(pretrained_whisper, True, marks=pytest.mark.hub),
        pytest.param(pretrained_whisper, False, marks=pytest.mark.hub),
    ],
)
@torch.no_grad()
def test_whisper_from_one_archive_gives_eagers_tokens(make, freeze, tmp_path):
    model, prompt = make()
    model.eval()

    def encode(features):
        return model.model.encoder(features).last_hidden_state

    def decode(tokens, heard):
        hidden = model.model.decoder(tokens, encoder_hidden_states=heard, use_cache=False)[0]
        return model.proj_out(hidden[:, -1])

    def greedy(encode, decode):
        heard, tokens = encode(features), torch.tensor([prompt])
        for _ in range(8):
            tokens = torch.cat([tokens, decode(tokens, heard).argmax(-1, keepdim=True)], 1)
        return tokens.tolist()

    features = randn(1, 80, 2 * model.config.max_source_positions)
    examples = torch.tensor([prompt]), encode(features)
    sizes = {1: Dim("tokens", max=64)}, None
    modules = {
        "encode": build(encode, (features,), native=None, freeze=freeze),
        "decode": build(decode, examples, native=None, freeze=freeze, dynamic_shapes=sizes),
    }
    assert not freeze or not any(report_of(module).native for module in modules.values())
    fxmlir.save(modules, path := tmp_path / "whisper.pt2")
    with natively():
        assert greedy(**fxmlir.load(path)) == greedy(encode, decode)
    ratio = path.stat().st_size / sum(weight.nbytes for weight in model.parameters())
    print(f"the file is {ratio:.3f} times the weights")
    assert ratio <= 1.05
