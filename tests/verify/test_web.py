"""The web page, in Chromium. docs/web.md has the variables that this reads."""

import csv
import json
import os
import re
import shutil
import subprocess
import tarfile
import time
from pathlib import Path

import image_reference
import psutil
import pytest
import tiny_pipelines
from conftest import BUILD, ROOT, tool_is_missing
from playwright.sync_api import expect, sync_playwright

TINY = ROOT / "tests" / "fixtures" / "tiny_llama"
MARKUP = "<img src=x onerror=alert(1)>"
ANSWER = "<b>On</b>"
ENDLESS = "100000000"
PATIENCE_S = 90  # which only turns a hang into a failure

expect.set_options(timeout=PATIENCE_S * 1000)


class Server:
    def __init__(self, folder):
        self.folder, self.workspace, self.port = folder, folder / "runs", 0
        self.process = None
        shutil.copytree(TINY / "model", self.workspace / "tiny")
        self.environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
        self.environment.pop("TEMPER_API_KEY", None)

    def command(self, *args, **options):
        command = [BUILD / "temper", *args, "--device", "cpu", "--threads", "1"]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **options)

    def start(self, *args):
        self.process = self.command(
            "serve", *args, "--port", str(self.port), "--json", stdout=subprocess.PIPE
        )
        address = json.loads(self.process.stdout.readline())
        self.port, self.url, self.page_url = address["port"], address["url"], address["page_url"]

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def steps(self, run):
        lines = (self.workspace / run / "metrics.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line)["step"] for line in lines]

    def processes(self, command):
        """Those that run in this test's own folder."""
        return [
            each
            for each in psutil.process_iter(["cwd", "cmdline"])
            if each.info["cwd"] in (str(self.folder), str(self.workspace))
            and each.info["cmdline"][1:2] == [command]
        ]


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path.resolve())
    yield server
    server.kill()
    for run in server.processes("train"):
        run.kill()


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("TEMPER_BROWSER") or shutil.which("chromium")
    if not program:
        tool_is_missing("no Chromium: set TEMPER_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, server):
    """It fails the test on a script's error, a breach of the content policy or a request to another host."""
    context = browser.new_context(viewport={"width": 1280, "height": 860})
    context.set_default_timeout(PATIENCE_S * 1000)
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    page.on("request", lambda request: server.url in request.url or faults.append(request.url))
    yield page
    context.close()
    assert faults == []


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def go(page, view):
    page.get_by_role("navigation").get_by_role("link", name=view).click()


def expect_state(page, state):
    expect(page.locator("h1 + [role=status]")).to_have_text(state)


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def inspect(page, name):
    """Every control has a label, and nothing sticks out of a narrow window."""
    assert (
        page.evaluate("""() => [...document.querySelectorAll("input, select, textarea")]
        .filter((each) => !each.hidden && !each.ariaLabel && each.labels.length === 0).length""")
        == 0
    )
    folder = os.environ.get("TEMPER_SCREENSHOTS")
    for width, scheme in [(390, "light"), (1280, "dark"), (1280, "light")]:
        page.set_viewport_size({"width": width, "height": 860})
        page.emulate_media(color_scheme=scheme)
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        if folder:
            page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png", full_page=True)


def saved(page, control, folder):
    with page.expect_download() as download:
        control.click()
    file = folder / download.value.suggested_filename
    download.value.save_as(file)
    return file


def fill_in(page, **fields):
    for label, value in fields.items():
        control = page.get_by_label(label.replace("_", " "), exact=True)
        control.fill(value)
        control.blur()


def ask(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".turn.user").last).to_have_text(text)
    expect(button(page, "Send")).to_be_visible()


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


