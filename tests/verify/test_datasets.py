"""Real datasets and chat templates, against Transformers, pyarrow and Python's csv module."""

import csv
import gzip
import json
import shutil
from functools import partial

import numpy
import pyarrow.parquet
import pytest
import transformers
from conftest import ROOT

# Each template's closing token, and whether it has a place for tools.
TEMPLATES = {
    "HuggingFaceTB-SmolLM3-3B": ("<|im_end|>", False),
    "Qwen-Qwen2.5-7B-Instruct": ("<|im_end|>", True),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("<｜end▁of▁sentence｜>", False),
    "gemma3": ("<end_of_turn>", False),
    "google-gemma-2-2b-it": ("<end_of_turn>", False),
    "meta-llama-Llama-3.1-8B-Instruct": ("<|eot_id|>", True),
    "meta-llama-Llama-3.2-3B-Instruct": ("<|eot_id|>", True),
    "microsoft-Phi-3.5-mini-instruct": ("<|end|>", False),
    "mistralai-Mistral-Nemo-Instruct-2407": ("</s>", True),
    "qwen3": ("<|im_end|>", True),
}
QWEN = "Qwen-Qwen2.5-7B-Instruct"
FIXTURE = ROOT / "tests" / "fixtures" / "tokenizers" / "smollm2"

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find",
            "description": "Finds <é>",
            "parameters": {"z": {"type": "string"}, "a": 1},
        },
    }
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "find", "arguments": {"z": "key", "a": [1.5]}},
}


def chat(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]


TOOL_CHAT = [
    *chat("Find it."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "mat", "tool_call_id": "abcdefghi"},
    {"role": "assistant", "content": "Under the mat."},
]


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def preview(temper, model, data):
    return [json.loads(line) for line in temper("preview", model, data, "--json").stdout.splitlines()]


def tokenizer_with(name, outside_data, folder):
    """A small byte-level tokenizer with a real template, saved in `folder`."""
    closing = TEMPLATES[name][0]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(FIXTURE / "tokenizer.json"),
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=[closing],
        chat_template=(outside_data / "templates" / f"{name}.jinja").read_text(),
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def answers_of(examples):
    """Each trained span with all the text before it, in the conversation's order."""
    found = []
    for example in examples:
        end = len(example["text"])
        for span in reversed(example["trained"]):
            end = example["text"].rindex(span, 0, end)
            found.append((example["text"][:end], span))
    return sorted(found, key=lambda answer: len(answer[0]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_render_as_in_transformers(temper, outside_data, tmp_path, name):
    tokenizer = tokenizer_with(name, outside_data, tmp_path)
    closing, takes_tools = TEMPLATES[name]
    turns = chat("Où? [/INST]", "Here.", "Sure?", "Yes.", "Thanks!", "Bye.")
    rows = [{"messages": turns[:2]}, {"messages": turns}]
    if "gemma-2" not in name:
        rows.append({"messages": [{"role": "system", "content": "Be brief."}, *turns]})
    if takes_tools:
        rows += [{"messages": TOOL_CHAT, "tools": TOOLS}, {"messages": turns, "tools": TOOLS}]
    examples = preview(temper, tmp_path, write_lines(tmp_path / "rows.jsonl", rows))

    for line, row in enumerate(rows, 1):
        messages = row["messages"]
        options = dict(tools=row.get("tools"), enable_thinking=False, tokenize=False)  # no row has reasoning
        render = partial(tokenizer.apply_chat_template, **options)
        mine = [example for example in examples if example["line"] == line]
        places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        for i, (before, answer) in zip(places, answers_of(mine), strict=True):
            assert before == render(messages[:i], add_generation_prompt=True)
            assert answer.endswith(messages[i]["content"] + closing)
            assert answer.removeprefix("\n</think>\n\n") in render(messages[: i + 1])
            assert (before + answer).count("<think>") == (before + answer).count("</think>")
        if render(messages).startswith(render(messages[:-1], add_generation_prompt=True)):
            assert mine[-1]["text"] == render(messages)


@pytest.mark.parametrize("name", [name for name, (_, takes_tools) in TEMPLATES.items() if not takes_tools])
def test_tools_that_transformers_would_drop_are_written_as_text(temper, outside_data, tmp_path, name):
    render = partial(tokenizer_with(name, outside_data, tmp_path).apply_chat_template, tokenize=False)
    messages = chat("a", "b")
    assert render(messages, tools=TOOLS) == render(messages)
    rows = rows_in(outside_data / "datasets" / "tool-calls.jsonl")
    if "gemma-2" in name:  # it refuses a system message
        rows = [row | {"messages": row["messages"][1:]} for row in rows]
    examples = preview(temper, tmp_path, write_lines(tmp_path / "rows.jsonl", rows))
    for example, row in zip(examples, rows, strict=True):
        assert all(tool["function"]["description"] in example["text"] for tool in row["tools"])
        for call in row["messages"][-1].get("tool_calls", []):
            assert call["function"]["name"] in example["trained"][-1]

    data = write_lines(tmp_path / "rows.jsonl", [{"messages": TOOL_CHAT, "tools": TOOLS}])
    (_, call), (before, answer) = answers_of(preview(temper, tmp_path, data))
    closing = TEMPLATES[name][0]
    assert call.endswith('{"name":"find","arguments":{"z":"key","a":[1.5]}}\n</tool_call>' + closing)
    assert "<tool_response>\nmat\n</tool_response>" in before
    assert answer.endswith("Under the mat." + closing)


@pytest.mark.parametrize("name", [name for name, (_, takes_tools) in TEMPLATES.items() if takes_tools])
def test_openai_spellings_render_as_the_plain_form(temper, outside_data, tmp_path, name):
    tokenizer = tokenizer_with(name, outside_data, tmp_path)
    call = CALL | {"function": {"name": "find", "arguments": '{"z":"key","a":[1.5]}'}}
    messages = [{"name": None, "tool_calls": None} | message for message in TOOL_CHAT]
    messages[0]["content"] = [{"type": "text", "text": "Find "}, {"type": "text", "text": "it."}]
    messages[1] |= {"content": None, "tool_calls": [call]}
    data = write_lines(tmp_path / "rows.jsonl", [{"messages": messages, "tools": TOOLS}])
    wanted = tokenizer.apply_chat_template(TOOL_CHAT, tools=TOOLS, tokenize=False)
    assert preview(temper, tmp_path, data)[-1]["text"] == wanted


def test_each_kind_of_dataset_trains_with_no_flags(temper, outside_data, tmp_path):
    model = tmp_path / "model"
    tokenizer = tokenizer_with(QWEN, outside_data, model)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    ).save_pretrained(model)
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "a", "completion": "b"}])
    names = ["alpaca.json", "sharegpt.json", "gsm8k-messages.jsonl", "gsm8k_test.jsonl"]
    names += ["svamp.jsonl", "tool-calls.jsonl", "wikisql-valid.jsonl"]
    for file in [*(outside_data / "datasets" / name for name in names), pairs]:
        run = tmp_path / file.stem
        temper("train", model, file, "-o", run, "--steps", 1, "--device", "cpu")
        data = json.loads((run / "run.json").read_text())["data"]
        assert data["rows_trained"] + data["rows_held_out"] == len(rows_in(file))


