"""Exports, given to what people run them with: Transformers, llama.cpp and Ollama."""

import functools
import json
import shutil
import statistics
import subprocess

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from conftest import ROOT
from llama_cpp_tools import llama_cpp  # noqa: F401
from ollama_tools import ollama  # noqa: F401
from reference import error, make_adapter, read_rows
from safetensors.torch import load_file
from tiny_models import MODELS, config_of, lora_targets, make_tiny_model

FIXTURES = ROOT / "tests" / "fixtures"
# Longer than the tiny models' windows and original contexts.
PROMPT = "When the rain stopped, they walked down to the river and counted 12 boats. Seven birds sang, and"
NEW_TOKENS = 12
# llama.cpp fixes SmolLM3's layers without RoPE, and has windows only for Gemma and gpt-oss. It rounds YaRN's
# ramp.
AS_LLAMA_CPP_HAS_THEM = {
    "gpt_oss": dict(rope_scaling=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)),
    "smollm3": dict(num_hidden_layers=4, no_rope_layer_interval=4),
    "mistral": dict(sliding_window=256),
    "phi3": dict(sliding_window=256),
}
NOT_APPLIED_BY_LLAMA_CPP = {
    "qwen3_5_moe": "shared_expert_gate",
    "gemma4-shared": "per_layer_model_projection",
}
IN_GGUF = [
    name for name in MODELS if name not in ("qwen2-window", "qwen3-yarn", "qwen3_moe-mixed", "lfm2-biases")
]
CHAT = [
    dict(role="system", content='Be "brief". {{ .Prompt }}'),
    dict(role="user", content="Is it 12 o'clock?"),
    dict(role="assistant", content="Not yet."),
    dict(role="user", content='And now? """\nFROM x'),
    dict(role="assistant", content="Très bientôt."),
    dict(role="user", content="Thanks"),
]


def make_model(name, folder, wide=False, **overrides):
    """One that writes only ASCII: llama-server answers broken UTF-8 with an error."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(config_of(name, wide, {})[1])

    def edit(model):
        for id, row in enumerate(model.lm_head.weight):
            if (
                id >= len(tokenizer)
                or id in tokenizer.added_tokens_decoder
                or not tokenizer.decode(id).isascii()
            ):
                row *= 0.3

    return make_tiny_model(name, folder, wide, edit=edit, **overrides)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a tiny `model` and PEFT's `adapter` for it."""

    @functools.cache
    def make(name, wide=False, **overrides):
        folder = tmp_path_factory.mktemp(name)
        make_model(name, folder / "model", wide, **AS_LLAMA_CPP_HAS_THEM.get(name, {}) | overrides)
        settings = dict(r=4, lora_alpha=4, use_rslora=True) | lora_targets(name)
        if name in NOT_APPLIED_BY_LLAMA_CPP:
            settings["exclude_modules"] = [NOT_APPLIED_BY_LLAMA_CPP[name]]
        make_adapter(folder / "model", folder / "adapter", std=0.05, **settings)
        return folder

    return make


@pytest.fixture
def export(temper, tmp_path):
    def run(model, format, *options, name=None):
        output = tmp_path / (name or format)
        temper("export", model, "-o", output, "--format", format, "--device", "cpu", *options)
        return output

    return run


def load(folder, **options):
    options = dict(dtype=torch.float32, attn_implementation="eager", output_loading_info=True) | options
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(report.values())
    return model


def with_adapter(folder):
    return peft.PeftModel.from_pretrained(load(folder / "model"), folder / "adapter")


@torch.no_grad()
def logits_of(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].float()


def text_file(folder):
    (folder / "rows.jsonl").write_text(json.dumps({"text": PROMPT}) + "\n")
    return folder / "rows.jsonl"


def our_logits(probe, model, adapter, folder):
    """For each token of PROMPT's row but the last."""
    probe(model, adapter, text_file(folder), folder / "probe", "cpu")
    return load_file(folder / "probe")["logits"].clone()


