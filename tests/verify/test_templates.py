"""Real chat templates train each answer after the prompt that Transformers renders, up to a stop token."""

import json
import re

import jinja2
import pytest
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
    "block": {
        "messages": [
            m | {"content": "<think>\nMulling.\n</think>\n\n" + m["content"]} if i == 3 else m
            for i, m in enumerate(PLAIN)
        ]
    },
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
ROWS["thinking tools"] = ROWS["tools"] | {
    "messages": [
        m | {"reasoning": "Mulling."} if m["role"] == "assistant" else m for m in ROWS["tools"]["messages"]
    ]
}
REASONED = {"reasoning", "block", "thinking tools"}
# These have no place for reasoning.
THOUGHTLESS = re.compile(
    r"Qwen2.5|gemma[-3]|gemma4_v2|lfm2_v2|llama-Llama|Phi|Nemo|coder|instruct_2507|_vl|smolvlm"
)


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


def switch_of(source, on):
    """The variables that turn thinking on or off."""
    if "enable_thinking" in source:
        return {"enable_thinking": on}
    return {"reasoning_effort": "high" if on else "none"} if "[THINK]" in source else {}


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


def check_row(name, answers, source, markers, variables, must_think):
    row = ROWS[name]
    key = {}
    for candidate in ("reasoning", "thinking", "reasoning_content"):
        sample = [PLAIN[0], PLAIN[1] | {candidate: "Mulling."}]
        if name in REASONED and writes("Mulling.", source, sample, prompt=False, enable_thinking=True):
            key = {"reasoning": candidate}
    messages = [{key.get(k, k): value for k, value in m.items()} for m in row["messages"]]
    if name == "system" and not writes("Be terse.", source, messages[:2], **variables):
        assert not answers
        return
    if name in REASONED and not answers:
        assert not must_think
        return
    tools = row.get("tools")
    spelled = tools and not (
        writes("Seeks", source, messages[:1], tools=tools)
        and writes("keyring", source, messages[:3], tools=tools)
    )
    places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    for i, (before, answer) in zip(places, answers, strict=True):
        assert spelled or before == render(source, messages[:i], tools, **variables)
        assert messages[i]["content"].split("\n")[-1] in answer
        assert answer.endswith(tuple(markers))
        assert ("keyring" in answer) == ("tool_calls" in messages[i])
        assert ("Mulling." in answer) == ("Mulling." in str(messages[i]))
        assert answer.count("</think>") <= ("</think>" in source or (name == "block" and not key))
        if name not in REASONED and switch_of(source, False).items() & variables.items():
            assert "think" not in answer.lower() and "thought" not in answer
            assert "effort is set" not in before and "<|think|>" not in before
        assert "date" not in answer.lower() and not answer.endswith(
            "<|end|>" if "<|return|>" in source else "\0"
        )


def check_template(temper, source, folder):
    markers = write_model(folder, source)
    for mode in [None, "on", "off"] if switch_of(source, True) else [None]:
        answers = trained_answers(temper, folder, ["--thinking", mode] if mode else [])
        must_think = mode != "off" and not THOUGHTLESS.search(folder.name)
        for name in ROWS:
            variables = switch_of(source, mode == "on" if mode else name in REASONED)
            try:
                check_row(name, answers[name], source, markers, variables, must_think)
            except (AssertionError, ValueError) as error:
                error.add_note(f"{folder.name}: the row {name}, with thinking {mode}")
                raise


def test_every_template_trains_each_answer_after_its_prompt(temper, outside_data, tmp_path, subtests):
    files = sorted((outside_data / "templates").glob("*.jinja"))
    assert len(files) >= 10
    for file in files:
        with subtests.test(file.stem):
            check_template(temper, file.read_text(), tmp_path / file.stem)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("qwen3_6_v2", {"preserve_thinking": True}),
        ("qwen3_8_v2", {"reasoning_effort": "low", "preserve_thinking": False}),
        ("gptoss", {"reasoning_effort": "high", "model_identity": "A guide.", "builtin_tools": ["python"]}),
        ("lfm3_v2", {"preserve_thinking": True}),
        ("muse_glimmer_v2", {"reasoning_strength": "low", "current_date": "2001-02-03"}),
    ],
)
def test_kwargs_of_a_flag_or_a_row_reach_the_template(temper, outside_data, tmp_path, name, kwargs):
    source = (outside_data / "templates" / f"{name}.jinja").read_text()
    write_model(tmp_path, source)
    row = {"messages": [m | {"reasoning_content": "Hm."} if i % 2 else m for i, m in enumerate(PLAIN)]}
    wanted = render(source, row["messages"][:3], **kwargs)
    assert wanted != render(source, row["messages"][:3])
    for own, flags in [
        ({"chat_template_kwargs": kwargs}, []),
        ({}, ["--chat-template-kwargs", json.dumps(kwargs)]),
    ]:
        (tmp_path / "row.jsonl").write_text(json.dumps(row | own))
        lines = temper("preview", tmp_path, tmp_path / "row.jsonl", "--json", *flags).stdout.splitlines()
        last = json.loads(lines[-1])
        assert last["text"][: last["text"].rindex(last["trained"][-1])] == wanted
