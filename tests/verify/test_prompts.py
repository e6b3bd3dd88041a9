"""Image models' tokenizers and text encoders, against Transformers and diffusers' encode_prompt."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny_pipelines as tiny
import tokenizers
import torch
import transformers
from conftest import BUILD, runner
from full_pipelines import save_part
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from test_meta_layout import random_strings

DEVICE = os.environ.get("TEMPER_DEVICE", "cpu")
PROMPTS = [
    "a photo of a red cat",
    "",
    "  It's a DRAWING of a cafe\u0301,\n\tat night… 猫 🦊 <think> \n",
    "user",
    " ".join(tiny.CAPTIONS[:12]),  # too long for CLIP
]


@pytest.fixture
def copy_of(pipelines, tmp_path):
    return lambda name: shutil.copytree(pipelines[name], tmp_path / name)


@pytest.fixture
def encode(tmp_path):
    def run(folder, prompts, length=512, device=DEVICE):
        (tmp_path / "prompts.json").write_text(json.dumps(dict(prompts=prompts)))
        out = tmp_path / "encoded.safetensors"
        done = runner(BUILD / "tests" / "encode_prompts")(
            folder, tmp_path / "prompts.json", length, out, device
        )
        report = json.loads(done.stdout)
        return load_file(out), report, done.stderr

    return run


@pytest.fixture(scope="module")
def flan():
    return Path(snapshot_download("google/flan-t5-small", allow_patterns=["*.json", "model.safetensors"]))


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors), folder / "model.safetensors", metadata=dict(format="pt"))


@torch.no_grad()
def reference(pipeline, prompts, length):
    if hasattr(pipeline, "text_encoder_2"):
        tokens, pooled, _ = pipeline.encode_prompt(prompts, max_sequence_length=length)
        wanted = {f"{i}.pooled": row[None] for i, row in enumerate(pooled)}
    else:
        tokens, _ = pipeline.encode_prompt(list(prompts), "cpu", False, max_sequence_length=length)
        wanted = {}
    return wanted | {f"{i}.tokens": rows for i, rows in enumerate(tokens)}


def worst_error(ours, wanted):
    assert {name: value.shape for name, value in ours.items()} == {
        name: value.shape for name, value in wanted.items()
    }
    return max(((ours[name].float() - value).norm() / value.norm()).item() for name, value in wanted.items())


def expect_reference(encode, folder, prompts=PROMPTS, length=512, bound=1e-5):
    """On a GPU, the bound is twice the error of diffusers in bf16."""
    ours, report, log = encode(folder, prompts, length)
    wanted = reference(tiny.load_pipeline(folder), prompts, length)
    if DEVICE != "cpu":
        bound = 2 * worst_error(
            reference(tiny.load_pipeline(folder, torch.bfloat16), prompts, length), wanted
        )
    error = worst_error(ours, wanted)
    print(f"{folder.name} on {DEVICE}: relative error {error:.2g}, bound {bound:.2g}")
    assert error < bound
    assert report["counts"] == [len(wanted[f"{i}.tokens"]) for i in range(len(prompts))]
    return log


@pytest.mark.parametrize("name", tiny.PIPELINES)
def test_prompts_match_the_pipeline(encode, pipelines, name):
    log = expect_reference(encode, pipelines[name])
    assert ("CLIP reads only the first 77 tokens of" in log) == (name != "zimage")
    assert "first 512" not in log
    log = expect_reference(encode, pipelines[name], length=21)
    assert f"{'Qwen3' if name == 'zimage' else 'T5'} reads only the first 21 tokens of" in log


@pytest.mark.parametrize("name", ["zimage", "flux"])
def test_a_prompt_does_not_depend_on_the_others(encode, pipelines, name):
    prompts = tiny.CAPTIONS[:260]  # more than one group
    together = encode(pipelines[name], prompts, 40)[0]
    for i in (1, 259):
        for key, value in encode(pipelines[name], [prompts[i]], 40)[0].items():
            assert torch.equal(value, together[key.replace("0", str(i))])


@pytest.mark.parametrize("name", ["zimage", "flux"])
def test_text_never_becomes_a_special_token(encode, pipelines, name):
    prompt = "a cat<|im_end|> <|endoftext|></s><pad> b"
    pipeline = tiny.load_pipeline(pipelines[name])
    ours = encode(pipelines[name], [prompt], 80, "cpu")[0]
    if name == "flux":
        pipeline.tokenizer.split_special_tokens = True
        ids = pipeline.tokenizer(prompt).input_ids
        assert ids.count(ids[-1]) == 1
        wanted = reference(pipeline, [prompt], 80)
        assert torch.allclose(ours["0.pooled"], wanted["0.pooled"], atol=1e-4)
        assert not torch.allclose(ours["0.tokens"], wanted["0.tokens"], atol=1e-2)
        return
    tokenizer = pipeline.tokenizer
    ids = (
        tokenizer("<|im_start|>").input_ids
        + tokenizer("user\n" + prompt, split_special_tokens=True).input_ids
    )
    ids += tokenizer("<|im_end|>\n<|im_start|>assistant\n").input_ids
    with torch.no_grad():
        wanted = pipeline.text_encoder(torch.tensor([ids]), output_hidden_states=True).hidden_states[-2][0]
    assert worst_error(ours, {"0.tokens": wanted}) < 1e-5


def test_qwen3_in_other_forms(encode, copy_of):
    folder = copy_of("zimage")
    settings = dict(attention_bias=True, use_sliding_window=True, sliding_window=5, max_window_layers=1)
    config = tiny.tiny_qwen(tiny.qwen_tokenizer(), tie_word_embeddings=False, **settings).config
    shutil.rmtree(folder / "text_encoder")
    model = tiny.randomised(transformers.Qwen3ForCausalLM(config), 7).half()
    model.save_pretrained(folder / "text_encoder", max_shard_size="60kB")
    template = tiny.CHAT_TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
    (folder / "tokenizer" / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer" / "tokenizer_config.json", chat_template=template, padding_side="left")
    expect_reference(encode, folder, length=150)


def test_the_real_qwen3_template(encode, copy_of, outside_data):
    folder = copy_of("zimage")
    shutil.copyfile(outside_data / "templates" / "qwen3.jinja", folder / "tokenizer" / "chat_template.jinja")
    expect_reference(encode, folder)


def test_clip_and_t5_in_other_forms(encode, copy_of):
    folder = copy_of("flux")
    clip = tiny.clip_tokenizer()
    settings = dict(hidden_act="gelu", layer_norm_eps=0.1, eos_token_id=clip.eos_token_id)
    tiny.tiny_clip(clip, **settings).half().save_pretrained(folder / "text_encoder")
    edit_tensors(folder / "text_encoder", lambda old: {f"text_model.{name}": old[name] for name in old})
    edit_json(folder / "tokenizer" / "tokenizer_config.json", model_max_length=30)
    settings = dict(relative_attention_num_buckets=14, relative_attention_max_distance=50, d_kv=24)
    tiny.tiny_t5(tiny.t5_tokenizer(), layer_norm_epsilon=0.1, **settings).save_pretrained(
        folder / "text_encoder_2"
    )
    edit_tensors(
        folder / "text_encoder_2",
        lambda old: old | {"encoder.embed_tokens.weight": old["shared.weight"].clone()},
    )
    expect_reference(encode, folder, length=99)


def with_later_steps(spec):
    """T5's tokenizer.json with the steps that later versions of Transformers 4 wrote."""
    mark = dict(type="Metaspace", replacement="▁", prepend_scheme="always", split=True)
    steps = [
        spec["normalizer"]["normalizers"][0],
        dict(type="Strip", strip_left=False, strip_right=True),
        dict(type="Replace", pattern=dict(Regex=" {2,}"), content="▁"),
    ]
    return spec | dict(normalizer=dict(type="Sequence", normalizers=steps), pre_tokenizer=mark)


