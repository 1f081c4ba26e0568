"""The one registry of what amp_regress replaces in PyTorch, and the one way to replace it."""

import contextlib
import functools
import os
import pkgutil
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from amp_regress._errors import UnsupportedError
from amp_regress._imports import after_import, stop_waiting

Function = TypeVar("Function", bound=Callable[..., Any])
Wrapper = Callable[..., Any]
"""Is called in place of a function, with that function as its first argument."""
Change = Callable[[], contextlib.AbstractContextManager[object]]

registry: dict[str, "Target"] = {}
# Reentrant, because the garbage collector may end a subscription at any moment.
_lock = threading.RLock()
# Otherwise a DataLoader's worker could be forked while another thread holds it.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Target:
    """A function, a class or a value, by its dotted name. It is only changed while it is in use."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.since: str | None = None
        self.until: str | None = None
        self._wrappers: tuple[tuple[int | None, Wrapper], ...] = ()
        self._installed = contextlib.ExitStack()
        package = name.partition(".")[0]
        self._is_optional = package != "torch" and package not in sys.stdlib_module_names
        self._module = re.sub(r"\.[A-Z].*", "", name.rpartition(".")[0])

    def find(self) -> tuple[Any, str] | None:
        """Its owner and its attribute, or None where it may be absent and is."""
        owner_name, _, attribute = self.name.rpartition(".")
        # Importing a part of a package that is itself being imported can break that package.
        if self._is_optional and self._module not in sys.modules:
            return None
        with contextlib.suppress(AttributeError, ImportError):
            if hasattr(owner := _resolved(owner_name), attribute):
                return owner, attribute
        if self._is_optional or not self._is_in_this_version():
            return None
        raise UnsupportedError(
            f"amp_regress has to replace {self.name}, and PyTorch {torch.__version__} has no such "
            "thing. Upgrade amp_regress, or use a PyTorch version that it supports."
        )

    @contextlib.contextmanager
    def wrapped(self, wrapper: Wrapper, *, all_threads: bool = False) -> Iterator[None]:
        """Sends this thread's calls to `wrapper`. The latest wrapper is the outermost."""
        entry = (None if all_threads else threading.get_ident(), wrapper)
        with _lock:
            if not self._wrappers and self._is_optional:
                self._installed.callback(stop_waiting, self._module, self._install)
                after_import(self._module, self._install)
            elif not self._wrappers:
                self._install()
            self._wrappers += (entry,)
        try:
            yield
        finally:
            with _lock:
                self._wrappers = tuple(each for each in self._wrappers if each is not entry)
                if not self._wrappers:
                    self._installed.close()

    @contextlib.contextmanager
    def substituted(self, make: Callable[[Any], object]) -> Iterator[None]:
        """Puts `make(value)` in place of a value that is not called, for all threads."""
        with contextlib.ExitStack() as stack:
            if place := self.find():
                value = make(getattr(*place))
                stack.enter_context(_assigned(*place, value))
                stack.callback(setattr, *place, value)  # Whatever was assigned since is undone too.
            yield

    def _install(self, module: object = None) -> None:
        with _lock:
            if place := self.find():
                self._installed.enter_context(self._replaced(*place))

    def _is_in_this_version(self) -> bool:
        # A nightly build of a version already has what that version will have.
        version = torch.torch_version.TorchVersion(".".join(torch.__version__.split(".")[:2]))
        return not (self.since and version < self.since) and not (
            self.until and version >= self.until
        )

    @contextlib.contextmanager
    def _replaced(self, owner: Any, attribute: str) -> Iterator[None]:
        is_current = True

        def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            here = threading.get_ident()
            for thread, wrapper in self._wrappers if is_current else ():
                if thread is None or thread == here:
                    function = functools.partial(wrapper, function)
            return function(*args, **kwargs)

        original = getattr(owner, attribute)
        is_plain_function = isinstance(original, types.FunctionType) and not original.__closure__
        if isinstance(original, type):
            replacement = _assigned(owner, attribute, _class_like(original, call))
        elif is_plain_function and isinstance(owner, types.ModuleType):
            replacement = _redirected(original, call)
        else:
            replacement = _assigned(owner, attribute, _function_like(original, call))
        try:
            with replacement:
                yield
        finally:
            # If other code has kept the replacement, it does nothing from now on.
            is_current = False


