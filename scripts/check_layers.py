"""Holds the includes under src/ to the order of the layers in src/CMakeLists.txt."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path


def layer_numbers(source: Path) -> dict[str, int]:
    """The layer of each folder, counted from the bottom."""
    numbers = {}
    calls = re.findall(r"^temper_layer\(\w+ (.*)\)", (source / "CMakeLists.txt").read_text(), re.MULTILINE)
    for number, arguments in enumerate(calls):
        for folder in re.sub(r"USES .*?(?=EMBEDS|$)|EMBEDS", "", arguments).split():
            numbers[folder] = number
    return numbers | {"ranks/mpi": numbers["ranks"], ".": len(calls)}


def faults(source: Path) -> Iterator[str]:
    numbers = layer_numbers(source)
    for file in sorted([*source.rglob("*.h"), *source.rglob("*.cpp")]):
        own = numbers.get(file.parent.relative_to(source).as_posix())
        if own is None:
            yield f"{file}: its folder is in no layer of {source / 'CMakeLists.txt'}"
            continue
        for number, line in enumerate(file.read_text().splitlines(), 1):
            included = re.match(r'#include "(?!embedded/)(.*)/[^/]*"', line)
            if included and numbers.get(included[1], own + 1) > own:
                yield f"{file}:{number}: {included[1]} is not in this file's layer or below it"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
