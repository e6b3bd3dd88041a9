"""A model that stays loaded between answers."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, Unpack

from temper._errors import Error, UsageError
from temper._keywords import GenerateOptions, LoadOptions, StrPath
from temper._options import flags_of
from temper._process import Process
from temper._results import Answer, build
from temper._rows import to_json


class Model:
    """What `load` returns. It holds its memory until it is closed or collected."""

    device: str
    context: int  # the most tokens of a prompt and its answer

    def __init__(self, name: str, process: Process) -> None:
        self._name = name
        self._process = process
        self._close = weakref.finalize(self, process.close)
        self._turn = threading.RLock()
        self._answering = False
        try:
            ready = process.result()
        except BaseException:
            self._close()
            raise
        self.device, self.context = ready["device"], ready["context"]

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        on_text: Callable[[str], object] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Answer:
        """Answers a user's message, or a conversation of `{"role", "content"}` dicts.

        `on_text` gets the text as it comes, and may raise `Stop`. Threads take turns. The model stays loaded
        after Ctrl-C, or an error in the prompt or the callback.
        """
        flags = flags_of(options, GenerateOptions)
        try:
            request = to_json({"prompt": prompt, "flags": flags, "stream": on_text is not None})
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"the prompt: {error}") from error
        with self._turn:
            self._check_idle()
            if not self._close.alive:
                raise Error("the model is closed")
            if not self._process.is_alive():
                raise Error("the model's process has ended or is another's, as after a fork: load it again")
            try:
                self._answering = True
                self._process.send(request)
                reply = self._process.result(lambda text: on_text and text and on_text(text))
            except BaseException:
                self._abandon()
                raise
            finally:
                self._answering = False
        return build(Answer, reply)

    def close(self) -> None:
        """Frees the model's memory, once an answer that is under way has ended."""
        with self._turn:
            self._check_idle()
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<temper.Model {self._name!r} {f'on {self.device}' if self._close.alive else 'closed'}>"

    def _check_idle(self) -> None:
        if self._answering:
            raise Error("a model cannot be used from its own callback")

    def _abandon(self) -> None:
        """Ends the request, wherever an exception has cut into it."""
        try:
            if self._process.is_alive():
                self._process.send("\nsync")  # the empty line stops an answer, or ends half a request
                while (message := self._process.receive()) is not None:
                    if "sync" in message:
                        return
            self._close()
        except BaseException:  # a second Ctrl-C
            self._close()
            raise


def load(model: StrPath, **options: Unpack[LoadOptions]) -> Model:
    """Loads a language model for generation: a Hugging Face id, a folder, a GGUF file or a run."""
    return Model(os.fspath(model), Process("chat", flags_of(options, LoadOptions), model))