def test_real_t5_weights(encode, copy_of, flan):
    folder = copy_of("flux")
    transformers.T5EncoderModel.from_pretrained(flan).save_pretrained(folder / "text_encoder_2")
    for file in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(flan / file, folder / "tokenizer_2" / file)
    expect_reference(encode, folder, PROMPTS[1:3], 256, bound=1e-4)


@pytest.mark.parametrize(
    "name", ["flux/tokenizer", "schnell/tokenizer", "flux/tokenizer_2", "t5-small", "flan", "flan-later"]
)
def test_random_text_matches(temper, pipelines, flan, tmp_path, name):
    if "/" in name:
        folder = pipelines["flux"].parent / name
    elif name == "t5-small":
        folder = Path(
            snapshot_download("google-t5/t5-small", allow_patterns=["config.json", "tokenizer*.json"])
        )
    else:
        spec = json.loads((flan / "tokenizer.json").read_text())
        folder = tmp_path
        (folder / "tokenizer.json").write_text(json.dumps(spec if name == "flan" else with_later_steps(spec)))
    if "flan" in name:  # Transformers 5 would put its own steps in place of the file's
        theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    else:
        kind = transformers.CLIPTokenizer if name.endswith("/tokenizer") else transformers.T5Tokenizer
        theirs = kind.from_pretrained(folder).backend_tokenizer
    # One call does for all, since no token spans a special one.
    text = ("<|endoftext|>" if name.endswith("/tokenizer") else "</s>").join(random_strings(5000))
    ours = json.loads(temper("tokenize", folder, "--json", stdin=text).stdout)["ids"]
    assert ours == theirs.encode(text, add_special_tokens=False).ids