def target(name: str, *, since: str | None = None, until: str | None = None) -> Target:
    """Registers `name`. PyTorch must have it from version `since` on, and before `until`.

    The parts of other packages, such as Triton, are left alone until their module is loaded.
    """
    found = registry.setdefault(name, Target(name))
    found.since, found.until = since or found.since, until or found.until
    return found


class PatchSet:
    """Patches that are declared once, and applied together by each thread that needs them."""

    def __init__(self) -> None:
        self._for_one_thread: list[Change] = []
        self._for_all_threads: list[Change] = []
        self._users = 0
        self._shared = contextlib.ExitStack()

    def wrap(
        self, *targets: str | Target, all_threads: bool = False
    ) -> Callable[[Function], Function]:
        """Sends calls to the decorated function, with the original first."""

        def register(wrapper: Function) -> Function:
            changes = self._for_all_threads if all_threads else self._for_one_thread
            for each in targets:
                found = target(each) if isinstance(each, str) else each
                changes.append(functools.partial(found.wrapped, wrapper, all_threads=all_threads))
            return wrapper

        return register

    def wrap_once_imported(self, module: str, attribute: str) -> Callable[[Function], Function]:
        """For another package, which may be loaded later or never. It acts on all threads."""
        return self.wrap(f"{module}.{attribute}", all_threads=True)

    def replace(self, owner: str, /, **functions: Callable[..., Any]) -> None:
        """Sends the calls of each of `owner`'s attributes to a function."""
        for attribute, function in functions.items():
            self.wrap(f"{owner}.{attribute}")(functools.partial(_without_original, function))

    def substitute(self, name: str, make: Callable[[Any], object]) -> None:
        self.meanwhile(functools.partial(target(name).substituted, make))

    def meanwhile(self, change: Change) -> None:
        """Keeps a context open for as long as any thread has the set applied."""
        self._for_all_threads.append(change)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with _lock:
                self._users += 1
                stack.callback(self._leave)
                for change in self._for_all_threads if self._users == 1 else ():
                    self._shared.enter_context(change())
            for change in self._for_one_thread:
                stack.enter_context(change())
            yield

    def _leave(self) -> None:
        with _lock:
            self._users -= 1
            if self._users == 0:
                self._shared.close()


_Call = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def _resolved(name: str) -> Any:
    # A module that has only just run is not yet an attribute of its package.
    return sys.modules.get(name) or pkgutil.resolve_name(name)


def _without_original(function: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _function_like(original: Callable[..., Any], call: _Call) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return call(original, args, kwargs)

    return stand_in


def _class_like(original: type, call: _Call) -> type:
    stand_in: Any = _stand_in_for(original)
    type(stand_in).construct = staticmethod(call)
    return stand_in  # type: ignore[no-any-return]


@functools.cache
def _stand_in_for(original: type) -> type:
    """It stays a class: to `isinstance`, to subclasses and in annotations."""
    base: Any = type(original)

    class StandIn(base):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            return cls.construct(original, args, kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) and (
                cls is stand_in or cls in type(instance).__mro__
            )

    stand_in: type = StandIn(original.__name__, (original,), {"__module__": original.__module__})
    return stand_in


@contextlib.contextmanager
def _assigned(owner: Any, attribute: str, value: Any) -> Iterator[None]:
    is_inherited = attribute not in vars(owner)
    original = vars(owner).get(attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        # If another library has wrapped it since, its wrapper stays.
        if vars(owner).get(attribute) is value:
            delattr(owner, attribute) if is_inherited else setattr(owner, attribute, original)


def _forward(*args: Any, _amp_regress_call: Any, **kwargs: Any) -> Any:
    return _amp_regress_call(args, kwargs)


@contextlib.contextmanager
def _redirected(function: types.FunctionType, call: _Call) -> Iterator[None]:
    """Changes the function and not its name, which reaches those who imported it too."""
    code, defaults = function.__code__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults
    attributes = function.__dict__
    function.__dict__ = {"__wrapped__": original, **attributes}
    # In this order the function can be called at every moment, by any thread.
    function.__kwdefaults__ = {
        **(defaults or {}),
        "_amp_regress_call": functools.partial(call, original),
    }
    function.__code__ = _forward.__code__
    try:
        yield
    finally:
        function.__code__ = code
        function.__kwdefaults__ = defaults
        function.__dict__ = attributes
