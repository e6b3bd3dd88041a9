"""A server and its page in Chromium. docs/web.md has the variables that this reads."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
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
