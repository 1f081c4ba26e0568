"""The entry point of `amp_regress check`."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import amp_regress
from amp_regress._script.options import EXIT_BAD_CALL, EXIT_INTERRUPTED, BadCall, parse


def main(arguments: Sequence[str], server: Path | None = None) -> int:
    """`arguments` begin with `check` or `python`. A `server` spares the first run its imports."""
    try:
        options = parse(arguments)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that nothing is left behind.
        amp_regress.Gpu  # noqa: B018  Only now PyTorch, which takes seconds to load.
        from amp_regress._script.gpu_list import check_on_each

        return check_on_each(options, server)
    except (BadCall, ImportError, ValueError) as error:
        print(f"amp_regress: {error}", file=sys.stderr)
        return EXIT_BAD_CALL
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
