"""Hugging Face `generate` with a static cache, through `torch.compile`. Downloads SmolLM2-135M."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
prompt = tokenizer("A compiler is a program that", return_tensors="pt")
settings = {"max_new_tokens": 32, "do_sample": False, "cache_implementation": "static"}
expected = model.generate(**prompt, **settings, disable_compile=True)

model.forward = torch.compile(
    model.forward, backend="fxmlir", fullgraph=True, options={"strict": True}
)
tokens = model.generate(**prompt, **settings, disable_compile=True)

print(tokenizer.decode(tokens[0]))
assert torch.equal(tokens, expected)
print("the same tokens as eager")
