"""The page in Chromium: runs, from an upload to an export."""

# ruff: noqa: F811

import csv
import json
import re
import shutil
import tarfile

import pytest
from playwright.sync_api import expect
from web_tools import (  # noqa: F401
    ANSWER,
    ENDLESS,
    MARKUP,
    PATIENCE_S,
    TINY,
    Server,
    ask,
    browser,
    button,
    expect_state,
    fill_in,
    go,
    inspect,
    page,
    region,
    saved,
    server,
    until,
)


def test_from_a_csv_file_to_an_export(page, server, temper, tmp_path):
    rows = [(f"Say {ANSWER} {number}", ANSWER) for number in range(23)]
    with open(tmp_path / "my lamps.csv", "w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), (MARKUP, ANSWER), *rows])
    server.start()
    page.goto(server.page_url)
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    inspect(page, "empty")

    go(page, "New run")
    expect(page.get_by_label("Base model")).to_have_value("HuggingFaceTB/SmolLM2-135M-Instruct")
    fill_in(page, Base_model="tiny")
    with page.expect_file_chooser() as chooser:
        button(page, "Upload files").click()
    chooser.value.set_files(tmp_path / "my lamps.csv")
    shown = region(page, "Preview").get_by_role("listitem")
    expect(shown.first).to_contain_text(MARKUP)
    assert (server.workspace / "uploads/my lamps.csv").read_bytes() == (
        tmp_path / "my lamps.csv"
    ).read_bytes()
    # The answer is in the question too, where it is not trained.
    turn = f"<|im_start|>user\n{rows[0][0]}<|im_end|>\n<|im_start|>assistant\n"
    assert shown.nth(1).locator("pre").inner_html() == as_html(turn, f"{ANSWER}<|im_end|>", "\n")
    button(page, "Next").click()
    expect(shown.last).to_contain_text(rows[-1][0])

    fill_in(page, Steps=ENDLESS, Learning_rate="fast")
    expect(region(page, "Memory plan").get_by_role("alert")).to_contain_text("got 'fast'")
    fill_in(page, Learning_rate="0.01", Run_name="endless")
    data = server.workspace / "uploads/my lamps.csv"
    planned = temper("train", TINY / "model", data, "--dry-run", "--json", "--device", "cpu", "--threads", 1)
    total = json.loads(planned.stdout)["bytes"]["total"]
    unit = 2**20 if total >= 2**20 else 2**10
    expect(page.locator(".total b")).to_be_visible()
    assert float(page.locator(".total b").inner_text().split()[0]) == pytest.approx(total / unit, rel=0.01)
    inspect(page, "new")
    button(page, "Start training").click()

    expect_state(page, "Running")
    line = region(page, "Loss").locator("path").first
    expect(line).not_to_have_attribute("d", line.get_attribute("d"))
    expect(region(page, "Speed")).to_contain_text("tokens/s")
    expect(region(page, "Log")).to_contain_text("Held-out loss before")

    # The run outlives the server, and the next server finds it.
    server.kill()
    expect(page.locator("#offline")).to_be_visible()
    before = len(server.steps("endless"))
    until(lambda: len(server.steps("endless")) > before)
    server.start()
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.get_by_role("dialog")).to_contain_text("makes a new one each time")
    page.get_by_label("Address or token").fill(server.page_url)
    page.keyboard.press("Enter")
    button(page, "Stop").click()
    expect_state(page, "Stopped")
    stopped = server.steps("endless")[-1]
    expect(region(page, "Loss")).to_contain_text(f"Step {stopped:,}:")

    expect(button(page, "Resume")).to_be_focused()
    page.keyboard.press("Enter")
    expect(region(page, "Log")).to_contain_text(f"Resuming after step {stopped} of")
    expect(region(page, "Loss")).not_to_contain_text(f"Step {stopped:,}:")
    button(page, "Stop").click()
    expect_state(page, "Stopped")
    steps = server.steps("endless")
    assert steps == list(range(1, len(steps) + 1)) and len(steps) > stopped
    first = json.loads((server.workspace / "endless/metrics.jsonl").read_text().split("\n")[0])
    region(page, "Loss").get_by_role("img").press("Home")
    expect(region(page, "Loss")).to_contain_text(f"Step 1: {first['loss']:.4f}")

    # The step at which that run stopped is chance, and its loss has spikes. Answers need a run of set length.
    go(page, "New run")
    page.get_by_label("Dataset").select_option("uploads/my lamps.csv")
    fill_in(page, Base_model="tiny", Steps="400", Learning_rate="0.01", Run_name="my lamps")
    button(page, "Start training").click()
    expect_state(page, "Finished")
    button(page, "Export").click()
    export = page.get_by_role("listitem", name="gguf")
    expect(export).to_contain_text("of the gain")
    inspect(page, "run")
    gguf = saved(page, button(export, "my lamps.gguf"), tmp_path)
    prompt = ["-p", rows[3][0], "--temperature", 0, "-n", 20, "--json", "--device", "cpu"]
    assert json.loads(temper("generate", gguf, *prompt).stdout)["text"] == ANSWER
    with tarfile.open(saved(page, button(export, "Download all"), tmp_path)) as archive:
        folder = f"my lamps-{export.get_attribute('aria-label')}"
        assert archive.extractfile(f"{folder}/my lamps.gguf").read() == gguf.read_bytes()
        assert b"FROM" in archive.extractfile(f"{folder}/my lamps.Modelfile").read()

    page.get_by_role("main").get_by_role("link", name="Chat").click()
    fill_in(page, Most_tokens="20", Temperature="0")
    ask(page, rows[3][0])
    base = json.loads(temper("generate", TINY / "model", *prompt).stdout)["text"]
    assert region(page, "Tuned").locator(".assistant .text").text_content() == ANSWER
    assert region(page, "Base").locator(".assistant .text").text_content() == base != ANSWER
    inspect(page, "chat")
    assert len(server.processes("serve")) == 2
    server.kill()
    until(lambda: not server.processes("serve"))


