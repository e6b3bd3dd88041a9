"""A real mixture of experts: it answers as in Transformers, learns, and keeps the tune in llama.cpp."""

import json

import transformers
from conftest import ROOT
from llama_cpp_tools import llama_cpp  # noqa: F401

COMMANDS = (ROOT / "examples" / "home_commands.jsonl").read_text().splitlines(keepends=True)
ON_ONE_THREAD = ["--device", "cpu", "--threads", 1, "--json"]  # other checks run beside this one
SYSTEM = "Home"  # the template's own would be half of each row


def greedy(temper, model, question, count):
    done = temper("generate", model, "-p", question, "--temperature", 0, "-n", count, *ON_ONE_THREAD)
    return json.loads(done.stdout)["text"]


def test_greedy_text_is_transformers(temper, granite):
    question = "Why is the sky blue?"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(granite)
    model = transformers.AutoModelForCausalLM.from_pretrained(granite, dtype="float32")
    messages = [dict(role="user", content=question)]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert greedy(temper, granite, question, 24) == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_short_run_learns_and_answers_from_gguf(temper, granite, llama_cpp, tmp_path):  # noqa: F811
    rows, held_out, run, file = (
        tmp_path / name for name in ("rows.jsonl", "held_out.jsonl", "run", "home.gguf")
    )
    rows.write_text("".join(COMMANDS[:20]))
    held_out.write_text("".join(COMMANDS[-2:]))
    done = temper("train", granite, rows, "-o", run, "--valid", held_out, "--system", SYSTEM, "--epochs", 1,
                  "--batch-size", 2, "--lr", 1e-3, "--eval-every", 0, *ON_ONE_THREAD)  # fmt: skip
    result = json.loads(done.stdout)
    assert result["valid_loss_after"] < 0.2 * result["valid_loss_before"]

    question, answer = "Turn on the attic heater.", '{"room": "attic", "device": "heater", "action": "on"}'
    assert greedy(temper, run, question, 32) == answer
    temper("export", run, "-o", file, "--format", "gguf", "--type", "q8_0", "--no-check", *ON_ONE_THREAD)
    with llama_cpp.serve(file) as server:
        messages = [dict(role="system", content=SYSTEM), dict(role="user", content=question)]
        theirs = server.request("/v1/chat/completions", dict(messages=messages, temperature=0, max_tokens=32))
    assert theirs["choices"][0]["message"]["content"] == answer
    file.unlink()
