class UnsupportedError(RuntimeError):
    """The code asked for something that cannot run with the emulated GPU's arithmetic."""


class UnemulatedOpWarning(UserWarning):
    """Some ops ran with the CPU's arithmetic, and not with the emulated GPU's."""