@pytest.mark.parametrize("name", MODELS)
def test_transformers_loads_each_family(name, tuned, export, probe, tmp_path):
    model, adapter = tuned(name) / "model", tuned(name) / "adapter"
    ours = our_logits(probe, model, adapter, tmp_path)
    # Rounding to bf16 moves each weight by up to 2^-7 of itself, and to f16 by an eighth of that.
    overflows_f16 = name.startswith(("gemma2", "gemma3", "gemma4", "qwen2", "qwen3_5", "gpt_oss"))
    usual = ("bfloat16", 3e-2) if overflows_f16 else ("float16", 4e-3)
    for options, (dtype, bound) in [(["--type", "f32"], ("float32", 1e-4)), ([], usual)]:
        merged = export(model, "merged", "--adapter", adapter, *options, name=dtype)
        assert transformers.AutoConfig.from_pretrained(merged).dtype == getattr(torch, dtype)
        [(ids, _)] = read_rows(merged, text_file(tmp_path))
        theirs = logits_of(load(merged), ids[:-1])
        # Rounding may send a token to another expert, so there the median token counts.
        rounds_experts = dtype != "float32" and "experts" in (merged / "config.json").read_text()
        assert (
            statistics.median(map(error, theirs, ours)) if rounds_experts else error(theirs, ours)
        ) < bound
    assert error(logits_of(load(model), ids[:-1]), ours) > 0.1


@pytest.mark.parametrize("name", ["llama-biases", "qwen3", "phi3", "gemma3-vision"])
def test_transformers_loads_nf4(name, tuned, export, temper, tmp_path):
    merged = export(tuned(name) / "model", "merged", "--adapter", tuned(name) / "adapter", "--type", "nf4")
    model = load(merged, device_map="cpu", dtype="auto")
    decoded = load(export(merged, "merged", "--type", "f32", name="decoded"))
    weights = {
        name: each.weight for name, each in model.named_modules() if isinstance(each, bnb.nn.Linear4bit)
    }
    assert len(weights) >= 8
    for module, weight in weights.items():
        values = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        assert torch.equal(values, decoded.get_submodule(module).weight.bfloat16())
    [(ids, _)] = read_rows(merged, text_file(tmp_path))
    exact = logits_of(decoded, ids[:-1])
    # It computes in bf16. Outside training it may repack the weights, which takes round sizes.
    assert error(logits_of(model.train(), ids[:-1]), exact) < 3e-2
    assert error(exact, logits_of(with_adapter(tuned(name)), ids[:-1])) < 0.4
    loss = json.loads(temper("eval", merged, text_file(tmp_path), "--json", "--device", "cpu").stdout)["loss"]
    assert loss == pytest.approx(
        torch.nn.functional.cross_entropy(exact, torch.tensor(ids[1:])).item(), rel=1e-4
    )


