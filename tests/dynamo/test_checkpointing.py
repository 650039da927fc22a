"""Random draws inside checkpointed layers."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from profiling import reports
from torch._functorch import partitioners
from torch.utils.checkpoint import checkpoint

SWEEP = pytest.mark.sweep


def two_layers(draw):
    def layer(x, w):
        return draw(x @ w).tanh()

    def function(x, w):
        for _ in range(2):
            x = checkpoint(layer, x, w, use_reentrant=False)
        return x

    return function


def step(function, x, w):
    """The result, the gradients, and the generator's state after each pass."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    w = torch.nn.Parameter(w.clone())
    y = function(x, w)
    state = torch.get_rng_state()
    return y, torch.autograd.grad(y.square().sum(), (x, w)), state, torch.get_rng_state()


def compiled(function, dynamic=False, **options):
    torch.compiler.reset()
    options = {"strict": True, **options}
    return torch.compile(
        function, backend="fxmlir", fullgraph=True, dynamic=dynamic, options=options
    )


def inputs(*shape, dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=dtype), torch.randn(shape[-1], shape[-1], dtype=dtype) / 8


def like_eager(function, *given, **options):
    """The reports of its forward and backward graphs."""
    with reports() as found:
        actual = step(compiled(function, **options), *given)
    torch.testing.assert_close(actual, step(function, *given))
    assert len(found) == 2 and all(report.calls for report in found)
    return found


def saved_by(function, x, w):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(x, w.clone().requires_grad_())
    return saved


def attention(x, p):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=p, scale=0.25)
    return mixed.transpose(1, 2).flatten(2)


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "transposed": lambda x: F.dropout(x.mT, 0.3).mT,
    "in_place": lambda x: F.dropout(x, 0.3, inplace=True),
    "channels": lambda x: F.dropout1d(x, 0.3),
    "alpha": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.6)),
    "compared": lambda x: x * (torch.rand_like(x) > 0.3),
    "drop_path": lambda x: x * (0.8 + torch.rand(x.shape[0], 1, 1)).floor(),
    "attention": lambda x: attention(x, 0.3),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "dropout" else SWEEP) for name in DRAWS]
)
@pytest.mark.parametrize("shape", [(3, 13, 44), pytest.param((2, 16, 64), marks=SWEEP)], ids=str)
def test_a_draw_is_eagers_and_needs_no_python(name, shape):
    forward, backward = like_eager(two_layers(DRAWS[name]), *inputs(*shape))
    assert forward.host_steps == backward.host_steps == ()
    assert not [entry for entry in backward.native if "random" in entry.reason]


@SWEEP
@pytest.mark.parametrize("target", ["cpu", "simulate"])
@pytest.mark.parametrize("name", ["dropout", "channels", "attention"])
def test_dynamic_sizes(name, target):
    function = two_layers(DRAWS[name])
    fast = compiled(function, dynamic=True, target=target)
    with reports() as found:
        for shape in ((3, 13, 20), (5, 9, 20)):
            given = inputs(*shape)
            torch.testing.assert_close(step(fast, *given), step(function, *given))
    assert [report.host_steps for report in found] == [(), ()]


def test_a_mask_is_saved_as_bits():
    def function(x, w):
        return checkpoint(lambda x: F.dropout(x @ w, 0.3).tanh(), x, use_reentrant=False)

    x, w = inputs(40, 64)
    saved = sorted(t.nbytes for t in saved_by(compiled(function), x, w))
    assert saved == [x.numel() // 8, x.nbytes, w.nbytes]


@SWEEP
def test_fast_numerics_save_only_seeds():
    x, w = inputs(40, 64)
    fast = compiled(two_layers(DRAWS["dropout"]), numerics="fast")
    with reports() as found:
        saved = saved_by(fast, x, w)
        step(fast, x, w)
    assert [t.nbytes for t in saved if not t.is_floating_point()] in ([16, 16], [32])
    assert all(report.host_steps == () for report in found)
    assert {entry.op for entry in found[-1].native} <= {"aten.mm.default", "aten.addmm.default"}


def test_a_large_draw_of_numbers_is_replayed_and_says_what_to_do():
    def function(x, w):
        noisy = lambda x: (x * torch.randn_like(x) * w[0]).tanh()  # noqa: E731
        return checkpoint(noisy, x, use_reentrant=False)

    for report in like_eager(function, *inputs(40, 64)):
        (entry,) = report.native
        assert "rng_state" in entry.op and "outside the checkpointed function" in entry.reason


@SWEEP
def test_attention_without_dropout_is_not_replayed(monkeypatch):
    """Older releases of torch take it for a draw."""

    def is_rng_op(node):
        return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())

    monkeypatch.setattr(partitioners, "is_rng_op", is_rng_op, raising=False)
    forward, backward = like_eager(two_layers(lambda x: attention(x, 0.0)), *inputs(2, 16, 64))
    assert forward.host_steps == backward.host_steps == ()


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        down, up = torch.nn.Linear(base.in_features, 4), torch.nn.Linear(4, base.out_features)
        self.lora = torch.nn.Sequential(torch.nn.Dropout(0.1), down, up)

    def forward(self, x):
        return self.base(x) + self.lora(x)


@SWEEP
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_checkpointed_llama_with_adapters_is_one_native_call_each_way():
    """As the guide sets it up."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = Adapted(layer.self_attn.q_proj)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    ids = torch.randint(99, (2, 12))

    def gradients(function):
        torch.manual_seed(1)
        loss = function(ids, labels=ids, use_cache=False).loss
        found = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])
        return found, torch.get_rng_state()

    allowed = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    with allowed, reports() as found:
        actual = gradients(compiled(model))
    torch.testing.assert_close(actual, gradients(model))
    assert [report.host_steps for report in found] == [(), ()]
