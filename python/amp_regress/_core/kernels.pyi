class KernelBody:
    is_running: bool
    is_provisional: bool
    """No fault is looked for in the ops meanwhile, since a mask may yet discard their lanes."""
    saw_nonfinite: bool
    """A watch sets it when a provisional op gives a non-finite value."""

def kernel_body() -> KernelBody:
    """This thread's."""

def see_inside(op_name: str, /) -> None:
    """From now on, observers see the ops inside this custom op, and not the op."""
