class UnsupportedError(RuntimeError):
    """The code asked for something that cannot be emulated or rerun. The message says what to do.

    `emulate` raises it for custom CUDA kernels, a Triton operation that it lacks, other calls
    into the driver, a GPU that is not there, `CppFakeTensorMode`, and GPU code on a thread that is
    not emulating.

    Without a GPU, PyTorch switches off each `torch.autocast("cuda")` and `GradScaler` as it is
    made. amp_regress switches on those that were made after its import, and raises this for older
    ones. So import it first. Under pytest the package loads on first use, so write
    `from amp_regress import emulate`.

    Examples:
        >>> with amp_regress.emulate("a100"):
        ...     torch.ones(1, device="cuda:1")
        Traceback (most recent call last):
        amp_regress._errors.UnsupportedError: there is no cuda:1: emulate() has one GPU, cuda:0
    """


class UnemulatedOpWarning(UserWarning):
    """Some matrix ops ran with the CPU's arithmetic. The outermost `emulate` names them as it ends.

    Examples:
        >>> import warnings
        >>> warnings.simplefilter("error", amp_regress.UnemulatedOpWarning)
        >>> with amp_regress.emulate("a100"):
        ...     inverse = torch.linalg.inv(torch.eye(2))
        Traceback (most recent call last):
        amp_regress._errors.UnemulatedOpWarning: these ops did not run with the arithmetic of ...
    """