def as_html(before, marked, after):
    before, marked, after = (
        text.replace("<", "&lt;").replace(">", "&gt;") for text in (before, marked, after)
    )
    return f"{before}<mark>{marked}</mark>{after}"


def test_a_run_from_the_command_line_holds_up_the_queue(page, server):
    shutil.copy(TINY / "rows.jsonl", server.workspace)
    options = ["--steps", ENDLESS, "--rank", "2", "--no-shuffle", "--target-modules", "q_proj,v_proj"]
    typed = server.command("train", "runs/tiny", "runs/rows.jsonl", "-o", "runs/old/typed", *options)
    server.start()
    page.goto(server.page_url)
    expect(page.get_by_role("row", name="old/typed")).to_contain_text(re.compile("Running.*of 100,000,000"))

    go(page, "New run")
    fill_in(page, Base_model="tiny", Steps="5", Run_name="--overwrite")
    page.get_by_label("Dataset").select_option("rows.jsonl")
    expect(region(page, "Memory plan")).to_contain_text("will wait in the queue")
    button(page, "Start training").click()
    expect_state(page, "Queued")
    server.kill()
    server.start()
    page.goto(server.page_url)
    expect(page.get_by_role("row", name="--overwrite")).to_contain_text("Next for cpu")
    inspect(page, "runs")

    page.get_by_role("link", name="old/typed").click()
    button(page, "Stop").click()
    assert typed.wait(PATIENCE_S) == 130
    stopped = server.steps("old/typed")[-1]
    button(page, "Resume").click()
    expect(region(page, "Log")).to_contain_text(f"Resuming after step {stopped} of")
    go(page, "Runs")
    expect(page.get_by_role("row", name="--overwrite")).to_contain_text(re.compile("Finished.*Step 5 of 5"))

    (resumed,) = server.processes("train")
    resumed.kill()
    page.get_by_role("link", name="old/typed").click()
    expect_state(page, "Failed")
    expect(button(page, "Resume")).to_be_visible()
    expect(page.get_by_text(f"unfinished: its last adapter is that of step {stopped:,} of")).to_be_visible()
    inspect(page, "failed")


def test_chat_and_export_use_the_tune_as_it_was_trained(page, server):
    chats = [{"prompt": f"Say {word}", "completion": word} for word in ["one", "two", "three"]]
    others = [
        {"prompt": "What?", "completion": f"{number} zebras quiz {977 * number}"} for number in range(6)
    ]
    for name, rows in [("chats", chats), ("others", others)]:
        (server.workspace / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = [
        "--valid",
        "runs/others.jsonl",
        "--lr",
        "2e-2",
        "--steps",
        "40",
        "--eval-every",
        "4",
        "--train-embeddings",
    ]
    typed = server.command(
        "train", "runs/tiny", "runs/chats.jsonl", "-o", "runs/over", "--system", "Be\nbrief.", *options
    )
    assert typed.wait(PATIENCE_S) == 0
    server.start()
    page.goto(server.page_url + "#/run?name=over")
    expect(page.get_by_text("“over” means the best")).to_be_visible()
    types = page.get_by_label("Type").get_by_role("option")
    expect(types).to_have_text(
        "Automatic f16 bf16 f32 q8_0 q6_k q5_k_m q5_1 q5_0 q4_k_m q4_1 q4_0 q3_k_m q2_k mxfp4_moe".split()
    )
    button(page, "Export").click()
    expect(page.get_by_role("listitem", name="gguf-best")).to_contain_text("Finished")
    inspect(page, "best")

    page.get_by_role("main").get_by_role("link", name="Chat").click()
    expect(page.get_by_label("Adapter")).to_have_value("best")
    expect(page.get_by_label("System message")).to_have_attribute("placeholder", "Be\nbrief.")
    page.get_by_label("Adapter").select_option("last")
    sent = []
    page.on("request", lambda request: "completions" in request.url and sent.append(request))
    fill_in(page, Most_tokens="8")
    ask(page, "Say two")
    base, tuned = (request.post_data_json for request in sent)
    assert all("adapter=last" in request.url for request in sent)
    assert base["messages"] == [{"role": "system", "content": "Be\nbrief."}, *tuned["messages"]]
    assert "temperature" not in base | tuned
    inspect(page, "tune")