def test_the_token_is_kept_for_this_port_alone(page, server):
    ready = page.get_by_role("heading", name="No runs yet")
    server.start()
    page.goto(server.url)
    expect(page.get_by_role("dialog")).to_contain_text("needs its full address")
    inspect(page, "token")
    tab, referrers = page.context.new_page(), set()
    tab.on("request", lambda request: referrers.add(request.headers.get("referer", "")))
    tab.goto(server.page_url)
    expect(ready).to_be_visible()
    expect(tab).to_have_url(server.url + "/")
    assert page.context.cookies() == [] and not any("token" in each for each in referrers)
    for address in [server.url, server.url + "/?token=old"]:
        page.goto(address)
        expect(ready).to_be_visible()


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
    expect(types).to_have_text(["Automatic", "f16", "bf16", "f32", "q8_0", "q4_0", "q4_k_m"])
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


def test_a_base_that_does_not_fit_is_quantised(page, server):
    shutil.copy(TINY / "rows.jsonl", server.workspace)
    server.start()
    page.goto(server.page_url + "#/new")
    page.get_by_text("More options", exact=True).click()
    fill_in(page, Base_model="tiny", Steps="2", Memory_limit="1KiB")
    expect(page.get_by_label("Base weights")).to_contain_text("4 bits (QLoRA)")
    page.get_by_label("Dataset").select_option("rows.jsonl")
    refusal = region(page, "Memory plan").get_by_role("alert").inner_text()
    least = int(re.search(r"at least (\d+) KiB", refusal)[1])
    fill_in(page, Memory_limit=f"{least - 2}KiB")
    expect(region(page, "Memory plan")).to_contain_text("keeps it in 4 bits")
    button(page, "Start training").click()
    expect_state(page, "Finished")
    assert json.loads((server.workspace / "rows/run.json").read_text())["base"]["quantize"] == "nf4"


def test_the_form_is_kept_and_starts_at_the_first_click(page, server):
    (server.workspace / "odd.csv").write_text("x,y\nHello,there\n")
    server.start()
    page.set_viewport_size({"width": 1280, "height": 1700})
    page.goto(server.page_url + "#/new")
    fill_in(page, Base_model="tiny")
    page.get_by_label("Dataset").select_option("odd.csv")
    expect(region(page, "Preview")).to_contain_text("--columns is “Columns” here, under More options")
    page.get_by_text("More options", exact=True).click()
    fill_in(page, Columns="prompt=x,completion=y")
    page.get_by_label("Allow untrained tokens").check()
    inspect(page, "options")
    go(page, "Devices")
    expect(page.get_by_role("heading", name="Devices")).to_be_visible()
    go(page, "New run")
    expect(region(page, "Preview")).to_contain_text("there<|im_end|>")
    expect(page.get_by_label("Allow untrained tokens")).to_be_checked()
    expect(page.locator(".total")).to_be_visible()

    # The press ends the field's editing, and a large model's new plan comes only after the release.
    held = []
    page.route("**/api/plan", lambda route: held.append(route))
    page.get_by_label("Steps", exact=True).fill("2")
    with page.expect_request("**/api/plan"):
        button(page, "Start training").click()
    assert button(page, "Start training").get_attribute("aria-disabled") == "true"
    held[0].continue_()
    expect_state(page, "Finished")
    assert server.steps("odd") == [1, 2]

    page.unroute("**/api/plan")
    go(page, "New run")
    expect(page.get_by_label("Steps", exact=True)).to_have_value("")
    fill_in(page, Base_model="tiny", Run_name=".hidden")
    page.locator("input[multiple]").set_input_files(TINY / "rows.jsonl")
    expect(page.get_by_label("Dataset")).to_have_value("uploads/rows.jsonl")
    page.get_by_label("Run name").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not start with a dot")


