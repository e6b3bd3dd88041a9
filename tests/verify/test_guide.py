"""The guide, on real weights and with default options: the tune learns, and its exports keep it."""

import json
import random
import runpy

import pytest
from conftest import ROOT
from ollama_tools import ollama  # noqa: F401

EXAMPLES = ROOT / "examples"
ONE_THREAD = ["--threads", 1]  # other checks run beside this one


@pytest.fixture(scope="module")
def unseen():
    """Thirty requests that the example's rows lack, with their answers."""
    make_row, rng, rows = runpy.run_path(EXAMPLES / "make_home_commands.py")["make_row"], random.Random(1), {}
    seen = (EXAMPLES / "home_commands.jsonl").read_text()
    while len(rows) < 30:
        request, answer = make_row(rng)
        if json.dumps(request) not in seen:
            rows[request] = answer
    return rows


def test_a_default_run_is_right_and_so_are_its_exports(smollm, unseen, temper, ollama, tmp_path):  # noqa: F811
    def greedy(model):
        lines = "".join(f"{request}\n/clear\n" for request in unseen)
        done = temper("chat", model, "--temperature", 0, "--json", *ONE_THREAD, stdin=lines)
        return [json.loads(line)["text"] for line in done.stdout.splitlines()]

    def agreeing(answers, others):
        return sum(a == b for a, b in zip(answers, others, strict=True))

    run, gguf, merged = tmp_path / "home", tmp_path / "home.gguf", tmp_path / "merged"
    temper("train", smollm, EXAMPLES / "home_commands.csv", "-o", run, *ONE_THREAD)
    ours, wanted = greedy(run), list(unseen.values())
    assert agreeing(ours[:20], wanted[:20]) >= 18
    temper("export", run, "-o", merged, "--format", "merged", *ONE_THREAD)
    assert agreeing(greedy(merged), ours) >= 29

    temper("export", run, "-o", gguf, "--format", "gguf", "--temperature", 0, *ONE_THREAD)
    ollama.create("home", gguf.with_suffix(".Modelfile"))
    options = dict(model="home", stream=False, options=dict(num_thread=1))
    theirs = [ollama.post("generate", prompt=request, **options)["response"] for request in unseen]
    assert agreeing(theirs, ours) >= 29
    answer = ollama.post("generate", prompt="Turn on the attic heater.", **options)["response"]
    assert answer == '{"room": "attic", "device": "heater", "action": "on"}'
