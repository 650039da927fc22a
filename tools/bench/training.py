"""The training benchmark: a forward pass, a backward pass and a step of AdamW, all compiled."""

import copy
import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from fxmlir.tools.bench import serving, timing, workloads, zoo
from fxmlir.tools.bench.results import Comparison

_CONTENDERS: dict[str, dict[str, Any] | None] = {
    "default": {"backend": "fxmlir"},
    "fused": {"backend": "fxmlir", "options": {"products": "fused"}},
    "Inductor": {"backend": "inductor"},
    "eager": None,
}
_OURS = ("default", "fused")
_LORA_RANK = 8


@dataclass(frozen=True)
class Task:
    model: torch.nn.Module
    inputs: Sequence[torch.Tensor]
    loss: Callable[..., torch.Tensor]  # of the model and its inputs
    autocast: torch.dtype | None = None


class LoRA(torch.nn.Module):
    def __init__(self, base: torch.nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, _LORA_RANK, bias=False)
        self.up = torch.nn.Linear(_LORA_RANK, base.out_features, bias=False)
        torch.nn.init.normal_(self.up.weight, std=0.01)  # as after some training

    def forward(self, x: torch.Tensor) -> Any:
        return self.base(x) + 2 * self.up(self.down(x))


def _loss_of_zoo(model: torch.nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
    result = model(*inputs)
    if inputs[0].is_floating_point():
        return F.mse_loss(result, torch.ones_like(result))
    return F.cross_entropy(result.flatten(0, 1), inputs[0].roll(-1, 1).flatten())


def _of_zoo(name: str) -> Task:
    model, inputs = zoo.MODELS[name]()
    return Task(model.requires_grad_(), inputs, _loss_of_zoo)


def _smollm2_lora() -> Task:
    """Adapters on the queries and values of SmolLM2-135M, and two sequences of 256 tokens."""
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(workloads.SMOLLM2, dtype=torch.float32).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = LoRA(layer.self_attn.q_proj)
        layer.self_attn.v_proj = LoRA(layer.self_attn.v_proj)

    def loss(model: Any, tokens: torch.Tensor) -> Any:
        return model(tokens, labels=tokens, use_cache=False).loss

    return Task(model, [torch.randint(1000, 20_000, (2, 256))], loss, torch.bfloat16)


def _vit_small() -> Task:
    """ViT-S/16 with random weights, and four images of 224 by 224."""
    config = transformers.ViTConfig(
        hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=1000
    )
    inputs = torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))

    def loss(model: Any, pixels: torch.Tensor, labels: torch.Tensor) -> Any:
        return model(pixels, labels=labels).loss

    return Task(transformers.ViTForImageClassification(config), inputs, loss)


TASKS: dict[str, Callable[[], Task]] = {
    **{name: functools.partial(_of_zoo, name) for name in zoo.MODELS},
    "smollm2_lora": _smollm2_lora,
    "vit_small": _vit_small,
}
USUAL = ("llama_sdpa", "resnet", "smollm2_lora", "vit_small")


class Trainer:
    """Has its own copy of the weights that are trained."""

    def __init__(self, task: Task, compiling: dict[str, Any] | None) -> None:
        fixed = {id(x): x for x in task.model.parameters() if not x.requires_grad}
        self.task = task
        self.model = copy.deepcopy(task.model, fixed).train()
        self.weights = [x for x in self.model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-5)
        self.loss = task.loss
        self.update: Callable[[], Any] = self.optimizer.step
        if compiling is not None:
            self.loss = torch.compile(self.loss, dynamic=False, **compiling)
            self.update = torch.compile(self.update, dynamic=False, **compiling)

    def backward(self) -> torch.Tensor:
        task = self.task
        device = task.inputs[0].device.type
        with torch.autocast(device, task.autocast, enabled=task.autocast is not None):
            loss = self.loss(self.model, *task.inputs)
        torch.autograd.backward(loss)
        return loss.detach()

    def gradient(self) -> torch.Tensor:
        """Of all the weights, as one vector."""
        torch.manual_seed(0)
        self.backward()
        found = torch.cat([x.grad.flatten() for x in self.weights if x.grad is not None])
        self.optimizer.zero_grad()
        return found.double()

    def step(self) -> torch.Tensor:
        loss = self.backward()
        self.update()
        self.optimizer.zero_grad()
        if loss.is_cuda:
            torch.cuda.synchronize()
        return loss


def _gradient_errors(task: Task, trainers: dict[str, Trainer]) -> dict[str, float]:
    """Each one's distance from float64's gradient."""
    inputs = [x.double() if x.is_floating_point() else x for x in task.inputs]
    truth = Trainer(Task(copy.deepcopy(task.model).double(), inputs, task.loss), None).gradient()
    return {label: (each.gradient() - truth).norm().item() for label, each in trainers.items()}


def measure(name: str, device: str, rounds: int) -> Comparison:
    """Afterwards, this process gives freed blocks back at once, which makes it slower."""
    torch.manual_seed(0)
    made = TASKS[name]()
    task = Task(
        made.model.to(device), [x.to(device) for x in made.inputs], made.loss, made.autocast
    )
    trainers = {label: Trainer(task, compiling) for label, compiling in _CONTENDERS.items()}
    steps = {label: trainer.step for label, trainer in trainers.items()}
    with timing.without_tf32():
        errors = _gradient_errors(task, trainers)
        losses = {label: [step() for _ in range(2)] for label, step in steps.items()}
    limit = torch.finfo(task.autocast).eps if task.autocast else 1e-3
    for label, found in losses.items():
        timing.require_agreement(f"{label} on {name}", found, losses["eager"], limit)

    seconds = timing.race(steps, rounds, turn=0.1)
    figures = {"Inductor, ms": seconds["Inductor"] * 1e3}
    figures |= {f"{x} vs Inductor": seconds["Inductor"] / seconds[x] for x in (*_OURS, "eager")}
    figures |= {f"{x}, error over eager's": errors[x] / errors["eager"] for x in _OURS}
    if device == "cpu":
        ctypes.CDLL(None).mallopt(serving.M_MMAP_THRESHOLD, 1 << 14)
        figures |= {f"{x}, peak MiB": serving.peak_megabytes(step) for x, step in steps.items()}
    return Comparison(name, figures)
