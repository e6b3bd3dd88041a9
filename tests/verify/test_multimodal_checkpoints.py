"""Multimodal checkpoints, of which Temper tunes the text model."""

import json
import shutil
import subprocess

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from published import TRAINING, WHOLE, WRAPPERS, check_tuning, compare, edit_config, load_base, wrapped  # noqa: F401
from reference import make_adapter
from safetensors.torch import load_file
from test_export import export, text_file, tuned  # noqa: F401
from test_quantized import NF4
from tiny_models import lora_targets

# ruff: noqa: F811
# PEFT only warns of a key that it does not find.
pytestmark = pytest.mark.filterwarnings("error:.*missing adapter keys")


@pytest.mark.parametrize("name", WRAPPERS)
def test_adapters_of_a_multimodal_model_go_both_ways(name, wrapped, compare, check_tuning, tmp_path):
    model = wrapped(name)
    targets = lora_targets(name) | dict(target_modules=r".*language_model.*_(proj|qkv|z|a|b)")
    make_adapter(model, tmp_path / "theirs", std=0.05, auto=WHOLE, **targets)
    compare(model, model, tmp_path / "theirs", auto=WHOLE)
    run = check_tuning(model, model, auto=WHOLE)
    assert all(".language_model." in key for key in load_file(run / "adapter_model.safetensors"))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_an_adapter_for_only_the_text_model_fits_the_whole(name, wrapped, compare, tmp_path):
    """AutoModelForCausalLM leaves out Qwen3.5's tower, and its modules then have shorter paths."""
    make_adapter(wrapped(name), tmp_path / "theirs", std=0.05, **lora_targets(name))
    compare(wrapped(name), wrapped(name), tmp_path / "theirs")


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-shared", "ministral3"])
def test_a_multimodal_models_embeddings_train(name, wrapped, temper, compare, tmp_path):
    temper(
        "train", wrapped(name), text_file(tmp_path), "-o", tmp_path / "run", *TRAINING, "--train-embeddings"
    )
    compare(wrapped(name), wrapped(name), tmp_path / "run", auto=WHOLE)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4-shared", "gemma4-experts", "ministral3"])
def test_a_multimodal_model_that_bitsandbytes_has_quantised(name, wrapped, compare, tmp_path):
    twin, folder = (
        shutil.copytree(wrapped(name), tmp_path / "twin"),
        shutil.copytree(wrapped(name), tmp_path / "nf4"),
    )
    settings = transformers.BitsAndBytesConfig(**NF4)
    model = WHOLE.from_pretrained(twin, dtype=torch.float32, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder)
    decoded = load_base(twin, WHOLE)
    for path, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            values = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            decoded.get_submodule(path).weight.data = values
    decoded.save_pretrained(twin)
    targets = lora_targets(name) | dict(target_modules=r".*language_model.*_proj")
    make_adapter(twin, tmp_path / "adapter", std=0.05, auto=WHOLE, **targets)
    compare(folder, twin, tmp_path / "adapter", auto=WHOLE)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "attn_output_gate", False),
        ("gemma4_unified", "use_bidirectional_attention", "all"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(name, key, value, wrapped, temper, tmp_path):
    model = shutil.copytree(wrapped(name), tmp_path / "model")
    edit_config(
        model, text_config=json.loads((model / "config.json").read_text())["text_config"] | {key: value}
    )
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        temper("eval", model, text_file(tmp_path), "--device", "cpu")
    assert key in refusal.value.stderr


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_peft_fails_on_the_wrong_class(name, tuned, wrapped, temper, tmp_path):
    """It would otherwise warn, and leave the model as it was."""
    for base, wrong in [(wrapped(name), {}), (tuned(name) / "model", dict(auto=WHOLE))]:
        temper("train", base, text_file(tmp_path), "-o", tmp_path / "run", *TRAINING, "--overwrite")
        with pytest.raises(ValueError, match="excluded|No modules were targeted"):
            peft.PeftModel.from_pretrained(load_base(wrapped(name), **wrong), tmp_path / "run")
