"""The ops that `torch.library.custom_op` and `triton_op` define in Python."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library import custom_ops

Body = Callable[..., Any]


def definitions() -> list[Any]:
    return list(custom_ops.OPDEFS.values())


def name_of(definition: Any) -> str:
    return str(definition._qualname)


def function_of(definition: Any) -> Body:
    function: Body = definition._init_fn
    return function


def has_body_for_gpus_only(definition: Any) -> bool:
    """Or one for every device."""
    bodies = definition._backend_fns
    return "cpu" not in bodies and ("cuda" in bodies or None in bodies)


@contextlib.contextmanager
def gpu_body_on_cpu(definition: Any, call: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile CPU tensors go to `call(body for CUDA, body for others or None, args, kwargs)`."""
    bodies = definition._backend_fns
    general = bodies.get(None)

    def run(*args: Any, **kwargs: Any) -> Any:
        return call(bodies.get("cuda", general), general, args, kwargs)

    with contextlib.ExitStack() as undo:
        if general is None:
            library: Any = torch.library.Library(definition._namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
            undo.callback(library._destroy)
            library.impl(definition._name, run, "CompositeExplicitAutograd")
        else:
            undo.callback(bodies.__setitem__, None, general)
            bodies[None] = run
        yield
