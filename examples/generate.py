"""Hugging Face `generate` with a static cache, through `torch.compile`. Downloads SmolLM2-135M."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
prompt = tokenizer("A compiler is a program that", return_tensors="pt")
settings = {"do_sample": False, "cache_implementation": "static", "disable_compile": True}
settings |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}


def generate(name):
    model.generate(**prompt, **settings)  # the first call compiles
    start = time.perf_counter()
    tokens = model.generate(**prompt, **settings)
    print(f"{name}: {NEW_TOKENS / (time.perf_counter() - start):.1f} tokens a second")
    return tokens


expected = generate("eager")
options = {"freeze": True, "strict": True}
model.forward = torch.compile(model.forward, backend="fxmlir", fullgraph=True, options=options)
tokens = generate("fxmlir")

print(tokenizer.decode(tokens[0]))
assert torch.equal(tokens, expected)
print("the same tokens as eager")
