class UnsupportedError(RuntimeError):
    """The code asked for something that cannot run with the emulated GPU's arithmetic."""
