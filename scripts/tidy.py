"""tidy.py CLANG_TIDY JOBS SOURCE...: runs clang-tidy with the flags in build/lint/compile_commands.json.

Most of its time goes to libraries' headers, so sources with the same target and flags are read as one unit.
A unit is skipped if it has passed with the same text in every file that it includes.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from green_runs import ROOT, Check, say

BUILD = ROOT / "build" / "lint"
# Templates that nothing uses, which are most of the libraries', are not parsed.
FLAGS = ["-fdelayed-template-parsing", "-Wno-delayed-template-parsing-in-cxx20"]
FLAGS += ["-Wno-unknown-warning-option", "-fno-caret-diagnostics"]
# Sources that cannot share a unit: those that include themselves for Highway, and the fuzzers.
ALONE = r"HWY_TARGET_INCLUDE|temper::fuzz\("


@dataclass
class Unit:
    compiler: tuple[str, ...]  # with its flags
    sources: list[Path]

    def includes(self) -> list[str]:
        return [f"-include{source}" for source in self.sources[1:]]


def units_of(sources: list[Path]) -> list[Unit]:
    """The largest come first."""
    commands = {
        Path(each["file"]): each for each in json.loads((BUILD / "compile_commands.json").read_text())
    }
    units: dict[object, Unit] = {}
    for source in sources:
        if source not in commands:
            say(f"clang-tidy skips {source}, which this system does not build")
            continue
        *compiler, _, output, _, _ = shlex.split(commands[source]["command"])  # ... -o OUTPUT -c SOURCE
        group = source if re.search(ALONE, source.read_text()) else (output.split(".dir/")[0], *compiler)
        units.setdefault(group, Unit(tuple(compiler), [])).sources.append(source)
    return sorted(units.values(), key=lambda unit: -sum(source.stat().st_size for source in unit.sources))


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=BUILD, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def passes(clang_tidy: str, unit: Unit) -> bool:
    """A unit that fails is read again one source at a time, and that decides, unless private names clash."""

    def tidy(source: Path, *includes: str) -> subprocess.CompletedProcess[str]:
        options = [f"--extra-arg={flag}" for flag in [*FLAGS, *includes]]
        options += ["--checks=-bugprone-suspicious-include"] if includes else []
        return run(clang_tidy, "-p", BUILD, "--quiet", *options, source)

    whole = tidy(unit.sources[0], *unit.includes())
    if whole.returncode == 0:
        return True
    if len(unit.sources) == 1 or "clang-diagnostic-error" in whole.stdout:
        reports = [whole]
    else:
        say(f"clang-tidy reads sources singly, after: {whole.stdout.partition(os.linesep)[0]}")
        reports = [report for source in unit.sources if (report := tidy(source)).returncode != 0]
    print("".join(report.stdout for report in reports), end="", flush=True)
    return not reports


def check_unit(clang_tidy: str, version: str, unit: Unit) -> bool:
    rule = run(*unit.compiler, "-M", *unit.includes(), unit.sources[0])
    if rule.returncode != 0:
        return passes(clang_tidy, unit)
    files = [(BUILD / name).resolve() for name in shlex.split(rule.stdout.replace("\\\n", ""))[1:]]
    files += [folder / ".clang-tidy" for folder in unit.sources[0].parents if folder.is_relative_to(ROOT)]
    name = f"clang-tidy on {unit.sources[0].relative_to(ROOT)}" + (" and its unit" if unit.includes() else "")
    check = Check(name, [*files, Path(__file__).resolve()], f"{version} {unit}")
    if not check.is_due():
        return True
    passed = passes(clang_tidy, unit)
    check.finish(remember=passed)
    return passed


def main(clang_tidy: str, jobs: str, *sources: str) -> bool:
    units = units_of([Path(source).resolve() for source in sources])
    with ThreadPoolExecutor(int(jobs)) as pool:
        return all(
            list(pool.map(partial(check_unit, clang_tidy, run(clang_tidy, "--version").stdout), units))
        )


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