def rows_in(file):
    text = file.read_text()
    return json.loads(text) if file.suffix == ".json" else [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize(
    "name",
    ["alpaca.json", "sharegpt.json", "gsm8k-messages.jsonl", "tool-calls.jsonl", "wikisql-valid.jsonl"],
)
def test_each_format_gives_the_same_ids(temper, outside_data, tmp_path, name):
    model, folder = tmp_path / "model", tmp_path / "data"
    tokenizer_with(QWEN, outside_data, model)
    rows = rows_in(outside_data / "datasets" / name)[:60]
    folder.mkdir()
    write_lines(folder / "rows.jsonl", rows)
    (folder / "rows.json").write_text(json.dumps(rows, indent=2, ensure_ascii=False))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=25)
    for extension, dialect in [("csv", "excel"), ("tsv", "excel-tab")]:
        with (folder / f"rows.{extension}").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), dialect=dialect)
            writer.writeheader()
            for row in rows:
                writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    # pandas writes a list as Python prints it, or as numpy does if the table came from Arrow.
    for stem, container in [("python", list), ("numpy", partial(numpy.array, dtype=object))]:
        with gzip.open(folder / f"{stem}.csv.gz", "wt", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
            writer.writeheader()
            for row in rows:
                writer.writerow({k: container(v) if isinstance(v, list) else v for k, v in row.items()})
    with pyarrow.CompressedOutputStream(str(folder / "wrapped.json.zst"), "zstd") as stream:
        stream.write(json.dumps({"version": 1, "data": rows}).encode())
    columns = {key: {str(i): row[key] for i, row in enumerate(rows)} for key in rows[0]}
    (folder / "columns.json").write_text(json.dumps(columns))

    by_file: dict[str, list] = {}
    for example in preview(temper, model, folder):
        by_file.setdefault(example["file"], []).append((example["ids"], example["trained"]))
    assert len(by_file) == 9
    wanted = by_file[str(folder / "rows.jsonl")]
    assert len(wanted) == len(rows)
    for path, examples in by_file.items():
        assert examples == wanted, path


def test_parquet_adds_no_null_keys_to_tools(temper, outside_data, tmp_path):
    tokenizer = tokenizer_with(QWEN, outside_data, tmp_path)
    rows = [{"messages": chat("a", "b"), "tools": [{"name": "f", "parameters": {key: 1}}]} for key in "xy"]
    table = pyarrow.Table.from_pylist(rows)
    assert table.to_pylist() != rows
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert [example["text"] for example in preview(temper, tmp_path, tmp_path / "rows.parquet")] == [
        tokenizer.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False) for row in rows
    ]


def test_a_split_conversation_is_held_out_whole(temper, outside_data, tmp_path):
    model = tmp_path / "model"
    shutil.copytree(outside_data / "stories260K", model, copy_function=shutil.copyfile)
    model.chmod(0o755)
    template = (outside_data / "templates" / "qwen3.jinja").read_text().replace("<|im_end|>", "</s>")
    (model / "chat_template.jinja").write_text(template)
    data = write_lines(tmp_path / "rows.jsonl", [{"messages": chat(n, *"bcdef")} for n in "wxyz"])
    done = temper("train", model, data, "--valid", 0.3, "--dry-run", "--device", "cpu")
    assert "9 rows to train on" in done.stderr
    assert "3 held out" in done.stderr
