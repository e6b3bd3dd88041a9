"""The calls that each run one command to its end."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Unpack

from temper._errors import UsageError
from temper._options import Data, EvaluateOptions, ExportOptions, StrPath, TrainOptions, check_names, flags_of
from temper._process import Message, Process
from temper._results import Device, Evaluation, Export, Run, Step, build
from temper._rows import ROWS_FOLDER, RowFiles, are_rows, remove_unused_rows


def train(
    model: StrPath,
    data: Data | None = None,
    output: StrPath | None = None,
    *,
    on_step: Callable[[Step], object] | None = None,
    **options: Unpack[TrainOptions],
) -> Run:
    """Fine-tunes `model`, as `temper train` does, and writes the run folder `output`.

    `model` may be a job file, which can give `data` and `output`. `data` is a path or an iterable of dicts,
    which is copied into the run folder. Training waits for `on_step` after each step. Any exception from
    there, or Ctrl-C, saves a checkpoint for `resume=True` and is raised again, except for `Stop`.
    """
    check_names(options, TrainOptions)  # before an iterator is used up
    if not output and (are_rows(data) or are_rows(options.get("valid"))):
        raise UsageError("output is required, since the rows are kept there")
    rows = RowFiles(Path(output or "") / ROWS_FOLDER)
    started = False

    def report(metrics: Message) -> None:
        nonlocal started
        started = True
        if on_step:
            on_step(build(Step, metrics))

    try:
        paths = [] if data is None else [rows.path_of(data, "data")]
        flags = flags_of({**options, "valid": rows.path_of(options.get("valid"), "valid")}, TrainOptions)
        if output is not None:
            flags.append(f"--output={os.fspath(output)}")
        result = Process("train", flags, model, *paths).run(report)
    except BaseException:
        if not started:
            rows.undo()
        raise
    path = Path(output or result["run"]).absolute()
    remove_unused_rows(path)
    return build(Run, result, path=path)


def evaluate(model: StrPath, data: Data, **options: Unpack[EvaluateOptions]) -> Evaluation:
    """Measures the loss on a path or an iterable of dicts, as `temper eval` does."""
    flags = flags_of(options, EvaluateOptions)
    with tempfile.TemporaryDirectory(prefix="temper-") as folder:
        path = RowFiles(Path(folder)).path_of(data, "data")
        return build(Evaluation, Process("eval", flags, model, path).run())


def export(
    run: StrPath,
    output: StrPath,
    format: Literal["merged", "gguf", "gguf-lora"],
    **options: Unpack[ExportOptions],
) -> Export:
    """Writes the tuned model for other programs and measures it, as `temper export` does."""
    with tempfile.TemporaryDirectory(prefix="temper-") as folder:
        valid = RowFiles(Path(folder)).path_of(options.get("valid"), "valid")
        flags = flags_of({**options, "valid": valid}, ExportOptions)
        flags += [f"--output={os.fspath(output)}", f"--format={format}"]
        return build(Export, Process("export", flags, run).run(), path=Path(output).absolute())


def devices() -> list[Device]:
    """The devices that can be used. One is `selected` unless a call names another."""
    found = Process("devices", []).run()
    return [build(Device, device, selected=device["id"] == found["selected"]) for device in found["devices"]]
