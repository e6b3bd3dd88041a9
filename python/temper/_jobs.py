"""The calls that each run one command to its end."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Unpack, cast

from temper._errors import UsageError
from temper._kept_rows import clear_cache, folder_for, remove_rows_in_run
from temper._keywords import Data, EvaluateOptions, ExportOptions, StrPath, TrainOptions
from temper._options import check_names, flags_of
from temper._process import Process
from temper._results import Device, Evaluation, Export, Run, Step, build
from temper._rows import are_rows, rows_file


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
    which is copied to the user's cache. Training waits for `on_step` after each step. Any exception from
    there, or Ctrl-C, saves a checkpoint for `resume=True` and is raised again, except for `Stop`.
    """
    check_names(options, TrainOptions)  # before an iterator is used up
    valid = options.get("valid")
    output = output.path if isinstance(output, Run) else output
    with contextlib.ExitStack() as ending:
        ending.callback(clear_cache)
        if are_rows(data) or are_rows(valid):
            if not output:
                raise UsageError("output is required where the data is not a path")
            folder = ending.enter_context(folder_for(Path(output)))
            data, valid = rows_file(data, folder, "data"), rows_file(valid, folder, "valid")
        flags = flags_of({**options, "valid": valid}, TrainOptions)
        if output is not None:
            flags.append(f"--output={os.fspath(output)}")
        paths = [] if data is None else [cast(StrPath, data)]
        result = Process("train", flags, model, *paths).run(
            lambda line: on_step and on_step(build(Step, line))
        )
    path = Path(output or result["run"]).absolute()
    remove_rows_in_run(path)
    return build(Run, result, path=path)


def evaluate(model: StrPath, data: Data, **options: Unpack[EvaluateOptions]) -> Evaluation:
    """Measures the loss on a path or an iterable of dicts, as `temper eval` does."""
    flags = flags_of(options, EvaluateOptions)
    with tempfile.TemporaryDirectory(prefix="temper-") as folder:
        path = rows_file(data, Path(folder), "data")
        return build(Evaluation, Process("eval", flags, model, path).run())


def export(
    run: StrPath,
    output: StrPath,
    format: Literal["merged", "gguf", "gguf-lora", "mlx", "mlx-lora"],
    **options: Unpack[ExportOptions],
) -> Export:
    """Writes the tuned model for other programs and measures it, as `temper export` does."""
    with tempfile.TemporaryDirectory(prefix="temper-") as folder:
        valid = rows_file(options.get("valid"), Path(folder), "valid")
        flags = flags_of({**options, "valid": valid}, ExportOptions)
        flags += [f"--output={os.fspath(output)}", f"--format={format}"]
        return build(Export, Process("export", flags, run).run(), path=Path(output).absolute())


def devices() -> list[Device]:
    """The devices that can be used. One is `selected` unless a call names another."""
    found = Process("devices", []).run()
    return [build(Device, device, selected=device["id"] == found["selected"]) for device in found["devices"]]
