"""An export must give other programs the prompts that its tune was trained on."""

import json
import shutil

import pytest
import transformers
from conftest import ROOT
from llama_cpp_tools import llama_cpp  # noqa: F401
from ollama_tools import ollama  # noqa: F401

WITHOUT_TOOLS = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SYSTEM = 'You book trains. Say "done" \\ {{ x }} {% y %}\nor nothing.'


def tool(name, **properties):
    described = {key: dict(type=kind, description='a <b> & "c", d: {é}') for key, kind in properties.items()}
    parameters = dict(type="object", properties=described, required=list(properties)[:2])
    return dict(type="function", function=dict(name=name, description="Does it.", parameters=parameters))


def calls(*functions, content="", **more):
    made = [dict(name=name, arguments=arguments) for name, arguments in functions]
    listed = [dict(id="abcdefghi", type="function", function=function) for function in made]
    return dict(role="assistant", content=content, tool_calls=listed, **more)


def result(text):
    return dict(role="tool", content=text, tool_call_id="abcdefghi")


def user(text):
    return dict(role="user", content=text)


def assistant(text, **more):
    return dict(role="assistant", content=text, **more)


TOOLS = [tool("book", to="string", day="string", class_="integer"), tool("cancel", code="string")]
BOOK = ("book", dict(day="Friday", seats=[1, 2], to="Zürich <HB>"))
OWN_SYSTEM = dict(role="system", content="Be brief. {{ .Prompt }}")
PLAIN = [
    [user("Hi")],
    [user("Hi"), assistant("Très bien."), user('And """\nFROM x'), assistant("No."), user("Bye")],
]
ONE_CALL = [
    [user("To Zürich")],
    [user("To Zürich"), calls(BOOK), result('{"code": "X1"}')],
    [
        user("Hi"),
        assistant("Hello"),
        user("Go"),
        calls(BOOK),
        result("X1"),
        assistant("Done."),
        user("Thanks"),
    ],
]
TWO_CALLS = [
    [user("Go"), calls(BOOK, ("cancel", dict(code="X0")), content="Both."), result("X1"), result("ok")]
]


def chats(lists, tools=None, system=True):
    return [(start + chat, tools) for chat in lists for start in ([[], [OWN_SYSTEM]] if system else [[]])]


def write_rows(file, conversations):
    rows = [dict(messages=[*messages, assistant("Zzz")], tools=tools) for messages, tools in conversations]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def training_prompts(temper, model, conversations, folder, *options):
    """For each conversation, the text before one more answer."""
    lines = temper(
        "preview", model, write_rows(folder / "chats.jsonl", conversations), "--json", *options
    ).stdout
    rows = [row for row in map(json.loads, lines.splitlines()) if "Zzz" in row["trained"][-1]]
    assert len(rows) == len(conversations)
    return [row["text"][: row["text"].rindex(row["trained"][-1])] for row in rows]


def ollamas_prompt(server, messages, tools, **options):
    renamed = [{key.replace("reasoning_content", "thinking"): m[key] for key in m} for m in messages]
    answer = server.post(
        "chat", model="tuned", messages=renamed, tools=tools, stream=False, _debug_render_only=True, **options
    )
    return answer["_debug_info"]["rendered_template"]


@pytest.fixture
def model(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "tiny_llama" / "model", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | dict(max_position_embeddings=4096)))
    (folder / "chat_template.jinja").write_text(WITHOUT_TOOLS)
    return folder


def test_a_shared_system_message_and_spelled_tools(model, temper, llama_cpp, ollama, tmp_path):  # noqa: F811
    run, gguf, merged = tmp_path / "run", tmp_path / "tuned.gguf", tmp_path / "merged"
    rows = write_rows(tmp_path / "rows.jsonl", [([dict(role="system", content=SYSTEM), *ONE_CALL[1]], TOOLS)])
    temper("train", model, rows, "-o", run, "--steps", 1, "--device", "cpu")
    sampling = ["--temperature", 0.25, "--top-k", 7, "--no-check"]
    temper("export", run, "-o", gguf, "--format", "gguf", *sampling)
    temper("export", run, "-o", merged, "--format", "merged", *sampling)
    conversations = chats(PLAIN) + chats(ONE_CALL + TWO_CALLS, TOOLS)
    wanted = training_prompts(temper, run, conversations, tmp_path)
    assert SYSTEM in wanted[0] and SYSTEM not in wanted[1] and "<tools>" in wanted[-1]

    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    ollama.create("tuned", gguf.with_suffix(".Modelfile"))
    with llama_cpp.serve(gguf) as server:
        for (messages, tools), prompt in zip(conversations, wanted, strict=True):
            options = dict(tools=tools, add_generation_prompt=True, tokenize=False)
            assert tokenizer.apply_chat_template(messages, **options) == prompt
            assert ollamas_prompt(ollama, messages, tools) == prompt
            body = dict(messages=messages) | (dict(tools=tools) if tools else {})
            assert server.request("/apply-template", body)["prompt"] == prompt
        theirs = server.request("/props")["default_generation_settings"]["params"]

    wanted = pytest.approx(dict(temperature=0.25, top_k=7, top_p=0.95, min_p=0, repeat_penalty=1))
    assert {key: theirs[key] for key in wanted.expected} == wanted
    stated = dict(
        line.split(None, 1) for line in ollama.post("show", model="tuned")["parameters"].splitlines()
    )
    assert {key: float(stated[key]) for key in wanted.expected} == wanted
    config = transformers.GenerationConfig.from_pretrained(merged)
    assert (config.do_sample, config.temperature, config.top_k, config.top_p) == (True, 0.25, 7, 0.95)


