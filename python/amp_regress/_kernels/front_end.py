"""Compiles a kernel with Triton's private parts. It stops at the IR, and writes no cache."""

import dataclasses
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from amp_regress._errors import UnsupportedError
from amp_regress._kernels import ir, passes

Capability = tuple[int, int]

_OLDEST_TRITON = (3, 6)
# Those of Triton's own first stage. Block pointers and descriptors become plain pointers.
_PASSES = (
    "common.add_inliner",
    "ttir.add_rewrite_tensor_pointer",
    "ttir.add_rewrite_tensor_descriptor_to_pointer",
    "common.add_canonicalizer",
    "ttir.add_combine",
    "ttir.add_reorder_broadcast",
    "common.add_cse",
    "common.add_symbol_dce",
)


@dataclasses.dataclass
class Call:
    """A kernel as compiled for some arguments."""

    name: str
    kernel: ir.Kernel
    options: Any
    arguments: dict[str, Any]
    """By name, with the constants."""
    parameters: list[tuple[str, Any]]
    """What the IR takes, in order: tensors and numbers, each with its argument's name."""


def target_for(capability: Capability) -> Any:
    from triton.backends.compiler import GPUTarget

    return GPUTarget("cuda", 10 * capability[0] + capability[1], 32)


def name_of(function: Any) -> str:
    """Such as "trl's Triton kernel _forward_kernel"."""
    module = sys.modules.get(function.fn.__module__)
    library = (getattr(module, "__package__", None) or "").partition(".")[0]
    owner = library or Path(function.fn.__code__.co_filename).name
    return f"{owner}'s Triton kernel {function.fn.__name__}"


class _Compiler:
    """For one kernel and one kind of card. Triton's own caches are left to real GPUs."""

    def __init__(self, function: Any, capability: Capability) -> None:
        import triton
        from triton.compiler import make_backend
        from triton.runtime.jit import create_function_from_signature

        if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
            raise UnsupportedError(
                f"emulate() needs Triton {_OLDEST_TRITON[0]}.{_OLDEST_TRITON[1]} or later to run "
                f"{name_of(function)}, and this is {triton.__version__}"
            )
        if function.is_gluon():
            raise UnsupportedError(f"{name_of(function)} is in Gluon, which emulate() cannot run")
        self._name = name_of(function)
        self._target = target_for(capability)
        self._backend = make_backend(self._target)
        self._bind = create_function_from_signature(
            function.signature, function.params, self._backend
        )
        self._keys: dict[Any, str] = {}
        self._kernels: dict[str, tuple[ir.Kernel, Any]] = {}

    def bind(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        from triton import knobs
        from triton.runtime.jit import compute_cache_key

        debug = bool(kwargs.get("debug", function.debug) or knobs.runtime.debug)
        kwargs = {"sanitize_overflow": debug, **kwargs, "debug": debug}
        arguments, specialization, options = self._bind(*args, **kwargs)
        # Alignment only guides the later stages, and is no reason to compile again.
        essentials = [each if "constexpr" in str(each[0]) else each[0] for each in specialization]
        key = compute_cache_key(self._keys, essentials, options)
        if key not in self._kernels:
            pack = function._pack_args  # noqa: SLF001
            packed = pack(self._backend, kwargs, arguments, specialization, options)
            self._kernels[key] = self._compile(function, *packed[:3]), packed[0]
        for (name, _), (value, scope) in function.used_global_vals.items():
            if scope.get(name) != value:
                raise RuntimeError(f"the global {name} has changed since {self._name} was compiled")
        parameters = [
            (name, part)
            for (name, value), (kind, _) in zip(arguments.items(), specialization, strict=True)
            for part in _parts(kind, value)
        ]
        kernel, parsed_options = self._kernels[key]
        if len(parameters) != len(kernel.parameter_types):
            raise UnsupportedError(f"{self._name} has an argument that emulate() cannot pass")
        return Call(function.fn.__name__, kernel, parsed_options, arguments, parameters)

    def _compile(self, function: Any, options: Any, signature: Any, constants: Any) -> ir.Kernel:
        import triton
        from triton._C import libtriton
        from triton.compiler import ASTSource

        context = libtriton.ir.context()
        libtriton.ir.load_dialects(context)
        self._backend.load_dialects(context)
        module = ASTSource(function, signature, constants).make_ir(
            self._target,
            options,
            self._backend.get_codegen_implementation(options),
            self._backend.get_module_map(),
            context,
        )
        manager = libtriton.ir.pass_manager(context)
        for group, name in (each.split(".") for each in _PASSES):
            if add := getattr(getattr(libtriton.passes, group), name, None):
                add(manager)
        manager.run(module, "emulate")
        code = function.fn.__code__
        start = ir.Line(code.co_filename, code.co_firstlineno)
        kernel = ir.parse(
            module.str(), self._name, start, f"{Path(triton.__file__).parent}{os.sep}"
        )
        passes.prepare(kernel, options.enable_fp_fusion)
        return kernel


def _parts(kind: Any, value: Any) -> Iterator[Any]:
    if isinstance(kind, tuple):
        for inner_kind, inner in zip(kind, value, strict=True):
            yield from _parts(inner_kind, inner)
    elif kind.startswith("tensordesc"):
        layout = (*value.shape, *value.strides)
        rounding = [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []
        yield from (value.base, *layout, value.padding == "nan", *rounding, *layout)
    elif kind != "constexpr":
        yield value


_compilers: weakref.WeakKeyDictionary[Any, dict[Capability, _Compiler]] = (
    weakref.WeakKeyDictionary()
)


def bind(function: Any, capability: Capability, args: Any, kwargs: dict[str, Any]) -> Call:
    """Compiles a `JITFunction` for these arguments, unless it has been already."""
    by_card = _compilers.setdefault(function, {})
    if capability not in by_card:
        by_card[capability] = _Compiler(function, capability)
    return by_card[capability].bind(function, args, kwargs)
