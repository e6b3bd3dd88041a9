"""Iterables of dicts, written as JSON Lines for the program to read."""

import contextlib
import datetime
import decimal
import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from temper._errors import Error
from temper._options import is_path

ROWS_FOLDER = "rows"  # RunFolder takes a folder that holds only this for empty
ROWS_NAME = re.compile(r"(data|valid)-[0-9a-f]{16}\.jsonl")
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.tmp")


def are_rows(value: object) -> bool:
    return isinstance(value, Iterable) and not is_path(value)


def plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no form in JSON")


def to_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain)
    text.encode()  # refuses half of a surrogate pair
    return text


def without_padding(value: Any) -> object:
    """In Arrow, a struct has the keys of every row. A template would write the nulls among a tool's."""
    if isinstance(value, Mapping):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [without_padding(item) for item in value] if isinstance(value, list) else value


def is_in_record(rows: Path) -> bool:
    record = rows.parents[1] / "run.json"
    return record.exists() and rows.name.encode() in record.read_bytes()


class RowFiles:
    """Files in one folder. Each is named by its content, so it never replaces what another run was given."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._made: list[Path] = []  # files and folders, innermost last

    def path_of(self, data: Any, name: str) -> Any:
        """`data` itself, unless it is rows."""
        if not are_rows(data):
            return data
        self._made += [path for path in (*reversed(self._folder.parents), self._folder) if not path.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / f".{uuid.uuid4().hex}.tmp"
        try:
            path = self._folder / f"{name}-{self._write(data, name, partial)}.jsonl"
            if not path.exists():
                self._made.append(path)
            return partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def undo(self) -> None:
        for path in reversed(self._made):
            with contextlib.suppress(OSError):  # the program has left something in the folder
                if path.is_dir():
                    path.rmdir()
                elif not is_in_record(path):
                    path.unlink()

    @staticmethod
    def _write(rows: Iterable[object], name: str, path: Path) -> str:
        digest = hashlib.sha256()
        padded = hasattr(rows, "features")  # Hugging Face's datasets
        with path.open("wb") as file:
            for number, row in enumerate(rows, 1):
                if not isinstance(row, Mapping):
                    raise Error(f"{name}: row {number} is a {type(row).__name__}; wanted a dict for each row")
                try:
                    line = f"{to_json(without_padding(row) if padded else row)}\n".encode()
                except (TypeError, ValueError, RecursionError) as error:
                    raise Error(f"{name}: row {number}: {error}") from error
                file.write(line)
                digest.update(line)
        return digest.hexdigest()[:16]


def remove_unused_rows(run: Path) -> None:
    """Those of a run that this one has replaced, and those that a killed script was writing."""
    for path in (run / ROWS_FOLDER).glob("*"):
        if PARTIAL_NAME.fullmatch(path.name) or (ROWS_NAME.fullmatch(path.name) and not is_in_record(path)):
            path.unlink(missing_ok=True)
