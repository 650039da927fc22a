"""The main job: a language model through a pipeline file, saved, loaded, and generating."""

import pytest
import torch
from harness import device_of, natively, needs_gpu, report_of
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxmlir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPELINE = """
transforms:
  fold_repeated_kv: {{}}
  share_attention_masks: {{}}
  mlir_elementwise_fusion: {{target: {target}, strict: true, cuda_graphs: true}}
"""


class LastLogits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False, logits_to_keep=1).logits[:, 0]


def greedy(model, tokens, count=12):
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens).argmax(-1, keepdim=True)], dim=1)
    return tokens


@pytest.mark.hub
@pytest.mark.parametrize("target", ["simulate", pytest.param("cuda", marks=needs_gpu)])
@torch.no_grad()
def test_smollm2_from_a_pipeline_file_to_eagers_tokens(target, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = LastLogits(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)).eval()
    prompt = tokenizer("The sky is blue because", return_tensors="pt").input_ids
    expected = greedy(model, prompt)
    model.to(device_of(target))
    prompt = prompt.to(device_of(target))

    (tmp_path / "deploy.yaml").write_text(PIPELINE.format(target=target))
    shapes = ({1: torch.export.Dim.AUTO},)
    exported = torch.export.export(model, (prompt,), dynamic_shapes=shapes)
    fused, _ = fxmlir.Pipeline.from_yaml(tmp_path / "deploy.yaml").run(exported)
    fxmlir.save(fused, tmp_path / "model.pt2")
    loaded = fxmlir.load(tmp_path / "model.pt2")

    assert len(report_of(loaded).calls) > 100
    with natively():
        assert greedy(loaded, prompt).tolist() == expected.tolist()
        for _ in range(2):  # on a GPU, a capture and a replay
            assert loaded(prompt).argmax().item() == expected[0, prompt.shape[1]]
    print(tokenizer.decode(expected[0]))
