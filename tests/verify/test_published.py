"""Checkpoints in the forms in which they are published, as tiny random models.

These are multimodal wrappers, experts in each layout and type, and MLX's folders.
"""

import functools
import json
import shutil
import statistics
import subprocess

import bitsandbytes as bnb
import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import pytest
import torch
import transformers
from gguf_files import writing
from llama_cpp_tools import llama_cpp  # noqa: F401
from reference import Reference, error, make_adapter, read_rows
from safetensors.torch import load_file, save_file
from test_export import (  # noqa: F401
    AS_LLAMA_CPP_HAS_THEM,
    check_answer,
    export,
    load,
    logits_of,
    make_model,
    our_logits,
    text_file,
    tuned,
)
from test_quantized import NF4
from test_weight_types import types_in
from tiny_models import config_of, lora_targets, randomise
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# ruff: noqa: F811
# PEFT only warns of a key that it does not find.
pytestmark = pytest.mark.filterwarnings("error:.*missing adapter keys")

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


@pytest.mark.parametrize("name", [*WITH_EXPERTS, "gemma4-shared", "lfm2"])
def test_transformers_loads_an_nf4_export(name, tuned, export):
    merged = export(tuned(name) / "model", "merged", "--type", "nf4")
    model, decoded = (
        load(merged, device_map="cpu", dtype="auto"),
        load(export(merged, "merged", "--type", "f32", name="decoded")),
    )
    for key, weight in model.named_parameters():
        if isinstance(weight, bnb.nn.Params4bit):
            weight = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        assert error(weight, decoded.get_parameter(key)) < 1e-2, key


def test_ministral_in_fp8_with_a_scale_for_each_tensor(wrapped, check_tuning, tmp_path):
    model, twin = (shutil.copytree(wrapped("ministral3"), tmp_path / name) for name in ("model", "twin"))
    decoded = {}

    def pack(tensors):
        for name in [name for name in tensors if "language_model" in name and name.endswith("_proj.weight")]:
            scale = (tensors[name].abs().max() / 440).bfloat16()
            tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
            tensors |= {name + "_scale_inv": scale, name.replace("weight", "activation_scale"): scale}
            decoded[name] = tensors[name].float() * scale.float()

    settings = dict(quant_method="fp8", weight_block_size=None, activation_scheme="static")
    edit_config(edit_tensors(model, pack), quantization_config=settings)
    check_tuning(model, edit_tensors(twin, lambda tensors: tensors.update(decoded)), auto=WHOLE)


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


