"""A run's rows, which `export` needs later. They stay in the user's cache, as people share run folders.

Each call of `train` has a folder there, which it locks. Afterwards the folder stays while its run names it.
"""

import contextlib
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from temper._errors import Error

LOCK = ".lock"
RUN = "run"  # a file that holds the run folder's path
RECORDS = ("run.json", ".lock")  # in a run folder; the second tells of a run that has yet to be saved
ROWS_IN_RUN = re.compile(r"(data|valid)-[0-9a-f]{16}\.jsonl|\.[0-9a-f]{32}\.tmp")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "temper" / "rows"


@contextlib.contextmanager
def locked(folder: Path, flags: int = 0) -> Iterator[None]:
    with (folder / LOCK).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, while a forked worker has a copy


def is_named_by(run: Path, name: str) -> bool:
    return any((run / each).is_file() and name.encode() in (run / each).read_bytes() for each in RECORDS)


def remove_unused(cache: Path) -> None:
    """Under the cache's lock. A folder that is in use stays, as does one whose run cannot be read."""
    for folder in cache.glob("[0-9a-f]" * 32):
        with contextlib.suppress(OSError):
            with locked(folder, fcntl.LOCK_NB):
                note = folder / RUN
                if note.exists() and is_named_by(Path(os.fsdecode(note.read_bytes())), folder.name):
                    continue
            shutil.rmtree(folder)


def clear_cache() -> None:
    """Of the rows whose runs are gone or have been replaced."""
    cache = cache_folder()
    with contextlib.suppress(OSError), locked(cache):
        remove_unused(cache)


@contextlib.contextmanager
def folder_for(run: Path) -> Iterator[Path]:
    """A new folder that only this user can read."""
    cache = cache_folder()
    folder = cache / uuid.uuid4().hex
    with contextlib.ExitStack() as held:
        try:
            cache.mkdir(0o700, parents=True, exist_ok=True)
            with locked(cache):
                remove_unused(cache)
                folder.mkdir(0o700)
                held.enter_context(locked(folder))
            (folder / RUN).write_bytes(os.fsencode(run.resolve()))
        except OSError as error:
            advice = "set XDG_CACHE_HOME to another folder, or give the rows as a file"
            raise Error(f"{cache}: cannot keep the rows: {error.strerror}; {advice}") from error
        yield folder


def remove_rows_in_run(run: Path) -> None:
    """A run of format 1 may have its rows in RUN/rows. They go once it has been resumed or replaced."""
    folder = run / "rows"
    unused = [
        path
        for path in folder.glob("*")
        if ROWS_IN_RUN.fullmatch(path.name) and not is_named_by(run, path.name)
    ]
    for path in unused:
        path.unlink(missing_ok=True)
    if unused and not any(folder.iterdir()):
        folder.rmdir()
