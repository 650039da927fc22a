"""Saves a frozen decoding step of SmolLM2, loads it, and generates eager's tokens with it.

Needs `transformers`, and downloads the model (270 MB) from the Hugging Face hub.
"""

import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import fxmlir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, NEW_TOKENS = 256, 64


class Step(torch.nn.Module):
    """Takes a token and its position, and gives the next. The cache is in its buffers."""

    def __init__(self, model):
        super().__init__()
        self.model, self.cache = model, StaticCache(config=model.config, max_cache_len=CONTEXT)
        model(torch.zeros(1, 1, dtype=torch.long), past_key_values=self.cache)  # allocates it
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{number}", getattr(layer, name))

    def forward(self, token, position):
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position)
        return self.model(token, past_key_values=self.cache).logits.argmax(-1)


def generate(step, prompt, count):
    tokens = list(prompt.split(1, dim=1))
    for position in range(len(tokens) + count - 1):
        following = step(tokens[position], torch.tensor(position))
        if position + 1 == len(tokens):
            tokens.append(following)
    return torch.cat(tokens, dim=1)


@torch.no_grad()
def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = tokenizer("A compiler is a program that", return_tensors="pt").input_ids
    eager = Step(model)

    with tempfile.TemporaryDirectory() as folder:
        example = prompt[:, :1].clone(), torch.tensor(0)
        fxmlir.save(fxmlir.compile(eager, example, freeze=True), Path(folder) / "step.pt2")
        loaded = fxmlir.load(Path(folder) / "step.pt2", warm=True)

    found = {}
    for name, step in (("eager", eager), ("fxmlir", loaded)):
        generate(step, prompt, 1)
        start = time.perf_counter()
        found[name] = generate(step, prompt, NEW_TOKENS)
        speed = (found[name].shape[1] - 1) / (time.perf_counter() - start)
        print(f"{name}: {speed:.1f} tokens a second")
    print(tokenizer.decode(found["fxmlir"][0]))
    assert torch.equal(found["fxmlir"], found["eager"])
    print("the same tokens as eager")


if __name__ == "__main__":
    main()
