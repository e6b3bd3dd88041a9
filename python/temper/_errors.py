class Error(Exception):
    """A failure, with the message that the command line would print."""


class UsageError(Error, ValueError):
    """A wrong option, whatever the files hold."""


class Stop(Exception):
    """Raised by a callback to end training or an answer early. The call then returns what there is."""
