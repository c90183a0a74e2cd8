"""Selvedge's tool and libraries. `import selvedge.auto` puts this process on them."""

import os
import sys
from pathlib import Path
from typing import NoReturn

PREFIX = Path(__file__).resolve().parent
TOOL = PREFIX / "bin/selvedge"


def main() -> NoReturn:
    """The `selvedge` command."""
    import signal

    # Python ignores these, and the programs that the tool starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(TOOL, [str(TOOL), *sys.argv[1:]])
