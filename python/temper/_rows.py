"""Iterables of dicts, written as JSON Lines for the program to read."""

import datetime
import decimal
import json
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from temper._errors import Error
from temper._options import is_path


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


def rows_file(data: Any, folder: Path, name: str) -> Any:
    """`data` itself, unless it is rows."""
    if not are_rows(data):
        return data
    path = folder / f"{name}.jsonl"
    padded = hasattr(data, "features")  # Hugging Face's datasets
    with path.open("wb") as file:
        for number, row in enumerate(data, 1):
            if not isinstance(row, Mapping):
                raise Error(f"{name}: row {number} is a {type(row).__name__}; wanted a dict for each row")
            try:
                file.write(f"{to_json(without_padding(row) if padded else row)}\n".encode())
            except (TypeError, ValueError, RecursionError) as error:
                raise Error(f"{name}: row {number}: {error}") from error
    return path
