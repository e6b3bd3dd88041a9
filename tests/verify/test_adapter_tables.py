"""Adapters with their own embeddings, trained on from and merged, against PEFT."""

import peft
import pytest
import torch
import transformers
from conftest import BUILD
from peft_adapters import CASES, load_base, save_adapter
from reference import error
from tiny_models import make_tiny_model

ROWS = BUILD.parent / "tests" / "fixtures" / "tiny_llama" / "rows.jsonl"


@pytest.mark.parametrize("name", ["grown", "grown_tied", "grown_trained_head", "rows_tied"])
@torch.no_grad()
def test_training_on_and_merging(temper, tmp_path, name):
    base, adapter, run = tmp_path / "base", tmp_path / "adapter", tmp_path / "run"
    make_tiny_model("llama", base, tie_word_embeddings=CASES[name][0])
    tuned = save_adapter(name, base, adapter)
    ids = torch.tensor([[1, 2, tuned.get_input_embeddings().weight.shape[0] - 1, 5]])

    def expect_merged_like(source, model):
        merged = tmp_path / f"merged_{source.name}"
        temper("export", source, "-o", merged, "--format", "merged", "--type", "f32", "--no-check")
        logits = transformers.AutoModelForCausalLM.from_pretrained(merged)(input_ids=ids).logits
        assert error(logits, model(input_ids=ids).logits) < 0.01

    expect_merged_like(adapter, tuned)
    more = ["--train-embeddings"] if name.startswith("rows") else []
    temper("train", adapter, ROWS, "-o", run, "--steps", 2, "--lr", 0.02, "--valid", 0, *more)
    again = peft.PeftModel.from_pretrained(load_base(name, base), run)
    assert error(again(input_ids=ids).logits, tuned(input_ids=ids).logits) > 0.05
    expect_merged_like(run, again)
