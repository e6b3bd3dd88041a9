"""The native program as a child process. The functions run_piped_* in src/cli are its other end.

In a process of its own, Temper shares no GPU context, signal handler or library with the caller's PyTorch, a
driver's crash is an exception, and all memory comes back when the work ends.
"""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable
from importlib import resources, util
from pathlib import Path
from typing import IO, Any, cast

from temper._errors import Error, Stop, error_from

Message = dict[str, Any]

INTERRUPTED_STATUS = 130


def program() -> str:
    return str(resources.files("temper") / "bin" / "temper")


def environment() -> dict[str, str]:
    """Ours, with pip's `nvidia` packages last on the loader's path: an environment need not be activated."""
    nvidia = util.find_spec("nvidia")
    packages = (nvidia and nvidia.submodule_search_locations) or []
    folders = [str(folder) for package in packages for folder in sorted(Path(package).glob("*/lib"))]
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    return os.environ | ({"LD_LIBRARY_PATH": path} if folders else {})


def show(text: str) -> None:
    # Through sys.stderr, so that notebooks and redirect_stderr get it. A run outlives the reader of its log.
    with contextlib.suppress(OSError):
        if text and sys.stderr:
            sys.stderr.write(text)
            sys.stderr.flush()


def object_in(line: str) -> Message | None:
    try:
        value = json.loads(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


class Process:
    def __init__(self, command: str, flags: list[str], *paths: str | os.PathLike[str]) -> None:
        positional = ["--", *(os.fspath(path) for path in paths)] if paths else []
        try:
            # In a session of its own, the child gets Ctrl-C only through us, so a model outlives it.
            self._child = subprocess.Popen(
                [program(), "--piped", command, "--json", *flags, *positional],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                env=environment() | {"TEMPER_LOG": "json"},
                start_new_session=True,
            )
        except OSError as error:
            raise Error(f"cannot start {program()}: {error.strerror}") from error
        pipes = (self._child.stdin, self._child.stdout, self._child.stderr)
        self._input, self._output, self._log = cast(tuple[IO[bytes], IO[bytes], IO[bytes]], pipes)
        self._unfinished = {self._output: b"", self._log: b""}  # the last line of each pipe that is open
        self._messages: list[Message] = []
        self._error: Error | None = None  # the program's last report of a failure, until it is raised
        self.stopped = False  # by a callback

    def send(self, line: str) -> None:
        rest = memoryview(f"{line}\n".encode())
        with contextlib.suppress(BrokenPipeError):  # the next receive() finds out why
            while rest:
                rest = rest[self._input.write(rest) :]

    def receive(self) -> Message | None:
        """The next message, or None once the program has ended. Its log is shown meanwhile."""
        while self._unfinished and not self._messages:
            with selectors.DefaultSelector() as selector:
                for pipe in self._unfinished:
                    selector.register(pipe, selectors.EVENT_READ, pipe)
                ready = selector.select()
            for key, _ in ready:
                self._read(key.data)
        return self._messages.pop(0) if self._messages else None

    def result(self, on_report: Callable[[Any], object] | None = None) -> Message:
        """The first message that is no report. An error from the program is raised."""
        self.stopped = False
        while (message := self.receive()) is not None:
            if "error" in message:
                raise error_from(message["error"])
            if "report" not in message:
                return message
            try:
                if on_report:
                    on_report(message["report"])
            except Stop:
                self.stopped = True
            self.send("stop" if self.stopped else "go")
        raise self.failure()

    def run(self, on_report: Callable[[Any], object] | None = None) -> Message:
        """The result of a whole command. Any exception here, such as Ctrl-C's, first lets a run be saved."""
        try:
            message = self.result(on_report)
            if self._wait() != 0 and not self.stopped:
                raise self.failure()
            return message
        except BaseException:
            self._child.terminate()
            self._wait()
            raise
        finally:
            self.close()  # after a second Ctrl-C, this kills it

    def failure(self) -> Error:
        status = self._wait()
        if error := self._error:
            self._error = None
            return error
        if status == INTERRUPTED_STATUS:
            return Error("Temper's process was interrupted by a signal", "interrupted")
        if status < 0:
            hint = "; the system may have run out of memory" if -status == signal.SIGKILL else ""
            return Error(f"Temper's process died ({signal.strsignal(-status)}){hint}", "died")
        return Error(f"Temper's process ended with status {status}")

    def is_alive(self) -> bool:
        return self._child.poll() is None  # false in a forked copy of Python, whose child it is not

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        for pipe in (self._input, self._output, self._log):
            pipe.close()
        if self._error:  # no exception has taken it, as when saving fails after Ctrl-C
            show(f"error: {self._error}\n")

    def _wait(self) -> int:
        self.send("stop")  # closing the pipe would not do, since a forked Python may hold it too
        while (message := self.receive()) is not None:
            if "error" in message:
                self._error = error_from(message["error"])
        return self._child.wait()

    def _read(self, pipe: IO[bytes]) -> None:
        data = pipe.read(1 << 16)
        *lines, self._unfinished[pipe] = (self._unfinished[pipe] + data).split(b"\n")
        if not data and (last := self._unfinished.pop(pipe)):
            lines.append(last)
        for line in lines:
            text = line.decode(errors="replace") + "\n"
            message = object_in(text)
            if message is None:
                show(text)  # a GPU's driver may print too
            elif pipe is self._output:
                self._messages.append(message)
            elif (level := message.get("level")) != "error":  # an error comes as a message too
                show(f"{'warning: ' if level == 'warning' else ''}{message.get('message')}\n")
