"""GGUF's types and mixes against llama.cpp, FP8 checkpoints against Transformers, and MLX's against MLX."""

import json
import shutil
import subprocess

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from gguf_files import convert, dequantised_tensors
from llama_cpp_tools import llama_cpp  # noqa: F401
from reference import Reference, error, make_adapter, read_rows
from safetensors.torch import load_file, save_file
from tiny_models import TOKENIZERS, make_tiny_model

# ruff: noqa: F811
TEXT = "When the rain stopped, they walked down to the river and counted the boats. Seven birds sang."
# One for each of the first layers' projections.
RARE_TYPES = "iq4_nl iq4_xs iq3_s iq3_xxs iq2_s iq2_xs iq2_xxs iq1_m iq1_s q2_k q3_k q4_1 q5_1 mxfp4".split()
PROJECTIONS = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
MIXES = "q6_k q5_k_m q5_1 q5_0 q4_k_m q4_1 q3_k_m q2_k".split()


def make_model(folder, name="llama", **settings):
    """With a tokenizer that llama.cpp knows."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(TOKENIZERS / "smollm2")
    text = dict(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id)
    make_tiny_model(name, folder, wide=True, **text | settings)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZERS / "smollm2" / file, folder / file)
    return folder


def types_in(file):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}


@pytest.fixture
def data(tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text(json.dumps({"text": TEXT}) + "\n")
    return file


@pytest.fixture
def check_base(temper, probe, data, tmp_path):
    """Asserts that a model exports, trains and generates as its twin of f32 does in Transformers."""

    def check(model, twin):
        temper(
            "export", model, "-o", tmp_path / "decoded", "--format", "merged", "--type", "f32", "--no-check"
        )
        ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "decoded").state_dict()
        theirs = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32).state_dict()
        assert [name for name in theirs if not torch.equal(ours[name], theirs[name])] == []
        assert "quantiz" not in (tmp_path / "decoded" / "config.json").read_text()

        make_adapter(twin, tmp_path / "adapter", std=0.05, target_modules="all-linear")
        probe(model, tmp_path / "adapter", data, tmp_path / "probe", "cpu")
        step = load_file(tmp_path / "probe")
        wanted = Reference(twin, tmp_path / "adapter").probe(read_rows(twin, data))
        assert max(error(step[name], wanted[name]) for name in wanted) <= 1e-4

        run = tmp_path / "run"
        temper("train", model, data, "-o", run, "--steps", 30, "--lr", 3e-3, "--valid", 0, "--device", "cpu")
        temper("export", run, "-o", tmp_path / "tuned.gguf", "--format", "gguf", "--device", "cpu")
        for tuned in (run, tmp_path / "tuned.gguf"):
            options = [
                "--raw",
                "-p",
                "When the rain stopped",
                "--temperature",
                0,
                "-n",
                12,
                "--device",
                "cpu",
            ]
            text = json.loads(temper("generate", tuned, *options, "--json").stdout)["text"]
            assert len(text) >= 12 and TEXT.startswith("When the rain stopped" + text)

    return check


def test_llama_cpps_rarer_types_are_read_exactly(check_base, llama_cpp, tmp_path):
    twin = make_model(tmp_path / "model", num_hidden_layers=2)
    whole, file, importance = (
        convert(twin, tmp_path / "f32.gguf"),
        tmp_path / "mixed.gguf",
        tmp_path / "i.gguf",
    )
    (tmp_path / "text").write_text(TEXT * 4)
    llama_cpp.run("imatrix", "-m", whole, "-f", tmp_path / "text", "-o", importance, "-c", 32, "-t", 1)
    wanted = {f"blk.{i // 7}.{PROJECTIONS[i % 7]}.weight": kind for i, kind in enumerate(RARE_TYPES)}
    choices = [word for name, kind in wanted.items() for word in ("--tensor-type", f"{name}={kind}")]
    llama_cpp.run("quantize", "--imatrix", importance, *choices, whole, file, "Q2_K", 1)
    assert {name: types_in(file)[name].lower() for name in wanted} == wanted
    save_file(dequantised_tensors(twin, file), twin / "model.safetensors")
    check_base(file, twin)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "llama",
            dict(num_hidden_layers=16, intermediate_size=96, num_attention_heads=4, num_key_value_heads=1),
        ),
        ("qwen3", dict(num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2)),
        ("phi4", dict(num_hidden_layers=3)),
    ],
)
def test_each_mix_has_llama_quantizes_types(temper, llama_cpp, tmp_path, name, settings):
    model = make_model(tmp_path / "model", name, **settings)
    whole, ours, theirs = (
        convert(model, tmp_path / "f32.gguf"),
        tmp_path / "ours.gguf",
        tmp_path / "theirs.gguf",
    )
    for mix in MIXES:
        temper("export", model, "-o", ours, "--format", "gguf", "--type", mix, "--no-check", "--overwrite")
        llama_cpp.run("quantize", whole, theirs, mix, 1)
        assert types_in(ours).items() >= types_in(theirs).items(), mix
        ids = [gguf.GGUFReader(file).fields["general.file_type"].contents() for file in (ours, theirs)]
        assert ids[0] == ids[1], mix
    with llama_cpp.serve(ours, "--check-tensors") as server:
        assert server.tokenize(TEXT)
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        temper("export", model, "-o", tmp_path / "none.gguf", "--format", "gguf", "--type", "mxfp4_moe")
    assert "only experts" in refusal.value.stderr


@pytest.mark.parametrize("block", [[128, 128], None])
def test_an_fp8_checkpoint_is_what_transformers_loads(check_base, tmp_path, block):
    model = make_model(tmp_path / "model", "qwen3")
    tensors, kept = load_file(model / "model.safetensors"), "model.layers.0.mlp.up_proj"
    for name in [name for name in tensors if name.endswith("_proj.weight") and not name.startswith(kept)]:
        weight = tensors[name].float()
        rows, cols = block or weight.shape
        tiles = weight.reshape(-1, min(rows, len(weight)), weight.shape[1] // cols, cols)
        scales = tiles.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (tiles / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scales[:, 0, :, 0].contiguous() if block else scales.reshape(())
        if not block:
            tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.5)
    save_file(tensors, model / "model.safetensors")
    settings = dict(quant_method="fp8", weight_block_size=block, modules_to_not_convert=["lm_head", kept])
    settings["activation_scheme"] = "dynamic" if block else "static"
    config = json.loads((model / "config.json").read_text())
    twin = shutil.copytree(model, tmp_path / "twin")
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    save_file({name: each.clone() for name, each in loaded.state_dict().items()}, twin / "model.safetensors")
    check_base(model, twin)


def by_module(path, _module):
    """Every number of bits and size of group, and a module that stays as it is."""
    kinds = dict(q_proj=(2, 32), k_proj=(3, 64), v_proj=(5, 128), o_proj=(6, 64), down_proj=(8, 128))
    if kind := kinds.get(path.split(".")[-1]):
        return dict(bits=kind[0], group_size=kind[1])
    return not path.endswith("0.mlp.up_proj")


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, dict(dtype="bfloat16")),
        (False, dict(dtype="float16", quant_predicate=by_module)),
        (False, dict(dtype="bfloat16", q_mode="mxfp4")),
    ],
    ids=["4-bit", "mixed", "mxfp4"],
)
def test_an_mlx_folder_is_what_mlx_computes(check_base, data, tmp_path, tied, options):
    twin, folder = (
        make_model(tmp_path / "twin", "qwen3", version=4, tie_word_embeddings=tied),
        tmp_path / "mlx",
    )
    mlx_lm.convert(str(twin), str(folder), quantize=True, **options)
    model = mlx_lm.load(folder)[0]
    model.set_dtype(mx.float32)
    tensors = {}
    for name, module in model.named_modules():
        if "scales" in module:
            parts = [module.weight, module.scales, module.get("biases"), module.group_size, module.bits]
            tensors[f"{name}.weight"] = mx.dequantize(*parts, module.mode, dtype=mx.float32)
        elif "weight" in module:
            tensors[f"{name}.weight"] = module.weight
    save_file(
        {name: torch.tensor(np.array(each)) for name, each in tensors.items()}, twin / "model.safetensors"
    )
    # The twin is thus what MLX's own kernels compute with.
    [(ids, _)] = read_rows(twin, data)
    logits = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)(
        torch.tensor([ids])
    ).logits
    assert error(torch.tensor(np.array(model(mx.array([ids])).astype(mx.float32))), logits) < 1e-4
    check_base(folder, twin)