def test_images_with_a_key(page, server, tmp_path):
    tiny_pipelines.make_tiny_pipeline(next(iter(tiny_pipelines.PIPELINES)), server.workspace / "painter")
    image_reference.draw_shapes(tmp_path / "shapes")
    (tmp_path / "shapes" / "notes.html").write_text(MARKUP)
    server.start("--api-key", "sesame")
    page.goto(server.page_url + "#/new")
    for key, hint in [("wrong", "--api-key"), ("sesame", "not right")]:
        expect(page.get_by_role("dialog")).to_contain_text(hint)
        inspect(page, "key")
        page.keyboard.type(key + "\n")

    page.get_by_label("Image model").check()
    fill_in(page, Base_model="painter", Resolution="32", Steps="3", Sample_prompts="--help\n[trigger] circle")
    page.locator("input[webkitdirectory]").set_input_files(tmp_path / "shapes")
    expect(page.get_by_text("Left out: notes.html")).to_be_visible()
    figures = region(page, "Preview").get_by_role("figure")
    expect(figures).to_have_count(len(list((tmp_path / "shapes").glob("*.png"))))
    figures.first.scroll_into_view_if_needed()
    expect(figures.first.get_by_role("img")).not_to_have_js_property("naturalWidth", 0)
    expect(page.locator(".total")).to_be_visible()
    inspect(page, "images")
    button(page, "Start training").click()

    expect_state(page, "Finished")
    samples = region(page, "Samples").get_by_role("img")
    expect(samples).to_have_count(4)
    samples.first.scroll_into_view_if_needed()
    expect(samples.first).to_have_js_property("naturalWidth", 32)
    inspect(page, "samples")
    samples.first.click()
    expect(page.get_by_role("dialog").get_by_role("img")).to_have_js_property("naturalWidth", 32)
    page.keyboard.press("Escape")
    with tarfile.open(saved(page, button(page, "Download adapter"), tmp_path)) as archive:
        lora = "shapes/pytorch_lora_weights.safetensors"
        assert archive.extractfile(lora).read() == (server.workspace / lora).read_bytes()
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    assert not (server.workspace / "shapes").exists()


def test_devices_and_a_served_model_by_keyboard(page, server, temper):
    server.start(TINY / "model", "--adapter", f"tune={TINY / 'adapter'}")
    page.goto(server.page_url)
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    for key in ["Tab"] * 5 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="Chat")).to_be_focused()
    expect(page.get_by_label("Model")).to_be_visible()
    for key in ["Tab"] * 2 + ["0", "Tab", "9"] + ["Tab"] * 5:
        page.keyboard.press(key)
    page.keyboard.type("Hello\n")
    options = ["--adapter", TINY / "adapter", "-p", "Hello", "--temperature", 0, "-n", 9, "--device", "cpu"]
    expect(region(page, "Tuned")).to_contain_text("tokens")
    tuned = json.loads(temper("generate", TINY / "model", *options, "--json").stdout)["text"]
    assert region(page, "Tuned").locator(".assistant .text").text_content() == tuned

    with page.expect_response("**/api/devices") as response:
        go(page, "Devices")
    listed = response.value.json()
    readings = [
        "memory_used_bytes",
        "memory_total_bytes",
        "load_percent",
        "temperature_celsius",
        "power_watts",
    ]
    cpu = listed["devices"][-1]
    assert all(cpu[key] is None or isinstance(cpu[key], int | float) for key in readings)
    expect(page.locator(".gauge", has_text="Load").last).to_contain_text(re.compile(r"\d%"))

    gpu = {"id": "cuda:0", "name": MARKUP, "memory_bytes": 2**33, "integrated": False}
    listed["devices"] = [
        gpu | dict(zip(readings, [2**32, 2**33, 0, 61.4, 250], strict=True)),
        cpu | dict.fromkeys(readings),
    ]
    page.route("**/api/devices", lambda route: route.fulfill(json=listed))
    expect(page.locator(".gauge b")).to_have_text(["4.00 GiB", "0%", "61 °C", "250 W", "–", "–", "–", "–"])
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    inspect(page, "devices")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.get_by_label("Theme").select_option("dark")
    page.reload()
    expect(page.get_by_role("heading", name="Devices")).to_be_visible()
    assert background() != light
