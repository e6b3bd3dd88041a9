"""Real chat templates train each answer after the prompt that Transformers renders, up to a stop token."""

import json
import re

import jinja2
from conftest import ROOT
from transformers.utils.chat_template_utils import render_jinja_template

MARKER = re.compile(r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[e~\[")
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "What"}}}
TOOLS = [{"type": "function", "function": {"name": "seek", "description": "Seeks", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "seek", "arguments": {"item": "keyring"}}}
PLAIN = [
    {"role": "user", "content": "Où?"},
    {"role": "assistant", "content": "Yonder."},
    {"role": "user", "content": "Truly?"},
    {"role": "assistant", "content": "Verily."},
]
ROWS = {
    "plain": {"messages": PLAIN},
    "long": {"messages": [m | {"content": m["content"] + str(i)} for i, m in enumerate(PLAIN * 3)]},
    "system": {"messages": [{"role": "system", "content": "Be terse."}, *PLAIN]},
    "reasoning": {"messages": [m | {"reasoning": "Mulling."} if i % 2 else m for i, m in enumerate(PLAIN)]},
    "tools": {
        "tools": TOOLS,
        "messages": [
            PLAIN[0],
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "doormat", "tool_call_id": "abcdefghi", "name": "seek"},
            *PLAIN[1:],
        ],
    },
}


def render(source, messages, tools=None, prompt=True, **variables):
    """What Transformers gives. Templates for vision models take only lists of parts."""

    def text_of(messages):
        texts, _ = render_jinja_template(
            [messages],
            tools,
            None,
            source,
            False,
            False,
            prompt,
            bos_token="<s>",
            eos_token="</s>",
            **variables,
        )
        return texts[0]

    text = text_of(messages)
    if any(message["content"] in text for message in messages if message["role"] == "user"):
        return text
    return text_of([m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages])


def write_model(folder, source):
    """A byte-level tokenizer whose special tokens are the template's markers. Its only EOS is </s>."""
    tokenizer = json.loads((ROOT / "tests/fixtures/tokenizers/smollm2/tokenizer.json").read_text())
    markers = {"<s>", "</s>", *MARKER.findall(source), *MARKER.findall(render(source, PLAIN))}
    settings = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": sorted(markers)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(source)
    return markers


def trained_answers(temper, folder, flags):
    """By row: each trained span with the text before it, in order. Refused rows have none."""
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in ROWS.values()))
    done = temper("preview", folder, data, "--json", "--skip-bad-rows", "--max-length", 100_000, *flags)
    answers = {name: [] for name in ROWS}
    for example in map(json.loads, done.stdout.splitlines()):
        before = ""
        for span in example["spans"]:
            if span["trained"]:
                answers[list(ROWS)[example["line"] - 1]].append((before, span["text"]))
            before += span["text"]
    for found in answers.values():
        found.sort(key=lambda answer: sum(answer[0].count(text) for text in ("Où?", "Truly?", "doormat")))
    return answers


def writes(text, source, messages, **arguments):
    try:
        return text in render(source, messages, **arguments)
    except (jinja2.TemplateError, TypeError):
        return False


def check_row(name, answers, source, markers, variables):
    row = ROWS[name]
    key = {}
    for candidate in ("reasoning", "thinking", "reasoning_content"):
        sample = [PLAIN[0], PLAIN[1] | {candidate: "Mulling."}]
        if name == "reasoning" and writes("Mulling.", source, sample, prompt=False, enable_thinking=True):
            key = {"reasoning": candidate}
    messages = [{key.get(k, k): value for k, value in m.items()} for m in row["messages"]]
    if name == "system" and not writes("Be terse.", source, messages[:2], **variables):
        assert not answers
        return
    if name == "reasoning" and not answers:
        finished = render(source, messages[:2], prompt=False, **variables)
        assert "Mulling." not in finished or not finished.startswith(
            render(source, messages[:1], **variables)
        )
        return
    tools = row.get("tools")
    spelled = tools and not (
        writes("Seeks", source, messages[:1], tools=tools)
        and writes("keyring", source, messages[:3], tools=tools)
    )
    places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    for i, (before, answer) in zip(places, answers, strict=True):
        assert spelled or before == render(source, messages[:i], tools, **variables)
        assert messages[i]["content"] in answer
        assert answer.endswith(tuple(markers))
        assert ("keyring" in answer) == ("tool_calls" in messages[i])
        assert ("Mulling." in answer) == (name == "reasoning")
        assert answer.count("</think>") <= 1


def check_template(temper, source, folder):
    markers = write_model(folder, source)
    modes = {None: {}}
    if "enable_thinking" in source:
        modes |= {"on": {"enable_thinking": True}, "off": {"enable_thinking": False}}
    for mode, variables in modes.items():
        answers = trained_answers(temper, folder, ["--thinking", mode] if mode else [])
        for name in ROWS:
            try:
                check_row(name, answers[name], source, markers, variables)
            except (AssertionError, ValueError) as error:
                error.add_note(f"{folder.name}: the row {name}, with thinking {mode}")
                raise


def test_every_template_trains_each_answer_after_its_prompt(temper, outside_data, tmp_path):
    files = sorted((outside_data / "templates").glob("*.jinja"))
    assert len(files) >= 10
    for file in files:
        check_template(temper, file.read_text(), tmp_path / file.stem)
