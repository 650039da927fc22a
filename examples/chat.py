"""Chats with SmolLM2 in int4, from one archive. The first run downloads it and saves `chat.pt2`."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache, TextStreamer

import fxmlir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 2048


class Chat(torch.nn.Module):  # takes any number of tokens from a position on
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.cache = StaticCache(config=model.config, max_cache_len=CONTEXT)
        model(torch.zeros(1, 1, dtype=torch.long), past_key_values=self.cache)  # allocates it
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{number}", getattr(layer, name))

    def forward(self, tokens, position):
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position)
        return self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits[0]


torch.set_grad_enabled(False)
if not Path("chat.pt2").exists():
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    example = torch.zeros(1, 8, dtype=torch.long), torch.tensor(0)
    shapes = {1: torch.export.Dim("tokens", max=CONTEXT - 1)}, None
    frozen = fxmlir.compile(Chat(model), example, dynamic_shapes=shapes, freeze=True)
    fxmlir.save(frozen, "chat.pt2")

chat = fxmlir.load("chat.pt2")
tokenizer = AutoTokenizer.from_pretrained(MODEL)
streamer = TextStreamer(tokenizer, skip_special_tokens=True)
position = 0  # the cache holds the conversation so far
for line in sys.stdin:
    turn = f"<|im_start|>user\n{line.strip()}<|im_end|>\n<|im_start|>assistant\n"
    tokens = tokenizer(f"<|im_end|>\n{turn}" if position else turn, return_tensors="pt").input_ids
    while tokens[0, -1] != tokenizer.eos_token_id:
        if position + tokens.shape[1] >= CONTEXT:
            sys.exit(f"\nThe conversation has reached {CONTEXT} tokens.")
        best = chat(tokens, torch.tensor(position)).float().topk(40)
        position += tokens.shape[1]
        tokens = best.indices.gather(1, (best.values / 0.5).softmax(-1).multinomial(1))
        streamer.put(tokens)
    streamer.end()
