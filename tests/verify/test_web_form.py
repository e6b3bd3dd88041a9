"""The page in Chromium: the form for a new run."""

# ruff: noqa: F811

import json
import re
import shutil

from playwright.sync_api import expect
from web_tools import TINY, browser, button, expect_state, fill_in, go, inspect, page, region, server  # noqa: F401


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
