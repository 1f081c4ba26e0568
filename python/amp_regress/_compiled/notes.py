"""What a verdict says of this process's compiled functions."""

import collections

import torch

from amp_regress._torch.compiler import CompiledCall

# These run eager mode's kernels.
_EAGER_BACKENDS = ("eager", "aot_eager", "cudagraphs")
_NAMES_SHOWN = 3

_functions: dict[str, dict[str, None]] = {}
"""By backend, in order of their first call."""
_calls: collections.Counter[str] = collections.Counter()


def note_call(call: CompiledCall) -> None:
    _calls[call.backend] += 1
    is_module = isinstance(call.function, torch.nn.Module)
    is_pytorchs = not is_module and str(getattr(call.function, "__module__", "")).startswith(
        "torch."
    )
    if is_pytorchs and call.backend != "inductor":  # As flex_attention does, only to trace.
        return
    kind = type(call.function).__name__
    name = kind if is_module else getattr(call.function, "__qualname__", kind)
    _functions.setdefault(call.backend, {})[name.rpartition("<locals>.")[2]] = None


def inductor_calls() -> int:
    return _calls["inductor"]


def not_checked() -> list[str]:
    notes = []
    for backend, functions in _functions.items():
        names = ", ".join(list(functions)[:_NAMES_SHOWN])
        if len(functions) > _NAMES_SHOWN:
            names += f" and {len(functions) - _NAMES_SHOWN} more"
        if backend == "inductor":
            notes.append(
                f"torch.compile compiles {names}. That code ran op by op with the roundings of "
                "Inductor's fused kernels, and the generated kernels themselves did not run."
            )
        elif backend not in _EAGER_BACKENDS:
            notes.append(
                f"{names} ran eagerly, and not through torch.compile's backend {backend!r}."
            )
    return notes