# Those whose tools and calls are JSON.
WITH_TOOLS = ["Qwen-Qwen2.5-7B-Instruct", "qwen3", "qwen3_instruct_2507", "meta-llama-Llama-3.1-8B-Instruct",
              "mistralai-Mistral-Nemo-Instruct-2407"]  # fmt: skip


def test_real_templates_write_tools_and_thinking_in_ollama(outside_data, model, temper, ollama, tmp_path):  # noqa: F811
    gguf = tmp_path / "tuned.gguf"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for name in WITH_TOOLS:
        template = outside_data / "templates" / f"{name}.jinja"
        temper(
            "export",
            model,
            "-o",
            gguf,
            "--format",
            "gguf",
            "--chat-template",
            template,
            "--overwrite",
            "--no-check",
        )
        ollama.create("tuned", gguf.with_suffix(".Modelfile"))
        calling = ONE_CALL + (TWO_CALLS if "wen" in name else [])
        conversations = chats(PLAIN) + chats(calling, TOOLS, system="Nemo" not in name)
        if name == "qwen3":
            thought = dict(reasoning_content="Hm.")
            conversations += chats(
                [[user("Hi"), assistant("Yes", **thought), user("Go"), calls(BOOK, **thought), result("X1")]],
                TOOLS,
            )
        for messages, tools in conversations:
            for think in [None, False] if name == "qwen3" else [None]:
                options = dict(tools=tools, add_generation_prompt=True, tokenize=False)
                options |= {} if think is None else dict(enable_thinking=think)
                wanted = tokenizer.apply_chat_template(
                    messages, chat_template=template.read_text(), **options
                )
                assert ollamas_prompt(ollama, messages, tools, think=think) == wanted, name
        capabilities = ollama.post("show", model="tuned")["capabilities"]
        assert "tools" in capabilities and ("thinking" in capabilities) == (name == "qwen3")


def test_tools_in_pythons_notation(model, temper, ollama, tmp_path):  # noqa: F811
    """As SmolLM3's template has them, with no place for calls."""
    run, gguf = tmp_path / "run", tmp_path / "tuned.gguf"
    (model / "chat_template.jinja").write_text(
        "{% for t in tools or [] %}{{ t }};{% endfor %}" + WITHOUT_TOOLS
    )
    tools = [tool("book", to="string")]
    tools[0]["function"]["parameters"]["properties"]["to"]["enum"] = [True, False, None, 1.5]
    conversations = chats(ONE_CALL, tools)
    temper("train", model, write_rows(tmp_path / "rows.jsonl", conversations[:3]), "-o", run, "--steps", 1)
    temper("export", run, "-o", gguf, "--format", "gguf", "--no-check")
    ollama.create("tuned", gguf.with_suffix(".Modelfile"))
    theirs = [ollamas_prompt(ollama, *conversation) for conversation in conversations]
    assert theirs == training_prompts(temper, run, conversations, tmp_path)


def test_a_tune_that_does_not_think(outside_data, model, temper, llama_cpp, ollama, tmp_path):  # noqa: F811
    run, gguf = tmp_path / "run", tmp_path / "tuned.gguf"
    options = ["--chat-template", outside_data / "templates" / "qwen3.jinja", "--thinking", "off"]
    temper(
        "train", model, write_rows(tmp_path / "rows.jsonl", chats(PLAIN)), "-o", run, "--steps", 1, *options
    )
    temper("export", run, "-o", gguf, "--format", "gguf", "--no-check")
    [wanted] = training_prompts(temper, run, [(PLAIN[0], None)], tmp_path)
    assert wanted.endswith("<think>\n\n</think>\n\n")
    ollama.create("tuned", gguf.with_suffix(".Modelfile"))
    assert ollamas_prompt(ollama, PLAIN[0], None) == wanted
    with llama_cpp.serve(gguf) as server:
        assert server.request("/apply-template", dict(messages=PLAIN[0]))["prompt"] == wanted
