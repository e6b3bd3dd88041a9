"""A tiny model learns chats by heart in a real template, and must give them back as the same messages.

Temper's server, llama.cpp's and Ollama read the answers. test_templates.py compares the trained text with
Transformers'.
"""

import json
import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest
import tokenizers
import torch
import transformers
from conftest import BUILD
from llama_cpp_tools import llama_cpp  # noqa: F401
from ollama_tools import ollama  # noqa: F401
from test_exported_chats import assistant, calls, ollamas_prompt, result, training_prompts, user
from test_templates import MARKER, render, switch_of
from transformers.utils.chat_template_utils import _compile_jinja_template

PROPERTIES = {
    "code": {"type": "string", "description": "Its number"},
    "late": {"type": "boolean"},
    "note": {"type": "string"},
    "seats": {"type": "array", "items": {"type": "integer"}},
    "size": {"type": "integer"},
    "zone": {"type": "string", "enum": ["a", "b"]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["code"]}
TOOLS = [
    {"type": "function", "function": {"name": "book", "description": "Books.", "parameters": PARAMETERS}}
]
BOOK = ("book", {"code": "12", "late": True, "note": 'Zoë\'s {a},\n"b"', "seats": [3, 4], "size": 56})
SHORT = ("book", {"code": "X", "size": 7})
THOUGHT = "Hm, 語."

# By template: whether it takes reasoning, and whether several calls.
FAMILIES = {
    "qwen3": (True, True),
    "qwen3_5_think": (True, True),
    "qwen3_8_v2": (True, True),
    "qwen3_coder": (False, True),
    "gemma4_v2": (False, True),
    "gemma4_v10": (True, True),
    "gptoss": (True, False),
    "lfm2_2_5_v4": (True, True),
    "lfm3_v2": (True, True),
    "mistral_medium_3_5_v2": (True, True),
    "muse_glimmer_v2": (True, True),
}
IN_OLLAMA = [name for name in FAMILIES if name not in ("gemma4_v2", "lfm3_v2", "muse_glimmer_v2")]


def write_tokenizer(folder, source, texts):
    """Its merges fit these texts, which keeps them short. Gemma 4's is in sentencepiece's style."""
    is_gemma = "<|turn>" in source
    special = ["<s>", "</s>", *sorted({*MARKER.findall(source), *re.findall(r'<\|"\|>', source)})]
    plain = [tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in source]
    pieces = re.split("|".join(map(re.escape, special + plain)), "</s>".join(texts))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.pre_tokenizers
    if is_gemma:
        special.append("<bos>")
        tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        pieces = "\n".join(pieces).replace("語", " ").split("\n")
    else:
        tokenizer.pre_tokenizer = steps.ByteLevel(add_prefix_space=False)
    alphabet = ["\n"] if is_gemma else steps.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if is_gemma:
        model = json.loads(tokenizer.to_str())["model"]
        vocabulary = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
        tokenizer.model = tokenizers.models.BPE(
            vocabulary, list(map(tuple, model["merges"])), byte_fallback=True
        )
        tokenizer.decoder = transformers.GemmaTokenizer().backend_tokenizer.decoder
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in plain])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<bos>" if is_gemma else "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    (folder / "chat_template.jinja").write_text(source)
    return tokenizer.get_vocab_size()


