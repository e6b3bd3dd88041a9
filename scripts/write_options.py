#!/usr/bin/env python3
"""Writes Python's keyword types and the docs' option tables from `temper options --json`.

write_options.py [--check] PROGRAM

A table in docs/ stands between the lines `<!-- options: HEADING, ... -->` and `<!-- end -->`, and has the
options under those headings of --help. With --check nothing is written, and stale files are an error.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Option = dict[str, Any]

ROOT = Path(__file__).parents[1]
PYTHON_FILE = ROOT / "python/temper/_keywords.py"
TABLE = re.compile(r"(<!-- options: ([^\n]*) -->\n).*?(<!-- end -->)", re.DOTALL)
PYTHON_HEAD = '''"""Each call's keywords, which scripts/write_options.py writes from the table of options."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

StrPath = str | os.PathLike[str]
Data = StrPath | Iterable[Mapping[str, Any]]
'''
PYTHON_TYPES = {
    "switch": "bool",
    "integer": "int",
    "number": "float",
    "text": "str",
    "texts": "str | Sequence[str]",
    "names": "str | Sequence[str]",
    "integers": "int | Sequence[int]",
    "mapping": "Mapping[str, str]",
    "size": "int | str",
    "bytes": "str",
}


def keyword(option: Option) -> str:
    """--no-shuffle is shuffle=False."""
    name: str = option["name"]
    return (name.removeprefix("no-") if option["negation"] else name).replace("-", "_")


def is_on_or_off(option: Option) -> bool:
    return set(option["choices"]) == {"on", "off"}


def python_type(option: Option) -> str:
    if option["placeholder"] == "JSON":
        return "str | Mapping[str, Any]"
    if option["name"] == "valid":  # the package writes rows to a file
        return "float | Data" if option["path"] == "path_or_number" else "Data"
    if option["choices"]:
        return ("bool | " if is_on_or_off(option) else "") + f"Literal{json.dumps(option['choices'])}"
    return "StrPath" if option["path"] else PYTHON_TYPES[option["type"]]


def typed_dict(name: str, options: list[Option]) -> str:
    types: dict[str, str] = {}
    for option in options:
        key = keyword(option)
        types[key] = f"{types[key]} | Literal[False]" if key in types else python_type(option)
    return f"class {name}(TypedDict, total=False):\n" + "".join(f"    {k}: {t}\n" for k, t in types.items())


def python_text(options: list[Option]) -> str:
    def of(command: str, *arguments: str) -> list[Option]:
        """Without the options that are arguments of the call itself."""
        taken = (each for each in options if command in each["commands"] and not each["positional"])
        return [each for each in taken if each["name"] not in arguments]

    # What `eval` takes too is about loading a model, as is the precision. Only the system message may differ
    # for each answer.
    of_answer = [each for each in of("generate", "prompt", "precision") if each not in of("eval")]
    system = [each for each in of("generate") if each["name"] == "system"]
    calls = {
        "TrainOptions": of("train", "output", "dry-run"),
        "EvaluateOptions": of("eval"),
        "ExportOptions": of("export", "output", "format"),
        "LoadOptions": [each for each in of("chat") if each not in of_answer],
        "GenerateOptions": of_answer + system,
    }
    used = [each for call in calls.values() for each in call]
    sets = {
        "NEGATED": [each for each in used if each["negation"]],
        "ON_OR_OFF": list(filter(is_on_or_off, used)),
        "REPEATED": [each for each in used if each["type"] == "texts"],
    }
    constants = "".join(
        f"{name} = {{{json.dumps(sorted(set(map(keyword, some))))[1:-1]}}}\n" for name, some in sets.items()
    )
    return "\n\n".join([f"{PYTHON_HEAD}\n{constants}", *(typed_dict(*call) for call in calls.items())])


def docs_table(options: list[Option]) -> str:
    """It has a column for the commands unless all rows have the same."""
    rows = [["Option", "For", "Default", "Meaning"], ["---"] * 4]
    for option in options:
        flag = f"{option['flag']} {option['placeholder']}".strip()
        flags = f"`-{option['letter']}`, `{flag}`" if option["letter"] else f"`{flag}`"
        default = option["default_text"]
        if option["environment"]:
            default = f"`${option['environment']}`" + (default and f", or {default}")
        meaning = option["help"] + ("; may be repeated" if option["type"] == "texts" else "")
        rows.append([flags, ", ".join(f"`{each}`" for each in option["commands"]), default, meaning])
    if len({row[1] for row in rows[2:]}) == 1:
        rows = [[row[0], *row[2:]] for row in rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows)


def wanted_files(options: list[Option]) -> Iterator[tuple[Path, str]]:
    yield PYTHON_FILE, python_text(options)
    flags = [each for each in options if not each["positional"]]
    undocumented = {each["heading"] for each in flags}

    def fill(table: re.Match[str]) -> str:
        headings = table[2].split(", ")
        undocumented.difference_update(headings)
        rows = [each for heading in headings for each in flags if each["heading"] == heading]
        return table[1] + docs_table(rows) + table[3]

    for page in sorted((ROOT / "docs").glob("*.md")):
        yield page, TABLE.sub(fill, page.read_text())
    if undocumented:
        sys.exit(f"no table in docs/ has the options under {', '.join(sorted(undocumented))}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the files that follow from Temper's options.")
    parser.add_argument("program")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    options = json.loads(subprocess.check_output([arguments.program, "options", "--json"]))["options"]
    stale = {path: text for path, text in wanted_files(options) if path.read_text() != text}
    if stale and arguments.check:
        names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
        sys.exit(f"out of date: {names}; run scripts/write_options.py {arguments.program}")
    for path, text in stale.items():
        path.write_text(text)


if __name__ == "__main__":
    main()
