"""What calls return. The fields are those of the commands' JSON, as docs/commands.md lists them."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar


@dataclass(frozen=True)
class Step:
    """A line of metrics.jsonl."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens_per_s: float
    tokens: int
    targets: int
    computed_tokens: int


@dataclass(frozen=True)
class Run:
    """A run folder. As a model's path it means `last`, or `best` where the last is clearly worse."""

    path: Path
    steps: int
    skipped_steps: int
    interrupted: bool
    loss: float | None
    valid_loss_before: float | None
    valid_loss_after: float | None
    best_step: int | None
    best_valid_loss: float | None
    peak_bytes: int

    @property
    def best(self) -> Path:
        """The adapter with the lowest held-out loss, as a model's path. With no such loss, the last."""
        return self.last if self.best_step is None else self._saved / "best"

    @property
    def last(self) -> Path:
        """The last adapter, as a model's path. This is only a name, and no folder."""
        return self._saved / "last"

    @property
    def _saved(self) -> Path:
        """A run that overwrites another waits in a subfolder until it is done."""
        waiting = self.path / "new_run"
        return waiting if self.interrupted and (waiting / "run.json").exists() else self.path

    def __fspath__(self) -> str:
        return os.fspath(self._saved)


@dataclass(frozen=True)
class Answer:
    text: str
    ids: list[int]
    finish_reason: Literal["stop", "length", "interrupt"]
    prompt_tokens: int
    seed: int
    reasoning: str = ""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Evaluation:
    """The mean negative log-likelihood over `tokens` targets."""

    loss: float
    tokens: int
    rows: int
    rows_cut: int
    targets_cut: int
    length_needed: int
    reasoning_tokens: int = 0
    reasoning_loss: float | None = None
    answer_loss: float | None = None


@dataclass(frozen=True)
class Export:
    """An exported model, and its losses on held-out rows. It serves as a model's path."""

    path: Path
    format: str
    type: str
    files: list[str]
    bytes: int
    base_quantize: str
    adapted_tensors: int
    rows: int
    tokens: int
    base_loss: float | None
    adapter_loss: float | None
    export_loss: float | None
    gain_kept: float | None
    same_tokens: float | None
    held_out: bool | None
    degraded: bool

    def __fspath__(self) -> str:
        return os.fspath(self.path)


@dataclass(frozen=True)
class Device:
    id: str
    name: str
    memory_bytes: int
    integrated: bool
    selected: bool


Result = TypeVar("Result", Step, Run, Answer, Evaluation, Export, Device)


def build(kind: type[Result], message: Mapping[str, Any], **more: object) -> Result:
    values = {**message, **more}
    for field in dataclasses.fields(kind):
        if field.type is float and values[field.name] is None:  # JSON has no other way to say it
            values[field.name] = math.nan
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind)})