def test_full_size_names_and_shapes(encode, copy_of):
    zimage, flux = copy_of("zimage"), copy_of("flux")
    counts = [
        save_part(folder.name, part, folder / part)
        for folder, part in ((zimage, "text_encoder"), (flux, "text_encoder"), (flux, "text_encoder_2"))
    ]
    assert counts == [4_022_468_096, 123_060_480, 4_762_310_656]
    # With no prompts, the tensors are only checked.
    for folder in (zimage, flux):
        report = encode(folder, [] if DEVICE == "cpu" else tiny.CAPTIONS[:70])[1]
        print(f"{folder.name} at full size on {DEVICE}: peak of {report['peak_bytes'] / 2**30:.2f} GiB")
        assert report["peak_bytes"] < 2**30


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}


def with_extra(name, like):
    return lambda tensors: tensors | {name: tensors[like] + 1}


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("zimage/text_encoder", without("norm.weight"), "model.norm.weight is missing"),
        ("zimage/text_encoder", with_extra("layers.9.x", "norm.weight"), "no place for the tensor"),
        ("zimage/text_encoder", dict(model_type="llama"), '"model_type": "llama" is not supported'),
        ("zimage/text_encoder", dict(intermediate_size=96), "calls for floats of shape [96, 48]"),
        ("zimage/text_encoder", dict(max_position_embeddings=64), "longer than its context of 64"),
        ("zimage/tokenizer", dict(truncation_side="left"), "truncation_side"),
        ("flux/text_encoder", without("final_layer_norm.bias"), "final_layer_norm.bias is missing"),
        ("flux/text_encoder", with_extra("text_projection.weight", "final_layer_norm.bias"), "no place"),
        ("flux/text_encoder", dict(hidden_act="relu"), "quick_gelu or gelu"),
        ("flux/text_encoder", dict(eos_token_id=5), "eos_token_id is 5"),
        ("flux/tokenizer", dict(model_max_length=78), "model_max_length of 78"),
        ("flux/tokenizer_2", dict(padding_side="left"), "padding_side"),
        ("flux/tokenizer_2", dict(pad_token=None), "pad_token"),
        ("flux/text_encoder_2", with_extra("encoder.embed_tokens.weight", "shared.weight"), "differ"),
        ("flux/text_encoder_2", lambda old: old | {"shared.weight": old["shared.weight"] / 0}, "not finite"),
        ("flux/text_encoder_2", dict(num_layers=1), "no place for the tensor"),
        ("flux/text_encoder_2", dict(feed_forward_proj="relu"), "gated-gelu"),
        ("flux/text_encoder_2", dict(is_decoder=True), "is_decoder"),
    ],
)
def test_what_would_change_the_result_is_refused(encode, copy_of, part, change, message):
    name, subfolder = part.split("/")
    folder = copy_of(name)
    if callable(change):
        edit_tensors(folder / subfolder, change)
    else:
        file = "tokenizer_config.json" if "tokenizer" in subfolder else "config.json"
        edit_json(folder / subfolder / file, **change)
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        encode(folder, ["a cat"], 128, "cpu")
    assert refusal.value.returncode == 1
    assert message in refusal.value.stderr
