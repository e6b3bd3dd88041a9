"""The `temper` command, which becomes the native program."""

import os
import signal
import sys

from temper._process import environment, program


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    os.execve(program(), [program(), *sys.argv[1:]], environment())


if __name__ == "__main__":
    main()
