"""Quantised checkpoints of models with experts: NF4, MXFP4, FP8 and MLX's folders."""

import json
import shutil

import bitsandbytes as bnb
import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import pytest
import torch
from llama_cpp_tools import llama_cpp  # noqa: F401
from published import (  # noqa: F401
    TRAINING,
    WHOLE,
    WITH_EXPERTS,
    WRAPPERS,
    check_roughly,
    check_tuning,
    compare,
    edit_config,
    edit_tensors,
    wrapped,
)
from reference import error, make_adapter, read_rows
from test_export import (  # noqa: F401
    AS_LLAMA_CPP_HAS_THEM,
    export,
    load,
    logits_of,
    make_model,
    our_logits,
    text_file,
    tuned,
)
from test_weight_types import types_in
from tiny_models import config_of, lora_targets
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# ruff: noqa: F811
# PEFT only warns of a key that it does not find.
pytestmark = pytest.mark.filterwarnings("error:.*missing adapter keys")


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
