"""`temper options`, and the files that are written from it."""

import json
import re
import subprocess
import sys

from conftest import BUILD, ROOT


def test_pythons_types_and_the_docs_tables_are_current():
    script = [sys.executable, ROOT / "scripts/write_options.py", "--check", BUILD / "temper"]
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_list_has_every_flag_of_every_command(temper):
    options = json.loads(temper("options", "--json").stdout)["options"]
    readable = temper("options").stdout
    assert all(each["flag"] in readable for each in options)
    for command in {name for each in options for name in each["commands"]}:
        usage = temper(*command.split(), "--help").stdout
        flags = set(re.findall(r"^ +(?:-\w, *)?(--[\w-]+)", usage, re.MULTILINE)) - {"--help", "--json"}
        listed = {each["flag"] for each in options if command in each["commands"] and not each["positional"]}
        assert listed == flags, command


def test_an_option_has_its_type_defaults_and_commands(temper):
    options = json.loads(temper("options", "--json").stdout)["options"]
    by_name = {each["name"]: each for each in options if "train" in each["commands"]}
    schedule, portable = by_name["schedule"], by_name["portable"]
    assert {kind: its["default"] for kind, its in schedule["kinds"].items()} == {
        "text": "cosine",
        "image": "constant",
    }
    assert (schedule["key"], schedule["recorded"]) == ("/options/schedule", "inherited")
    assert (portable["type"], portable["default"], portable["page"]) == ("switch", False, None)
    assert {"eval", "serve", "bench generate"} < set(portable["commands"])
