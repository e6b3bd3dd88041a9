"""Real models, tokenizers, templates and configurations, through the `temper` command."""

import json
import re
import shutil
import subprocess

import peft
import pytest
import tokenizers
import torch
import transformers
from conftest import BUILD, OUTSIDE_DATA, runner
from test_meta_layout import random_strings
from tiny_models import FAMILIES

STACKS = ("experts.gate_up_proj", "experts.down_proj")
ADAPTED_ONLY_BY_NAME = ("router.proj", "shared_expert_gate", "per_layer_model_projection")


def ids_of(temper, model, text):
    return json.loads(temper("tokenize", model, "--json", stdin=text).stdout)["ids"]


def test_stories_model_gives_the_known_greedy_text(temper, outside_data):
    model = outside_data / "stories260K"
    done = temper(
        "generate", model, "--raw", "-p", "", "-n", 256, "--temperature", 0, "--device", "cpu", "--json"
    )
    assert json.loads(done.stdout)["text"] == (model / "expected_greedy.txt").read_text()


def test_phi3_tokenizer_vectors(temper, outside_data):
    folder = outside_data / "tokenizers"
    texts = (folder / "cases.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    wanted = [
        list(map(int, line.split())) for line in (folder / "phi-3" / "cases.out").read_text().splitlines()
    ]
    assert len(texts) == 46
    assert [ids_of(temper, folder / "phi-3", text) for text in texts] == wanted


@pytest.mark.parametrize("name", ["tokenizers/phi-2", "tokenizers/phi-3", "stories260K", "smollm"])
def test_random_text_matches_tokenizers(temper, request, name):
    get = request.getfixturevalue
    folder = get("smollm") if name == "smollm" else get("outside_data") / name
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    # One call does for all, since no token spans a special one.
    text = reference.get_added_tokens_decoder()[50256 if "phi-2" in name else 2].content.join(
        random_strings(10_000)
    )
    assert ids_of(temper, folder, text) == reference.encode(text, add_special_tokens=False).ids


def test_real_chats_match_transformers(temper, smollm, outside_data):
    data = outside_data / "datasets" / "gsm8k-messages.jsonl"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(smollm)
    chats = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    previews = [json.loads(line) for line in temper("preview", smollm, data, "--json").stdout.splitlines()]
    for chat, preview in zip(chats, previews, strict=True):
        assert preview["text"] == tokenizer.apply_chat_template(chat, tokenize=False)
        # An answer follows the ids that generation gives it, even if its newline could join the header's.
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_dict=False)
        assert preview["ids"] == prompt + tokenizer(chat[-1]["content"] + "<|im_end|>\n").input_ids
        assert preview["trained"] == [chat[-1]["content"] + "<|im_end|>"]


def test_greedy_chat_matches_transformers(temper, smollm):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(smollm)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype="float32")
    questions = ["Name one planet.", "Say that again in French."]
    done = temper(
        "chat", smollm, "--temperature", 0, "-n", 24, "--device", "cpu", "--json", stdin="\n".join(questions)
    )
    messages = []
    for question, line in zip(questions, done.stdout.splitlines(), strict=True):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt.input_ids.shape[1] :]
        answer = tokenizer.decode(ids, skip_special_tokens=True)
        assert json.loads(line)["text"] == answer
        messages.append({"role": "assistant", "content": answer})


def test_sharded_half_precision_checkpoints_match_transformers(temper, outside_data, tmp_path):
    source = outside_data / "stories260K"
    data = tmp_path / "data.jsonl"
    text = (source / "expected_greedy.txt").read_text()
    data.write_text(json.dumps({"text": text}))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    ids = tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids
    for dtype in ("float16", "bfloat16"):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        model.save_pretrained(tmp_path / dtype, max_shard_size="200KB")
        assert len(list((tmp_path / dtype).glob("*.safetensors"))) > 1
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / name, tmp_path / dtype / name)
        result = json.loads(temper("eval", tmp_path / dtype, data, "--device", "cpu", "--json").stdout)
        exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / dtype, dtype="float32")
        assert result["tokens"] == ids.shape[1] - 1
        assert result["loss"] == pytest.approx(exact(ids, labels=ids).loss.item(), rel=1e-5)


@pytest.fixture
def plan(temper, outside_data, tmp_path):
    """Gives what a dry run says of the model in `tmp_path`, which gets a tokenizer."""
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}')
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(outside_data / "stories260K" / name, tmp_path / name)
    flags = ["--dry-run", "--rank", 1, "--optimizer", "adamw8bit", "--device", "cpu"]

    def run():
        try:
            return temper("train", tmp_path, tmp_path / "rows.jsonl", *flags).stderr
        except subprocess.CalledProcessError as error:
            if "but there is room for" in error.stderr:
                pytest.skip("this machine has too little memory for the plan")
            raise

    return run


def real_configurations(supported):
    for file in sorted((OUTSIDE_DATA / "configs").glob("*.json")):
        config = json.loads(file.read_text())
        text = config.get("text_config", config)
        if "model_type" not in config or text.get("use_bidirectional_attention") is True:
            continue
        is_known = text["model_type"] in FAMILIES and config["model_type"] != "idefics3"
        if supported == (is_known and "NVFP4" not in file.name):
            yield pytest.param(config, id=file.stem)


@pytest.mark.parametrize("config", list(real_configurations(supported=True)))
def test_real_configurations_have_the_shapes_that_transformers_gives(plan, config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    auto = (
        transformers.AutoModelForImageTextToText
        if "text_config" in config
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    decoder = model.get_decoder()
    shapes = {name: list(each.shape) for name, each in decoder.state_dict(prefix="model.").items()}
    if model.lm_head.weight is not model.get_input_embeddings().weight:
        shapes["lm_head.weight"] = list(model.lm_head.weight.shape)
    experts = [name.removeprefix("model.") for name in shapes if name.endswith(STACKS)]
    for name in experts if config["model_type"] == "gpt_oss" else []:  # which holds them transposed
        shapes["model." + name][1:] = shapes["model." + name][:0:-1]
    assert json.loads(runner(BUILD / "tests" / "wanted_tensors")(tmp_path / "config.json").stdout) == shapes

    linears = [name for name, each in decoder.named_modules() if isinstance(each, torch.nn.Linear)]
    modules = {name.split(".", 2)[-1] for name in linears if not name.endswith(ADAPTED_ONLY_BY_NAME)}
    with torch.device("meta"):
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=1, target_modules=modules, target_parameters=experts), decoder
        )
    count = sum(each.numel() for name, each in decoder.named_parameters() if "lora_" in name)
    assert f"Training {count} parameters" in plan()


@pytest.mark.parametrize("config", list(real_configurations(supported=False)))
def test_other_real_configurations_are_refused_by_name(plan, config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        plan()
    assert (
        "NVFP4" if "quantization_config" in config else f'"{config["model_type"]}"'
    ) in refusal.value.stderr


def test_gemma4s_table_of_per_layer_inputs_stays_out_of_the_plan(plan, outside_data, tmp_path):
    """It is 4.4 GiB of E2B's 8.6."""
    shutil.copyfile(outside_data / "configs" / "gemma-4-E2B-it.adapted.json", tmp_path / "config.json")
    said = plan()
    assert "streamed" not in said and float(re.search(r"tokens in ([\d.]+) GiB", said)[1]) < 5
