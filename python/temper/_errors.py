class Error(Exception):
    """A failure, with the message that the command line would print, and a `code` to act on."""

    code = "failed"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class UsageError(Error, ValueError):
    """A wrong option, whatever the files hold."""

    code = "usage"


class Stop(Exception):
    """Raised by a callback to end training or an answer early. The call then returns what there is."""


def error_from(report: dict[str, str]) -> Error:
    """The exception for the program's `{"code", "message"}`."""
    return (UsageError if report["code"] == UsageError.code else Error)(report["message"], report["code"])
