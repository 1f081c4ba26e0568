"""Finds a script's models, and the names that it has for them."""

import contextlib
import gc
import itertools
import keyword
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from amp_regress._observe.model import ModelView, parameters_of
from amp_regress._observe.source_lines import users_frames
from amp_regress._torch.modules import children_of, own_parameters, unwrapped

_OURS = "_amp_regress_holder"


class Models:
    """In `view`, each module's path begins with the name of the outermost module that holds it."""

    def __init__(self) -> None:
        self.view = ModelView()
        self.roots: dict[str, Module] = {}
        self.handles: dict[str, tuple[str, int, str]] = {}
        """For each model: a file and a line that lead to its first call, and its name there."""
        self.on_change: Callable[[], None] = lambda: None
        self._without_weights: weakref.WeakSet[Module] = weakref.WeakSet()

    def note(self, module: Module) -> bool:
        """Returns whether `module` is a model, or a part of one. A loss or a transform is not."""
        module = unwrapped(module)
        if (name := self.view.name_of(module)) is not None:
            self._note_handle(name.partition(".")[0])
            return True
        if module in self._without_weights:
            return False
        if next(module.parameters(), None) is None:
            self._without_weights.add(module)
            return False
        self._add(_outermost_holders([module], _live_modules()))
        self._note_handle((self.view.name_of(module) or "").partition(".")[0])
        return True

    def note_optimizer(self, optimizer: Optimizer) -> None:
        trained = set(map(id, parameters_of(optimizer)))
        if unknown := trained - set(map(id, self.view.parameters().values())):
            everything = _live_modules()
            owners = [
                module
                for module in everything
                if not unknown.isdisjoint(map(id, own_parameters(module).values()))
            ]
            self._add(_outermost_holders(owners, everything))

    @contextlib.contextmanager
    def held_weakly(self) -> Iterator[None]:
        """Those that the garbage collector frees meanwhile are forgotten."""
        roots = weakref.WeakValueDictionary(self.roots)
        self.roots.clear()
        self.view.clear()
        yield
        self.roots.update(roots)
        self._add([])

    def trained_by(self, optimizers: Iterable[Optimizer]) -> Module:
        """The one model that they train, or a holder of all that they do."""
        trained = {id(x): x for optimizer in optimizers for x in parameters_of(optimizer)}
        parts: dict[str, Module] = {}
        for name, root in sorted(self.roots.items()):
            if [trained.pop(id(x)) for x in root.parameters() if id(x) in trained]:
                parts[name] = root
        if len(parts) == 1 and not trained:
            return next(iter(parts.values()))
        holder = Module()
        # Not by assignment, which refuses a model that is called "train" or "type".
        children: Any = children_of(holder)
        children.update(parts)
        loose: Any = own_parameters(holder)
        loose.update({f"parameter_{number}": x for number, x in enumerate(trained.values())})
        vars(holder)[_OURS] = True
        return holder

    def _add(self, found: list[Module]) -> None:
        """A model that is known already may have gained modules, or a wrapper such as PEFT's."""
        for root in found:
            if all(root is not each for each in self.roots.values()):
                inside = set(map(id, root.modules()))
                self.roots = {name: x for name, x in self.roots.items() if id(x) not in inside}
                self.roots[self._name_for(root)] = root
        self.view.clear()
        for name, root in self.roots.items():
            self.view.add(name, root)
        self.on_change()

    def _note_handle(self, name: str) -> None:
        """A variable of the outermost frame that has one, or an attribute like `trainer.model`."""
        if name in self.handles or (root := self.roots.get(name)) is None:
            return
        self.handles[name] = "", 0, ""
        for frame in reversed(list(users_frames())):
            variables = {k: x for k, x in frame.f_locals.items() if not k.startswith("_")}
            for text, value in itertools.chain(variables.items(), _attributes_of(variables)):
                if issubclass(type(value), Module) and unwrapped(value) is root:
                    self.handles[name] = frame.f_code.co_filename, frame.f_lineno, text
                    return

    def _name_for(self, root: Module) -> str:
        for frame in reversed(list(users_frames())):
            for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
                is_it = issubclass(type(value), Module) and unwrapped(value) is root
                if is_it and _is_free(name, self.roots) and not name.startswith(("_", "self")):
                    return name
        names = ("model", *(f"model_{number}" for number in range(2, len(self.roots) + 3)))
        return next(name for name in names if _is_free(name, self.roots))


def _attributes_of(variables: dict[str, object]) -> Iterator[tuple[str, Any]]:
    for name, owner in variables.items():
        with contextlib.suppress(AttributeError):
            attributes = dict(object.__getattribute__(owner, "__dict__"))
            yield from ((f"{name}.{key}", value) for key, value in attributes.items())


def _is_free(name: str, taken: Iterable[str]) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name not in taken


def _live_modules() -> list[Module]:
    # By type, because isinstance would wake up lazy modules and proxies.
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, Module)}
    modules = (each for each in everything if type(each) in kinds)
    return [each for each in modules if "_modules" in vars(each) and _OURS not in vars(each)]


def _outermost_holders(modules: list[Module], everything: list[Module]) -> list[Module]:
    """Where two models share a module, the larger counts, so that each run chooses the same."""
    holders: dict[int, list[Module]] = {}
    for holder in everything:
        for child in children_of(holder).values():
            holders.setdefault(id(child), []).append(holder)
    tops: dict[int, Module] = {}
    seen: set[int] = set()
    for module in modules:
        pending, reached = [module], []
        while pending:
            if id(each := pending.pop()) not in seen:
                seen.add(id(each))
                pending += holders.get(id(each), [])
                reached += [] if id(each) in holders else [each]
        if reached:
            top = unwrapped(max(reached, key=_size_and_kind))
            tops[id(top)] = top
    return sorted(tops.values(), key=_size_and_kind, reverse=True)


def _size_and_kind(module: Module) -> tuple[int, str]:
    return sum(1 for _ in module.modules()), type(module).__name__
