"""Experts, recurrent layers and Gemma 4 as GGUF files, in and out."""

import json
import statistics

import gguf
import numpy as np
import pytest
from gguf_files import writing
from llama_cpp_tools import llama_cpp  # noqa: F401
from published import TRAINING, WHOLE, WITH_EXPERTS, WRAPPERS, check_roughly, check_tuning, compare, wrapped  # noqa: F401
from reference import error, read_rows
from safetensors.torch import load_file, save_file
from test_export import export, load, logits_of, make_model, our_logits, text_file, tuned  # noqa: F401
from test_weight_types import types_in

# ruff: noqa: F811
# PEFT only warns of a key that it does not find.
pytestmark = pytest.mark.filterwarnings("error:.*missing adapter keys")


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
