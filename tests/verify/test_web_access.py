"""The page in Chromium: tokens, keys and the keyboard."""

# ruff: noqa: F811

import json
import re
import tarfile

import image_reference
import tiny_pipelines
from playwright.sync_api import expect
from web_tools import (  # noqa: F401
    MARKUP,
    TINY,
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
)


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


def test_chat_shows_reasoning_apart_from_the_answer(page, server):
    (server.workspace / "tiny" / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<think>{{ '</think>' if enable_thinking is false }}{% endif %}"
    )
    server.start(server.workspace / "tiny")
    page.goto(server.page_url + "#/chat")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("5")
    for thinking in ("on", "off"):
        page.get_by_label("Thinking").select_option(thinking)
        page.get_by_label("Message", exact=True).fill("Hello")
        page.keyboard.press("Enter")
        reply = page.locator(".assistant").nth(int(thinking == "off"))
        expect(reply).to_contain_text("5 tokens")
        assert reply.get_by_text("Reasoning").is_visible() == (thinking == "on")
        assert bool(reply.locator(".thought").text_content()) == (thinking == "on")
        assert bool(reply.locator(".text").text_content()) == (thinking == "off")


def test_devices_and_a_served_model_by_keyboard(page, server, temper):
    server.start(TINY / "model", "--adapter", f"tune={TINY / 'adapter'}")
    page.goto(server.page_url)
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    for key in ["Tab"] * 5 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="Chat")).to_be_focused()
    expect(page.get_by_label("Model")).to_be_visible()
    for key in ["Tab"] * 2 + ["0", "Tab", "9"] + ["Tab"] * 6:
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