@pytest.fixture
def mxfp4(tmp_path):
    """gpt-oss as it is published, and its twin of floats."""
    twin = make_model("gpt_oss", tmp_path / "twin", wide=True, **AS_LLAMA_CPP_HAS_THEM["gpt_oss"])
    model, decoded = shutil.copytree(twin, tmp_path / "model"), {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            weight = tensors.pop(name)
            experts, columns, rows = weight.shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            usual = 127 + (weight.float().std() / 3).log2().round()
            scales = (usual + torch.randint(-1, 1, blocks.shape[:-1])).to(torch.uint8)
            tensors |= {name + "_blocks": blocks, name + "_scales": scales}
            decoded[name] = convert_moe_packed_tensors(blocks, scales)

    edit_config(edit_tensors(model, pack), quantization_config=dict(quant_method="mxfp4"))
    return model, edit_tensors(twin, lambda tensors: tensors.update(decoded))


def test_gpt_oss_trains_on_its_mxfp4_experts(mxfp4, check_tuning):
    check_tuning(*mxfp4)


def test_gpt_oss_keeps_its_mxfp4_experts_in_gguf(mxfp4, temper, export, llama_cpp, tmp_path):
    (model, twin), run = mxfp4, tmp_path / "run"
    temper("train", model, text_file(tmp_path), "-o", run, *TRAINING, "--target-modules", "q_proj,o_proj")
    file = export(run, "gguf", "--type", "q8_0")
    assert {kind for name, kind in types_in(file).items() if name.endswith("_exps.weight")} == {"MXFP4"}
    reference, decoded = (
        peft.PeftModel.from_pretrained(load(twin), run),
        load(export(file, "merged", "--type", "f32")),
    )
    for ours, theirs in zip(decoded.model.layers, reference.get_decoder().layers, strict=True):
        assert all(map(torch.equal, ours.mlp.experts.parameters(), theirs.mlp.experts.parameters()))
    [(ids, _)] = read_rows(twin, text_file(tmp_path))
    check_roughly(llama_cpp, file, reference, ids[:-1])

    options = ["--raw", "-p", "When", "-n", 8, "--temperature", 0, "--json", "--device", "cpu"]
    answers = [temper("generate", each, "--adapter", run, *options).stdout for each in (model, twin)]
    assert json.loads(answers[0])["ids"] == json.loads(answers[1])["ids"]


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


@pytest.mark.parametrize("type", ["q8_0", "q4_k_m", "mxfp4_moe"])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_llama_cpp_runs_quantised_experts(name, type, tuned, export, probe, llama_cpp, tmp_path):
    folder = tuned(name, wide=True, **dict(moe_intermediate_size=256) if "qwen" in name else {})
    file = export(folder / "model", "gguf", "--adapter", folder / "adapter", "--type", type)
    kinds = {kind for name, kind in types_in(file).items() if name.endswith("up_exps.weight")}
    assert kinds == {dict(q8_0="Q8_0", q4_k_m="Q4_K", mxfp4_moe="MXFP4")[type]}
    assert {kind for name, kind in types_in(file).items() if "ffn_gate_inp" in name} == {"F32"}
    decoded = load(export(file, "merged", "--type", "f32"))
    [(ids, _)] = read_rows(folder / "model", text_file(tmp_path))
    exact = our_logits(probe, folder / "model", folder / "adapter", tmp_path)
    assert statistics.median(map(error, logits_of(decoded, ids[:-1]), exact)) < (
        0.1 if type == "q8_0" else 0.7
    )
    check_roughly(llama_cpp, file, decoded, ids[:-1])


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_an_adapter_trained_on_gguf_fits_the_original(name, tuned, wrapped, export, check_tuning):
    """Qwen3.5's file has its value heads in another order, and gpt-oss's its gates."""
    model, loading = (wrapped(name), dict(auto=WHOLE)) if name in WRAPPERS else (tuned(name) / "model", {})
    check_tuning(export(model, "gguf", "--type", "f32"), model, **loading)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_peft_fails_on_the_wrong_class(name, tuned, wrapped, temper, tmp_path):
    """It would otherwise warn, and leave the model as it was."""
    for base, wrong in [(wrapped(name), {}), (tuned(name) / "model", dict(auto=WHOLE))]:
        temper("train", base, text_file(tmp_path), "-o", tmp_path / "run", *TRAINING, "--overwrite")
        with pytest.raises(ValueError, match="excluded|No modules were targeted"):
            peft.PeftModel.from_pretrained(load_base(wrapped(name), **wrong), tmp_path / "run")


def as_llama_cpp_converts(name, keys, tensors):
    """Changes our export to what published files have. `keys` lacks the architecture's prefix."""
    if name == "qwen3_5_moe":  # a block for a second token, and on request gates and ups in one tensor
        del keys["feed_forward_length"]
        keys |= dict(block_count=4, nextn_predict_layers=1)
        for key in [key for key in tensors if "gate_exps" in key]:
            halves = [tensors.pop(key), tensors.pop(key.replace("gate", "up"))]
            tensors[key.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)
        tensors |= {key.replace("blk.2", "blk.3"): each for key, each in tensors.items() if "blk.2" in key}
        tensors["blk.3.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)
    elif name.startswith("gemma4"):
        keys["attention.sliding_window_pattern"] = list(map(bool, keys["attention.sliding_window_pattern"]))
        for key in ("feed_forward_length", "attention.head_count_kv"):
            keys[key] = keys[key][0] if len(set(keys[key])) == 1 else keys[key]
        for part in ("attn_k", "attn_k_norm", "attn_v") if name == "gemma4-shared" else ():
            tensors[f"blk.2.{part}.weight"] = tensors[f"blk.0.{part}.weight"]
    elif name == "gpt_oss":
        del (
            keys["attention.sliding_window_pattern"],
            keys["rope.scaling.yarn_truncate"],
            keys["rope.dimension_count"],
        )
    elif name == "ministral3":
        del keys["rope.scaling.attn_factor"]
        keys["rope.scaling.yarn_log_multiplier"] = 1.0
    else:
        del keys["attention.key_length"], keys["attention.value_length"]
        keys.pop("expert_feed_forward_length", None)


@pytest.mark.parametrize(
    "name", ["qwen3_5_moe", "gemma4-shared", "gemma4-experts", "gpt_oss", "ministral3", "granitemoe", "lfm2"]
)
def test_gguf_files_with_the_keys_and_tensors_of_published_ones(name, tuned, export, probe, tmp_path):
    rope = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, truncate=False)
    model = make_model(name, tmp_path / "model", **dict(rope_scaling=rope) if name == "gpt_oss" else {})
    ours = gguf.GGUFReader(export(model, "gguf", "--type", "f32", "--no-check"))
    prefix = ours.fields["general.architecture"].contents() + "."
    keys = {
        key.removeprefix(prefix): each.contents()
        for key, each in ours.fields.items()
        if key.startswith(prefix)
    }
    tensors = {each.name: each.data for each in ours.tensors}
    as_llama_cpp_converts(name, keys, tensors)
    with writing(tmp_path / "theirs.gguf", prefix[:-1]) as writer:
        for key, each in ours.fields.items():
            if key.startswith("tokenizer."):
                writer.add_key_value(key, each.contents(), *each.types)
        for key, value in keys.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(prefix + key, value, kind)
        for key, values in tensors.items():
            writer.add_tensor(key, np.array(values))
    adapter = tuned(name) / "adapter"
    theirs, wanted = (
        our_logits(probe, each, adapter, tmp_path) for each in (tmp_path / "theirs.gguf", model)
    )
    assert error(theirs, wanted) < 1e-4


def test_an_adapter_trained_on_quantised_gguf_has_its_value_heads_in_order(
    tuned, export, temper, compare, tmp_path
):
    file = export(tuned("qwen3_5", wide=True) / "model", "gguf", "--type", "q8_0")
    assert gguf.GGUFReader(file).fields["qwen35.ssm.time_step_rank"].contents() == 6
    twin, run = export(file, "merged", "--type", "f32", name="twin"), tmp_path / "run"
    temper("train", file, text_file(tmp_path), "-o", run, *TRAINING)
    # The twin has only the text model, and so the shorter paths.
    weights = run / "adapter_model.safetensors"
    save_file(
        {key.replace("language_model.", ""): each.clone() for key, each in load_file(weights).items()},
        weights,
    )
    settings = json.loads((run / "adapter_config.json").read_text())
    (run / "adapter_config.json").write_text(json.dumps(settings | dict(exclude_modules=None)))
    compare(file, twin, run)


@pytest.mark.parametrize(
    ("name", "type"), [("qwen3_moe", "nf4"), ("gpt_oss", "nf4"), ("qwen3_5_moe", "int8")]
)
def test_qlora_on_experts(name, type, tuned, export, check_tuning, temper, tmp_path):
    model = tuned(name, wide=True) / "model"
    twin = export(model, "merged", "--quantize", type, "--type", "f32", name="twin")
    exact, rounded = load(model).state_dict(), load(twin).state_dict()
    for key in exact:
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            assert error(rounded[key], exact[key]) == pytest.approx(0.09 if type == "nf4" else 0.007, rel=0.3)
        elif key.endswith(("mlp.gate.weight", "router.weight", "shared_expert_gate.weight")):
            assert torch.equal(rounded[key], exact[key])
    run = check_tuning(model, twin, "--quantize", type)
    ours, wanted = (
        json.loads(temper("eval", *each, text_file(tmp_path), "--json", "--device", "cpu").stdout)["loss"]
        for each in ([run], [twin, "--adapter", run])
    )
    assert ours == pytest.approx(wanted, rel=1e-4)


def split_experts(tensors):
    """As Transformers 4 stores them."""
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        parent, last = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for number, expert in enumerate(tensors.pop(name)):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{parent}.{number}.{part}.weight"] = weight


@pytest.mark.parametrize("stacked", [False, True], ids=["one-by-one", "stacked"])
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_fp8_experts(name, stacked, tuned, check_tuning, tmp_path):
    twin = shutil.copytree(tuned(name, wide=True) / "model", tmp_path / "twin")
    load(twin).save_pretrained(twin, save_original_format=False)
    if not stacked:
        edit_tensors(twin, split_experts)
    model, decoded = shutil.copytree(twin, tmp_path / "model"), {}

    def pack(tensors):
        for name, weight in list(tensors.items()):
            if "_proj" in name and weight.shape[-2] % 128 == weight.shape[-1] % 128 == 0:
                tiles = weight.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
                scales = tiles.abs().amax((-3, -1), keepdim=True) / 448
                codes = (tiles / scales).to(torch.float8_e4m3fn)
                tensors |= {name: codes.reshape(weight.shape), name + "_scale_inv": scales.squeeze((-3, -1))}
                decoded[name] = (codes.float() * scales).reshape(weight.shape)

    settings = dict(quant_method="fp8", weight_block_size=[128, 128], activation_scheme="dynamic")
    edit_config(edit_tensors(model, pack), quantization_config=settings)
    assert any(".experts." in name for name in decoded)
    edit_tensors(twin, lambda tensors: tensors.update(decoded))
    check_tuning(model, twin)


# What the published configurations state, and MLX cannot do without.
STATED = {
    "qwen3_moe": dict(rope_theta=200.0),
    "granitemoe": dict(rope_theta=200.0),
    "gpt_oss": dict(rope_theta=200.0) | AS_LLAMA_CPP_HAS_THEM["gpt_oss"],
    "qwen3_5_moe": dict(full_attention_interval=3),
    "lfm2": dict(block_dim=256),
}


@pytest.mark.parametrize("name", [*WITH_EXPERTS, "gemma4-shared", "lfm2", "ministral3"])
def test_an_mlx_folder_is_what_mlx_computes(name, wrapped, tuned, request, export, probe, tmp_path):
    if name == "gpt_oss":
        source = request.getfixturevalue("mxfp4")[0]
    else:
        source = wrapped(name, wide=True) if name in WRAPPERS else tuned(name, wide=True) / "model"
    source, folder = shutil.copytree(source, tmp_path / "source"), tmp_path / "mlx"
    config = json.loads((source / "config.json").read_text())
    text = config.get("text_config", config)
    text |= STATED.get(name, {})
    if name == "qwen3_moe":
        text["num_experts"] = text.pop("num_local_experts", 5)
    if name.startswith("gemma4"):
        config["vocab_size"] = text["vocab_size"]
        text |= {k: v for k, v in config_of(name, True, {})[0].items() if "global" in k}
        text.pop("per_layer_config", None)
    (source / "config.json").write_text(json.dumps(config))
    mlx_lm.convert(str(source), str(folder), quantize=True)
    model = mlx_lm.load(folder)[0]
    model.set_dtype(mx.float32)
    twin = export(folder, "merged", "--type", "f32", name="decoded")
    [(ids, _)] = read_rows(twin, text_file(tmp_path))
    theirs = torch.tensor(np.array(model(mx.array([ids[:-1]]))[0].astype(mx.float32)))
    assert error(logits_of(load(twin), ids[:-1]), theirs) < 1e-3
    make_adapter(twin, tmp_path / "nothing", std=0, **lora_targets(name))
    assert error(our_logits(probe, folder, tmp_path / "nothing", tmp_path), theirs) < 1e-3