def learn(temper, folder, source, rows, *options):
    model, run, data = folder / "model", folder / "run", folder / "rows.jsonl"
    model.mkdir()
    on = switch_of(source, True)
    texts = [render(source, row["messages"], row.get("tools"), prompt=False, **on) for row in rows]
    size = write_tokenizer(model, source, texts)
    torch.manual_seed(0)
    shape = dict(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, head_dim=32
    )
    shape |= dict(num_key_value_heads=2, bos_token_id=None, eos_token_id=None, initializer_range=0.1)
    # Ollama reads Gemma 4's kind of tokenizer only for the families that it runs without llama.cpp.
    if "<|turn>" in source:
        config = transformers.Gemma3TextConfig(
            vocab_size=size, query_pre_attn_scalar=32, **shape | {"num_hidden_layers": 6}
        )
    else:
        config = transformers.LlamaConfig(vocab_size=size, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = "--steps 120 --lr 0.01 --rank 32 --valid 0 --train-embeddings --device cpu --threads 1".split()
    temper("train", model, data, "-o", run, *flags, *options)
    return run


@contextmanager
def client_of(run):
    command = [BUILD / "temper", "serve", run, "--device", "cpu", "--threads", "1", "--port", "0", "--json"]
    with subprocess.Popen([*command, "--streams", "1"], stdout=subprocess.PIPE, cwd=run.parent) as process:
        try:
            url = json.loads(process.stdout.readline())["url"] + "/v1"
            with openai.OpenAI(
                base_url=url, api_key="-", http_client=openai.DefaultHttpxClient(trust_env=False)
            ) as client:
                yield client
        finally:
            process.terminate()


def parts_of(message):
    functions = [call["function"] for call in message.get("tool_calls") or []]
    loaded = [(f["name"], json.loads(a) if isinstance(a := f["arguments"], str) else a) for f in functions]
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    return reasoning, message.get("content") or "", loaded


def trimmed_parts_of(message):
    reasoning, text, functions = parts_of(message)
    return reasoning.strip(), text.strip(), functions


@pytest.fixture
def tuned(temper, outside_data, tmp_path):
    def tune_in(name, first_call):
        """It learns an answer and some calls, both after reasoning if the template takes any."""
        source = (outside_data / "templates" / f"{name}.jinja").read_text()
        thinks, calls_twice = FAMILIES[name]
        thought = {"reasoning_content": THOUGHT} if thinks else {}
        system = {"role": "system", "content": "Sé breve."}
        rows = [
            {"messages": [system, user("Hi"), assistant("Yes, truly.", **thought)]},
            {
                "messages": [system, user("Go"), calls(first_call, *[SHORT] * calls_twice, **thought)],
                "tools": TOOLS,
            },
        ]
        history = [system, user("Go"), calls(BOOK, *[SHORT] * calls_twice, **thought)]
        history += [result("Booked")] * (1 + calls_twice)
        return SimpleNamespace(
            source=source, rows=rows, run=learn(temper, tmp_path, source, rows), history=history
        )

    return tune_in


@pytest.mark.parametrize("name", FAMILIES)
def test_temper_reads_reasoning_and_calls_whole_and_streamed(name, tuned, temper):
    tune = tuned(name, BOOK)
    with client_of(tune.run) as client:
        for row in tune.rows:
            asked = dict(model=str(tune.run), messages=row["messages"][1:-1], temperature=0, max_tokens=300)
            asked |= {"tools": row["tools"]} if "tools" in row else {}
            [choice] = client.chat.completions.create(**asked).choices
            assert parts_of(choice.message.to_dict()) == parts_of(row["messages"][-1])
            assert choice.finish_reason == ("tool_calls" if "tools" in row else "stop")
            with client.chat.completions.stream(**asked) as stream:
                [streamed] = stream.get_final_completion().choices
            assert parts_of(streamed.message.to_dict()) == parts_of(row["messages"][-1])
        # The answer goes back in as it came out.
        results = [
            {"role": "tool", "content": "Booked", "tool_call_id": call.id}
            for call in choice.message.tool_calls
        ]
        client.chat.completions.create(
            **asked | {"messages": [*asked["messages"], choice.message, *results], "max_tokens": 1}
        )

    answer = json.loads(
        temper("generate", tune.run, "-p", "Hi", "--temperature", 0, "--json", "--threads", 1).stdout
    )
    assert (answer["reasoning"], answer["text"]) == (THOUGHT * FAMILIES[name][0], "Yes, truly.")


@pytest.mark.parametrize("name", IN_OLLAMA)
def test_llama_cpp_and_ollama_read_the_export(name, tuned, temper, llama_cpp, ollama, subtests):  # noqa: F811
    tune = tuned(name, ("book", {"code": "Zoë"}))  # they do not read all of Python's escapes and truth values
    gguf = tune.run.parent / "tuned.gguf"
    temper("export", tune.run, "-o", gguf, "--format", "gguf", "--type", "f32", "--no-check", "--threads", 1)
    ollama.create("tuned", gguf.with_suffix(".Modelfile"))
    for think in [None, False] if switch_of(tune.source, True) else [None]:
        with subtests.test("Ollama's prompt", think=think):
            wanted = render(tune.source, tune.history, TOOLS, **switch_of(tune.source, think is None))
            if "gemma" in name:  # Ollama leaves it to the model to open its thoughts after a result
                wanted = wanted.replace("<s>", "<bos>").removesuffix("<|channel>thought\n")
            assert ollamas_prompt(ollama, tune.history, TOOLS, think=think) == wanted
    with llama_cpp.serve(gguf, context=2048) as server:
        for row in tune.rows:
            asked = {"messages": row["messages"][1:-1]} | ({"tools": row["tools"]} if "tools" in row else {})
            with subtests.test("llama.cpp"):
                answer = server.request("/v1/chat/completions", asked | {"temperature": 0, "max_tokens": 300})
                assert trimmed_parts_of(answer["choices"][0]["message"]) == parts_of(row["messages"][-1])
            with subtests.test("Ollama"):
                options = {"temperature": 0, "num_predict": 300}
                answer = ollama.post("chat", model="tuned", stream=False, options=options, **asked)
                assert trimmed_parts_of(answer["message"]) == parts_of(row["messages"][-1])


@pytest.mark.parametrize("name", ["qwen3_8_v2", "qwen3_thinking_2507", "gemma4_v10", "gptoss"])
def test_a_tune_on_plain_answers_gives_plain_answers(name, temper, outside_data, llama_cpp, ollama, tmp_path):  # noqa: F811
    source = (outside_data / "templates" / f"{name}.jinja").read_text()
    chat, kwargs = (
        [user("Hi"), assistant("Yes, truly.")],
        {"reasoning_effort": "low"} if name == "gptoss" else {},
    )
    run = learn(temper, tmp_path, source, [{"messages": chat, "chat_template_kwargs": kwargs}])
    assert temper("generate", run, "-p", "Hi", "--temperature", 0, "--threads", 1).stdout == "Yes, truly.\n"

    wanted = render(source, chat[:1], **switch_of(source, False), **kwargs).replace("<s>", "<bos>")
    gguf, merged = tmp_path / "tuned.gguf", tmp_path / "merged"
    temper("export", run, "-o", merged, "--format", "merged", "--no-check", "--threads", 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    assert tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, tokenize=False) == wanted
    temper("export", run, "-o", gguf, "--format", "gguf", "--no-check", "--threads", 1)
    ollama.create("tuned", gguf.with_suffix(".Modelfile"))
    assert ollamas_prompt(ollama, chat[:1], None) == wanted
    answer = ollama.post("chat", model="tuned", messages=chat[:1], stream=False, options={"temperature": 0})
    assert trimmed_parts_of(answer["message"]) == parts_of(chat[1])
    with llama_cpp.serve(gguf) as server:
        prompt = server.request("/apply-template", {"messages": chat[:1]})["prompt"]
        assert server.tokenize(prompt, add_special=True) == tokenizer(wanted).input_ids


@pytest.mark.parametrize("name", ["qwen3_8_v2", "gptoss"])
def test_an_exported_template_takes_reasoning_under_any_key(name, tuned, temper, tmp_path):
    tune = tuned(name, SHORT)
    temper("export", tune.run, "-o", tmp_path / "merged", "--format", "merged", "--no-check", "--threads", 1)
    # Not through apply_chat_template, which renames some keys itself.
    template = _compile_jinja_template((tmp_path / "merged" / "chat_template.jinja").read_text())
    for key in ("reasoning_content", "thinking", "reasoning"):
        renamed = [{k.replace("reasoning_content", key): v for k, v in m.items()} for m in tune.history]
        prompt = template.render(messages=renamed, tools=TOOLS, add_generation_prompt=True)
        assert THOUGHT in prompt and prompt == render(tune.source, tune.history, TOOLS)


def test_gemma_4_says_its_text_before_its_call(tuned, temper, tmp_path):
    """Given both in one message, its template writes the text after the result, and then no prompt."""
    tune = tuned("gemma4_v10", SHORT)
    together = [*tune.history[:2], calls(SHORT, content="Wait.", reasoning=THOUGHT), result("Booked")]
    apart = [*together[:2], assistant("Wait.", reasoning=THOUGHT), calls(SHORT), together[3]]
    wanted = render(tune.source, apart, TOOLS, enable_thinking=True).replace("<s>", "<bos>")
    assert training_prompts(temper, tune.run, [(together, TOOLS)], tmp_path) == [wanted]
    temper("export", tune.run, "-o", tmp_path / "merged", "--format", "merged", "--no-check", "--threads", 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert (
        tokenizer.apply_chat_template(together, TOOLS, add_generation_prompt=True, tokenize=False) == wanted
    )
