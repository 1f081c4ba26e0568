"""Keeps a checked command from changing the user's files or reaching an experiment tracker.

The preloaded library from harness/sandbox looks after the files. This package sets it up, reads
what it has kept, and guards the Python clients of trackers and of the Hub.
"""

from amp_regress._script.sandbox.joining import join as join

TYPE_CHECKING = False
if TYPE_CHECKING:
    from amp_regress._script.sandbox.box import LIBRARY as LIBRARY
    from amp_regress._script.sandbox.box import Changes as Changes
    from amp_regress._script.sandbox.box import Sandbox as Sandbox
    from amp_regress._script.sandbox.box import check_folder as check_folder
    from amp_regress._script.sandbox.box import preload as preload
else:
    # Every Python process of a command imports this package, and needs only `join`.
    def __getattr__(name: str) -> object:
        if name not in ("LIBRARY", "Changes", "Sandbox", "check_folder", "preload"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from amp_regress._script.sandbox import box

        return getattr(box, name)