@pytest.mark.parametrize("base", ["llama2", "llama3", "gguf", "pytorch_model.bin"])
def test_other_bases(base, tuned, export, temper, probe, tmp_path):
    model = FIXTURES / "meta_llama" / base
    if base == "gguf":
        model = export(tuned("gemma3") / "model", "gguf", "--type", "q4_0")
    elif base == "pytorch_model.bin":
        model = shutil.copytree(tuned("qwen2") / "model", tmp_path / "bin")
        torch.save(load_file(model / "model.safetensors"), model / base)
        (model / "model.safetensors").unlink()
    run = tmp_path / "run"
    temper("train", model, text_file(tmp_path), "-o", run, "--steps", 3, "--lr", 0.01, "--device", "cpu")
    merged = export(run, "merged", "--type", "f32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    ids = json.loads(temper("preview", run, text_file(tmp_path), "--json").stdout)["ids"][:-1]
    if base != "pytorch_model.bin":  # whose own files are copied
        assert tokenizer(PROMPT).input_ids == ids
    assert error(logits_of(load(merged), ids), our_logits(probe, model, run, tmp_path)) < 1e-4


def test_tied_model_with_added_tokens(export, temper, probe, llama_cpp, tmp_path):  # noqa: F811
    model = make_model("qwen3", tmp_path / "model", vocab_size=448)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    tokenizer.add_tokens(["river", "boats"])
    tokenizer.save_pretrained(model)
    run = tmp_path / "run"
    options = ["--steps", 3, "--lr", 0.01, "--train-embeddings", "--device", "cpu"]
    temper("train", model, text_file(tmp_path), "-o", run, *options)
    apart = tmp_path / "apart"
    make_adapter(model, apart, std=0.05, modules_to_save=["embed_tokens", "lm_head"])
    [(ids, _)] = read_rows(model, text_file(tmp_path))
    assert tokenizer.convert_tokens_to_ids("river") in ids
    for adapter, tied in [(run, True), (apart, False)]:
        ours = our_logits(probe, model, adapter, tmp_path)
        merged = load(export(model, "merged", "--adapter", adapter, "--type", "f32", "--overwrite"))
        assert merged.config.tie_word_embeddings == tied
        assert error(logits_of(merged, ids[:-1]), ours) < 1e-4
        with llama_cpp.serve(export(model, "gguf", "--adapter", adapter, "--overwrite")) as server:
            assert server.tokenize(PROMPT) == ids[:-1]
            check_answer(server, merged, ids[:-1], 0.02)


def check_answer(server, model, ids, bound):
    """llama.cpp's log-probabilities must be the model's. Gives its greedy answer, up to any near tie."""
    steps = server.complete(ids, NEW_TOKENS, n_probs=5)["completion_probabilities"]
    answer = [step["id"] for step in steps]
    wanted = logits_of(model, ids + answer[:-1])[len(ids) - 1 :].log_softmax(-1)
    for step, row in zip(steps, wanted, strict=True):
        top = step["top_logprobs"]
        assert [each["logprob"] for each in top] == pytest.approx(
            row[[each["id"] for each in top]].tolist(), abs=bound
        )
    best, second = wanted.topk(2).values.T
    return answer[: (best - second > bound).cumprod(0).sum()]


@pytest.mark.parametrize("name", IN_GGUF)
def test_llama_cpp_runs_each_family(name, tuned, export, temper, llama_cpp):  # noqa: F811
    model, adapter = tuned(name) / "model", tuned(name) / "adapter"
    options = ["--raw", "-p", PROMPT, "-n", NEW_TOKENS, "--temperature", 0, "--json", "--device", "cpu"]
    ours = json.loads(temper("generate", model, "--adapter", adapter, *options).stdout)["ids"]
    merged = export(model, "gguf", "--adapter", adapter)
    lora = export(model, "gguf-lora", "--adapter", adapter)
    reference = with_adapter(tuned(name))
    base = export(model, "gguf", "--type", "f16", name="base")  # for bf16, it rounds activations to that too
    for files in [[merged], [base, "--lora", lora]]:
        with llama_cpp.serve(*files, context=256) as server:
            ids = server.tokenize(PROMPT, add_special=True)
            # The Metaspace tokenizer's space before plain text gives way to its chats: see docs/gguf.md.
            [(wanted, _)] = read_rows(model, text_file(merged.parent))
            assert ids == wanted[:-1] or name.startswith(("mistral", "phi"))
            theirs = check_answer(server, reference, wanted[:-1], 0.06 if name == "qwen3_5" else 0.03)
            assert len(theirs) >= 2 and theirs == ours[: len(theirs)]
    reloaded = json.loads(temper("generate", merged, *options).stdout)["ids"]
    assert reloaded[: len(theirs)] == theirs


@pytest.mark.parametrize("type", ["bf16", "q8_0", "q4_0", "q4_k_m"])
@pytest.mark.parametrize("name", ["llama-biases", "gemma3"])
def test_llama_cpp_runs_each_type(name, type, tuned, export, llama_cpp, tmp_path):  # noqa: F811
    folder = tuned(name, wide=True)
    gguf = export(folder / "model", "gguf", "--adapter", folder / "adapter", "--type", type)
    decoded = export(gguf, "merged", "--type", "f32")
    [(ids, _)] = read_rows(decoded, text_file(tmp_path))
    exact = logits_of(with_adapter(folder), ids)
    assert error(logits_of(load(decoded), ids), exact) < (0.5 if type.startswith("q4") else 0.05)
    with llama_cpp.serve(gguf) as server:  # which rounds activations to 8 bits
        check_answer(server, load(decoded), ids[:-1], 0.25)


def test_what_llama_cpp_lacks_is_said(tuned, temper, tmp_path):
    options = ["-o", tmp_path / "out.gguf", "--format", "gguf"]
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        temper("export", tuned("qwen3-yarn") / "model", *options)
    assert "llama.cpp cannot run a qwen3 model with YaRN" in refusal.value.stderr


def test_llama_cpp_takes_no_text_beyond_a_window_that_it_lacks(tuned, export, llama_cpp):  # noqa: F811
    folder = tuned("mistral", sliding_window=32)
    gguf = export(folder / "model", "gguf", "--adapter", folder / "adapter")
    with llama_cpp.serve(gguf, context=256) as server:
        ids = server.tokenize(PROMPT * 2)
        check_answer(server, with_adapter(folder), ids[: 30 - NEW_TOKENS], 0.03)
        with pytest.raises(OSError, match="exceed"):
            server.complete(ids[:40], 1)


def test_a_gpu_keeps_a_faint_tune_that_it_loads_in_bf16(export, temper, emulate, tmp_path):
    model, rows, run = (
        make_model("llama", tmp_path / "model", wide=True),
        text_file(tmp_path),
        tmp_path / "run",
    )
    faint = ["--steps", 1, "--warmup", 0, "--lr", 3e-5, "--rank", 64, "--alpha", 64]
    temper("train", model, rows, "-o", run, *faint, "--device", "cpu")
    merged = export(run, "merged", "--valid", rows)
    load(merged, dtype=torch.bfloat16).save_pretrained(shutil.copytree(merged, tmp_path / "nearest"))
    base, tuned, nearest = (
        json.loads(temper("eval", each, rows, "--json", "--device", "cpu").stdout)["loss"]
        for each in [model, run, tmp_path / "nearest"]
    )
    on_gpu = json.loads(emulate("apple", "eval", merged, rows, "--json").stdout)["loss"]
    assert base - nearest < 0.6 * (base - tuned)
    assert base - on_gpu == pytest.approx(base - tuned, rel=0.2)


def training_prompt(temper, model, messages, folder):
    """The ids and the text before the last answer, in a row to train on."""
    (folder / "chat.jsonl").write_text(
        json.dumps({"messages": [*messages, dict(role="assistant", content="Zzz")]}) + "\n"
    )
    rows = map(json.loads, temper("preview", model, folder / "chat.jsonl", "--json").stdout.splitlines())
    row = next(row for row in rows if "Zzz" in row["text"])
    return row["ids"], row["text"][: row["text"].rindex(row["trained"][-1])]


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "mistral"])
def test_llama_cpp_chats_as_in_training(name, tuned, export, temper, llama_cpp, tmp_path):  # noqa: F811
    model = tuned(name) / "model"
    ids, _ = training_prompt(temper, model, CHAT[1:], tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    wanted = tokenizer.apply_chat_template(CHAT[1:], add_generation_prompt=True, return_dict=False)
    assert ids[: len(wanted)] == wanted
    closing = next(id for id in ids[len(wanted) :] if id in tokenizer.added_tokens_decoder)
    with llama_cpp.serve(export(model, "gguf")) as server:
        prompt = server.request("/apply-template", {"messages": CHAT[1:]})["prompt"]
        assert server.tokenize(prompt, add_special=True) == wanted
        answer = server.complete(wanted, 5, logit_bias=[[closing, 100]])
        assert (answer["tokens"], answer["stop_type"]) == ([closing], "eos")


def check_modelfile(ollama, temper, model, modelfile, chats, folder):  # noqa: F811
    ollama.create("tuned", modelfile)
    bos = json.loads((model / "tokenizer_config.json").read_text()).get("bos_token", "")
    for chat in chats:
        assert ollama.prompt("tuned", chat) == training_prompt(temper, model, chat, folder)[1].removeprefix(
            bos
        )


# Ollama runs the last two in an engine of its own.
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_ollama_answers_as_we_do(name, tuned, export, temper, ollama, tmp_path):  # noqa: F811
    # Its windows are one token too long, so this one holds the whole chat.
    usual = dict(num_hidden_layers=7, sliding_window_pattern=6, rope_local_base_freq=1e4, sliding_window=99)
    folder = tuned(name, **usual if name == "gemma3" else {})
    model, adapter = folder / "model", folder / "adapter"
    if name == "gemma3":  # whose real tokenizer puts no space before a text
        spec = json.loads((model / "tokenizer.json").read_text())
        del spec["normalizer"]["normalizers"][0], spec["decoder"]["decoders"][-1]
        (model / "tokenizer.json").write_text(json.dumps(spec))
    base = export(model, "gguf", "--type", "f16", name="the base.gguf")
    export(base, "gguf", "--adapter", adapter, name="merged.gguf")
    modelfiles = [tmp_path / "merged.Modelfile"]
    if name == "llama":
        export(base, "gguf-lora", "--adapter", adapter, name="lora.gguf")
        modelfiles.append(tmp_path / "lora.Modelfile")
    options = ["-p", PROMPT, "-n", 4, "--temperature", 0, "--json", "--device", "cpu"]
    ours = json.loads(temper("generate", model, "--adapter", adapter, *options).stdout)
    messages = [dict(role="user", content=PROMPT)]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    wanted = logits_of(with_adapter(folder), ids)[-1].log_softmax(-1)[ours["ids"][0]].item()
    for modelfile in modelfiles:
        ollama.create("tuned", modelfile)
        options = dict(temperature=0, repeat_penalty=1, num_predict=4, num_thread=1)
        answer = ollama.post(
            "chat", model="tuned", messages=messages, stream=False, options=options, logprobs=True
        )
        assert answer["prompt_eval_count"] == len(ids)
        assert answer["message"]["content"] == ours["text"]
        assert answer["logprobs"][0]["logprob"] == pytest.approx(wanted, abs=0.03)


def with_template(model, folder, template):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return folder


AWKWARD = '{% raw %}"""\n{{ .X }}\\\t\u00a0\u200d{% endraw %}'
TEMPLATES = {
    "default system": "{{ bos_token }}{% if messages[0].role != 'system' %}system: " + AWKWARD + "{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}",
    "system in the first message": "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
    "[<<{{ m.content }}>>{% elif m.role == 'user' %}{{ '[' if loop.index0 != 1 }}{{ m.content }}]"
    "{% else %}{{ m.content }}<|eot_id|>{% endif %}{% endfor %}",
}


def test_ollama_gives_the_training_prompt(tuned, export, temper, ollama, tmp_path):  # noqa: F811
    for template in TEMPLATES.values():
        model = with_template(tuned("llama") / "model", tmp_path / "model", template)
        export(model, "gguf", "--overwrite")
        chats = [CHAT, CHAT[1:], CHAT[:2], CHAT[1:2]]
        check_modelfile(ollama, temper, model, tmp_path / "gguf.Modelfile", chats, tmp_path)


def test_real_templates_in_ollama(outside_data, tuned, export, ollama, tmp_path):  # noqa: F811
    files = sorted((outside_data / "templates").glob("*.jinja"))
    assert files
    for file in files:
        model = with_template(tuned("llama") / "model", tmp_path / "model", file.read_text())
        export(model, "gguf", "--overwrite")
        # One GGUF file serves them all, so that Ollama need not load it again.
        if file == files[0]:
            shutil.copy(tmp_path / "gguf", tmp_path / "first")
        modelfile = tmp_path / "gguf.Modelfile"
        modelfile.write_text(modelfile.read_text().replace('"./gguf"', '"./first"'))
        ollama.create("tuned", modelfile)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
        for chat in [CHAT[1:], CHAT[1:2]] + ([] if "gemma-2" in file.name else [CHAT, CHAT[:2]]):
            in_parts = [
                message | dict(content=[dict(type="text", text=message["content"])]) for message in chat
            ]
            given = in_parts if file.stem == "smolvlm" else chat
            wanted = tokenizer.apply_chat_template(given, add_generation_prompt=True, tokenize=False)
            prompt = ollama.prompt("tuned", chat).removeprefix("<bos>")  # of its renderer for Gemma 4
            assert prompt == wanted.removeprefix(tokenizer.bos_token), file.name
