"""Tiny random models in the forms in which checkpoints are published, and the checks that they share."""

import functools
import json
import shutil
import statistics

import pytest
import torch
import transformers
from reference import Reference, error, read_rows
from safetensors.torch import load_file, save_file
from test_export import (
    load,
    logits_of,
    text_file,
)
from tiny_models import config_of, randomise

WHOLE = transformers.AutoModelForImageTextToText
TOWER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=24, num_heads=2, out_hidden_size=64,
                  num_position_embeddings=16, patch_size=2)  # fmt: skip
GEMMA_TOWER = TOWER | dict(
    num_key_value_heads=2, head_dim=8, position_embedding_size=8, use_clipped_linears=True
)
GEMMA_AUDIO = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=16)
# For each of the tiny models, what is around it.
WRAPPERS = {
    "qwen3_5": dict(model_type="qwen3_5", vision_config=QWEN_TOWER),
    "qwen3_5_moe": dict(model_type="qwen3_5_moe", vision_config=QWEN_TOWER),
    "gemma4-shared": dict(model_type="gemma4", vision_config=GEMMA_TOWER, audio_config=GEMMA_AUDIO),
    "gemma4-experts": dict(model_type="gemma4", vision_config=GEMMA_TOWER),
    "gemma4_unified": dict(
        model_type="gemma4_unified",
        vision_config=dict(patch_size=2, mm_embed_dim=16, mm_posemb_size=8, output_proj_dims=16),
        audio_config=dict(audio_embed_dim=16),
    ),
    "ministral3": dict(model_type="mistral3", image_token_index=9999, tie_word_embeddings=False,
                       vision_config=TOWER | dict(model_type="pixtral", head_dim=8, image_size=28)),
}  # fmt: skip
WITH_EXPERTS = ["qwen3_moe", "granitemoe", "gpt_oss", "qwen3_5_moe", "gemma4-experts"]
TRAINING = ["--steps", 2, "--warmup", 0, "--lr", 3e-3, "--rank", 4, "--valid", 0, "--device", "cpu"]


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def add_unused_tensors(tensors):
    """Qwen3.5's layer for a second token, and the keys and values of Gemma 4's layers that share others'."""
    for name in list(tensors):
        if any("linear_attn" in each for each in tensors) and ".layers.2." in name:
            tensors["mtp.layers.0." + name.split(".layers.2.")[1]] = tensors[name]
            tensors["mtp.fc.weight"] = torch.ones(64, 128)
        elif "language_model.layers.0.self_attn.k_" in name and any("per_layer" in each for each in tensors):
            tensors[name.replace("layers.0", "layers.2")] = tensors[name]


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    @functools.cache
    def make(name, wide=False):
        folder, (text, tokenizer) = tmp_path_factory.mktemp(name), config_of(name, wide, {})
        del text["architectures"]
        if name.startswith("gemma4"):  # which stands in for other media in per-layer inputs
            text["pad_token_id"] = 0
        (folder / "config.json").write_text(json.dumps(WRAPPERS[name] | dict(text_config=text)))
        model = WHOLE.from_config(transformers.AutoConfig.from_pretrained(folder))
        randomise(model)
        model.bfloat16().save_pretrained(folder, save_original_format=name != "qwen3_5_moe")  # stacked
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(tokenizer / file, folder / file)
        return edit_tensors(folder, add_unused_tensors)

    return make


@pytest.fixture
def compare(probe, tmp_path):
    """Checks a training step on `model` against PEFT's on `twin`, and returns the logits."""

    def check(model, twin, adapter, bound=1e-4, **loading):
        probe(model, adapter, text_file(tmp_path), tmp_path / "probe", "cpu")
        ours = load_file(tmp_path / "probe")
        reference = Reference(twin, adapter, attn_implementation="eager", **loading)
        theirs = reference.probe(read_rows(twin, text_file(tmp_path)))
        theirs = {name.replace("language_model.", ""): each for name, each in theirs.items()}
        assert ours.keys() == theirs.keys()
        errors = {name: error(ours[name], theirs[name]) for name in ours}
        assert {name: value for name, value in errors.items() if not value <= bound} == {}
        return theirs["logits"]

    return check


@pytest.fixture
def check_tuning(temper, compare, export, tmp_path):
    """Trains on `model`. To PEFT on `twin` the adapter must mean the same, and so must the merged export."""

    def check(model, twin, *flags, **loading):
        run = tmp_path / "run"
        temper("train", model, text_file(tmp_path), "-o", run, *TRAINING, *flags)
        logits = compare(twin if flags else model, twin, run, **loading)
        merged = export(run, "merged", "--type", "f32", *flags)
        [(ids, _)] = read_rows(twin, text_file(tmp_path))
        assert error(logits_of(load(merged), ids[:-1]), logits) < 1e-4
        assert (
            error(logits_of(load(merged), ids[:-1]), logits_of(load_base(twin, **loading), ids[:-1])) > 0.01
        )
        return run

    return check


def load_base(folder, auto=transformers.AutoModelForCausalLM):
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def check_roughly(llama_cpp, file, model, ids):
    """llama.cpp rounds activations to 8 bits, which sends some tokens to other experts: the median counts."""
    wanted, errors = logits_of(model, ids).log_softmax(-1), []
    with llama_cpp.serve(file, "--check-tensors", context=256) as server:
        for length in range(2, len(ids), 4):
            # It cannot send part of a character, so it must choose "a". Its report is of the raw logits.
            answer = server.complete(ids[:length], 1, n_probs=5, logit_bias=[["a", 100]])
            top = answer["completion_probabilities"][0]["top_logprobs"]
            errors.append(max(abs(each["logprob"] - wanted[length - 1, each["id"]].item()) for each in top))
    assert statistics.median(errors) < 0.5  # the logits' standard deviation is 2
