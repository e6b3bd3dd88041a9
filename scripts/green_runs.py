"""Remembers the inputs with which costly checks have passed on this machine, so that they need not run again.

A record is an empty file named by the hash of the check's name, its input files and the other facts that it
depends on. The hash holds no checkout's path, so every clone on the machine shares the records.
"""

import hashlib
import os
import sys
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RECORDS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "temper-dev" / "green"


def say(text: str) -> None:
    print(f"run: {text}", file=sys.stderr, flush=True)


@cache
def content_hash(file: Path, changed_ns: int) -> str:
    """The time of the last change only makes the cache read an edited file again."""
    return f"{hashlib.sha256(file.read_bytes()).hexdigest()} {file.stat().st_mode & 0o100}"


def describe(files: Iterable[Path]) -> list[str]:
    return sorted(
        f"{file} {content_hash(file, file.stat().st_ctime_ns)}".replace(str(ROOT), ".")
        for file in files
        if file.exists()
    )


class Check:
    """Make it before the check runs: that is when its inputs are read."""

    def __init__(self, name: str, files: Iterable[Path], facts: str) -> None:
        self.name, self.files, self.facts = name, list(files), facts.replace(str(ROOT), ".")
        self.record = self.current_record()

    def current_record(self) -> Path:
        text = "\n".join([self.name, self.facts, *describe(self.files)])
        return RECORDS / hashlib.sha256(text.encode()).hexdigest()

    def is_due(self) -> bool:
        """If the check is not due, this says why."""
        if os.environ.get("TEMPER_RUN_ALL") or not self.record.exists():
            return True
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.record.stat().st_mtime))
        say(f"skipping {self.name}: it passed on {when} with the same inputs (TEMPER_RUN_ALL=1 runs it)")
        return False

    def finish(self, *, remember: bool) -> None:
        """A file that was edited while the check ran leaves no record."""
        if remember and self.current_record() == self.record:
            RECORDS.mkdir(parents=True, exist_ok=True)
            self.record.touch()
        else:
            self.record.unlink(missing_ok=True)
