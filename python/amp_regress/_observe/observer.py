"""Turns a training loop's calls into events. Nothing else intercepts those calls."""

import contextlib
import functools
import inspect
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from amp_regress._observe.deepspeed import ENGINE_BACKWARD, ENGINE_STEP, dynamic_scaler_of
from amp_regress._observe.events import Call, Listener, UnobservedScaler, Update
from amp_regress._observe.look_ahead import LookAhead
from amp_regress._observe.model import ModelView, innermost
from amp_regress._observe.optimizer_hooks import in_this_thread
from amp_regress._observe.other_models import OtherModels
from amp_regress._observe.real_kernels import checked_launches
from amp_regress._observe.steps import Steps
from amp_regress._observe.watch_feed import ModuleFeed
from amp_regress._torch.patches import Target, target
from amp_regress._torch.scalers import scale_of, take_scale_back

_Original = Callable[..., Any]
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_NEW_OPTIMIZER = target("torch.optim.Optimizer.__init__")
_NEXT_BATCH = target("torch.utils.data.dataloader._BaseDataLoaderIter.__next__")
# These fetch one batch ahead of the one that they yield.
_PREPARED_LOADERS = [
    target(f"accelerate.data_loader.{name}.__iter__")
    for name in ("DataLoaderShard", "DataLoaderDispatcher")
]
_AUTOCAST = target("torch.autocast.__enter__")
_MODULE_CALL = target("torch.nn.Module._call_impl")
_REPLAYED_CALL = target("amp_regress._emulation.cuda_graphs.repeat_forward")
_BACKWARD = target("torch.autograd.backward")
_SCALE = target("torch.amp.GradScaler.scale")
_SCALER_STEP = target("torch.amp.GradScaler.step")
_SCALER_UPDATE = target("torch.amp.GradScaler.update")
_SCHEDULER_STEP = target("torch.optim.lr_scheduler.LRScheduler.step")

_FOLDER = __file__.rpartition("/")[0]
_EVENTS = [name for name in vars(Listener) if not name.startswith("_")]


class Observer:
    """While it is entered, its listeners hear of this thread's training.

    With `any_thread`, they hear only of the optimisers of `steps`, whichever thread steps those.
    Then nothing but those optimisers keeps the listeners alive.
    """

    def __init__(
        self,
        listeners: Sequence[Listener],
        steps: Steps,
        view: ModelView | None = None,
        *,
        any_thread: bool = False,
    ) -> None:
        self.steps = steps
        steps.on_end = self._end_step
        self._view = view or ModelView()
        self._other_models = OtherModels(self._view)
        self._any_thread = any_thread
        self._feeds_a_watch = any(isinstance(each, ModuleFeed) for each in listeners)
        self._handlers = {
            event: [
                getattr(listener, event)
                for listener in listeners
                if getattr(type(listener), event) is not getattr(Listener, event)
            ]
            for event in _EVENTS
        }
        self._hooks = contextlib.ExitStack()
        self._loaders_to_follow: list[Target] = []
        self._follows_engines = False
        self._updates_ahead_of_engine: int | None = None
        """While DeepSpeed's engine takes its step."""
        self._module_depth = 0
        self._look_ahead = LookAhead()
        self._in_backward = False
        self._last_scaled: tuple[object, float] = (None, 1.0)
        self._stepping_scaler: GradScaler | None = None
        self._updates = 0
        self._stepping: dict[Optimizer, tuple[types.FrameType | None, list[Update]]] = {}
        """The optimisers that are inside `step`, each with the frame that called its hooks."""

    def __enter__(self) -> "Observer":
        wanted = {*self.steps.needs, *(event for event in _EVENTS if self._handlers[event])}
        module_events = {"on_forward", "replace_forward", "on_module", "after_module"}
        with contextlib.ExitStack() as hooks:
            for patched, wrapper, events in (
                (_NEW_OPTIMIZER, self._new_optimizer, {"on_new_optimizer"}),
                (_NEXT_BATCH, self._next_batch, {"on_batch", "replace_batch"}),
                (_AUTOCAST, self._enter_autocast, {"on_autocast", "around_autocast"}),
                (_MODULE_CALL, self._call_module, module_events),
                (_REPLAYED_CALL, self._replay_module, module_events),
                (_SCALE, self._scale, {"on_scale", "around_scale"}),
                (_BACKWARD, self._backward, {"on_loss", "after_backward", "around_backward"}),
                (_SCHEDULER_STEP, self._scheduler_step, {"on_schedule", "around_schedule"}),
            ):
                if wanted & events:
                    hooks.enter_context(self._wrapped(patched, wrapper))
            hooks.enter_context(self._wrapped(_SCALER_STEP, self._scaler_step))
            hooks.enter_context(self._wrapped(_SCALER_UPDATE, self._scaler_update))
            if self._feeds_a_watch:
                hooks.enter_context(checked_launches())
            if self._any_thread:
                for optimizer in self.steps.optimizers:
                    hooks.enter_context(optimizer.register_step_pre_hook(self._before_optimizer))
                    hooks.enter_context(optimizer.register_step_post_hook(self._after_optimizer))
            else:
                hooks.enter_context(in_this_thread(self._before_optimizer, self._after_optimizer))
            self._hooks = hooks.pop_all()
        self._loaders_to_follow = (
            list(_PREPARED_LOADERS) if wanted & {"on_batch", "replace_batch"} else []
        )
        self._follow_prepared_loaders()
        self._follows_engines = False
        self._follow_engines()
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()
        self._last_scaled = (None, 1.0)
        self._stepping.clear()

    def _wrapped(
        self, patched: Target, wrapper: _Original
    ) -> contextlib.AbstractContextManager[None]:
        if not self._any_thread:
            return patched.wrapped(wrapper)
        return patched.wrapped(_weakly(wrapper), all_threads=True)

    def _tell(self, event: str, *arguments: Any) -> None:
        for handler in self._handlers[event]:
            handler(*arguments)

    def _around(self, event: str, function: _Original, *arguments: Any) -> _Original:
        for handler in self._handlers[event]:
            function = functools.partial(handler, function, *arguments)
        return function

    def _end_step(self) -> None:
        self._last_scaled = (None, 1.0)
        self._tell("on_step_end")

    def _new_optimizer(self, original: _Original, optimizer: Optimizer, *a: Any, **k: Any) -> None:
        original(optimizer, *a, **k)
        self._follow_prepared_loaders()  # A script has imported Accelerate by now, if it will.
        self._follow_engines()
        self.steps.note_new_optimizer(optimizer)
        self._tell("on_new_optimizer", optimizer)

    def _follow_prepared_loaders(self) -> None:
        for loader in [each for each in self._loaders_to_follow if each.find()]:
            self._loaders_to_follow.remove(loader)
            self._hooks.enter_context(self._wrapped(loader, self._prepared_batches))

    def _follow_engines(self) -> None:
        if not self._follows_engines and ENGINE_STEP.find():
            self._follows_engines = True
            self._hooks.enter_context(self._wrapped(ENGINE_BACKWARD, self._engine_backward))
            self._hooks.enter_context(self._wrapped(ENGINE_STEP, self._engine_step))

    def _engine_backward(self, original: _Original, engine: Any, *a: Any, **k: Any) -> Any:
        if scaler := dynamic_scaler_of(engine):
            self._tell("on_scale", scaler, None)
        return original(engine, *a, **k)

    def _engine_step(self, original: _Original, engine: Any, *a: Any, **k: Any) -> None:
        optimizer = innermost(engine.optimizer)
        if self._any_thread and optimizer not in self.steps.optimizers:
            original(engine, *a, **k)
            return
        self._updates_ahead_of_engine = self._updates
        try:
            original(engine, *a, **k)
            if not self._has_engine_updated():
                self._tell("after_update", self._begin_update(optimizer, withheld=True))
        finally:
            self._updates_ahead_of_engine = None
        self.steps.end_if_complete()

    def _has_engine_updated(self) -> bool:
        return self._updates_ahead_of_engine not in (None, self._updates)

    def _end_step_if_complete(self) -> None:
        if self._updates_ahead_of_engine is None:
            self.steps.end_if_complete()

    def _prepared_batches(self, original: _Original, loader: Any) -> Iterator[Any]:
        batches = original(loader)
        with contextlib.suppress(StopIteration):
            while True:
                yield self._next_batch(next, batches)

    def _next_batch(self, original: _Original, iterator: Any) -> Any:
        self._module_depth += 1  # A dataset's transforms are no forward passes of the model.
        try:
            batch = original(iterator)
        except StopIteration:
            for last in self._look_ahead.at_end(iterator):
                self._tell("on_batch", last)
            raise
        finally:
            self._module_depth -= 1
        if self._module_depth == 0:
            self.steps.note_batch()
            for replace in reversed(self._handlers["replace_batch"]):
                batch = replace(batch)
            for due in self._look_ahead.at_batch(iterator, batch):
                self._tell("on_batch", due)
        return batch

    def _enter_autocast(self, original: _Original, region: torch.autocast) -> Any:
        self._tell("on_autocast", region)
        return self._around("around_autocast", lambda: original(region), region)()

    def _call_module(self, original: _Original, module: Module, /, *a: Any, **k: Any) -> Any:
        call = Call(module, a, k)
        if self._module_depth == 0 and not self._in_backward:
            if self.steps.passes_over(module):
                return original(module, *a, **k)
            self.steps.note_forward(call)
            for replace in reversed(self._handlers["replace_forward"]):
                call = replace(call)
            self._tell("on_forward", call)
        name, output = self._view.name_of(module), None
        if name is not None:
            self.steps.note_module()
            self._tell("on_module", name)
        is_wanted = name is None and self._handlers["on_other_module"]
        if other := self._other_models.path_of(module) if is_wanted else None:
            self._tell("on_other_module", other)
        self._module_depth += 1
        try:
            output = original(module, *call.args, **call.kwargs)
            return output
        finally:
            self._module_depth -= 1
            if name is not None:
                self._tell("after_module", name, call, output)
            elif other:
                self._tell("after_other_module")

    def _replay_module(self, original: _Original, module: Module, nodes: object) -> None:
        """A CUDA graph's inputs are in place already."""
        self._call_module(lambda *_, **__: original(module, nodes), module)

    def _scale(self, original: _Original, scaler: GradScaler, outputs: Any) -> Any:
        if not scaler.is_enabled() or isinstance(scaler, UnobservedScaler):
            return original(scaler, outputs)
        node, scale = self._last_scaled
        scaled_before = scale if _is_scaled_by(outputs, node) else None
        self._tell("on_scale", scaler, scaled_before)
        scaled = self._around(
            "around_scale", lambda: original(scaler, outputs), outputs, scaled_before is not None
        )()
        if scaled is not outputs:
            total = (scaled_before or 1) * scale_of(scaler)
            self._last_scaled = (getattr(scaled, "grad_fn", None), total)
        return scaled

    def _backward(self, original: _Original, tensors: Any, *a: Any, **k: Any) -> None:
        if self._in_backward:  # A checkpoint's, or the same call on its way through a mode.
            original(tensors, *a, **k)
            return
        self.steps.note_backward()
        losses = list(tensors) if isinstance(tensors, Sequence) else [tensors]
        self._tell("on_loss", [loss for loss in losses if isinstance(loss, torch.Tensor)])
        self._in_backward = True
        try:
            self._around("around_backward", lambda given: original(given, *a, **k))(tensors)
        finally:
            self._in_backward = False
        self._tell("after_backward")

    def _scaler_step(
        self, original: _Original, scaler: GradScaler, optimizer: Optimizer, *a: Any, **k: Any
    ) -> Any:
        inner = innermost(optimizer)
        if self._any_thread and inner not in self.steps.optimizers:
            return original(scaler, optimizer, *a, **k)
        self._tell("on_scaler_step", scaler, inner)
        if not scaler.is_enabled():
            return original(scaler, optimizer, *a, **k)
        outer, self._stepping_scaler = self._stepping_scaler, scaler
        updates_before = self._updates
        try:
            result = original(scaler, optimizer, *a, **k)
            if self._updates == updates_before and not self._has_engine_updated():
                self._tell("after_update", self._begin_update(inner, withheld=True))
        except BaseException:
            take_scale_back(optimizer)
            raise
        finally:
            self._stepping_scaler = outer
        return result

    def _scaler_update(self, original: _Original, scaler: GradScaler, *a: Any, **k: Any) -> None:
        original(scaler, *a, **k)
        if scaler.is_enabled() and not isinstance(scaler, UnobservedScaler):
            self._end_step_if_complete()

    def _scheduler_step(self, original: _Original, scheduler: Any, *a: Any, **k: Any) -> None:
        self._tell("on_schedule", scheduler)
        self._around("around_schedule", functools.partial(original, scheduler, *a, **k))()

    def _begin_update(self, optimizer: Optimizer, withheld: bool) -> Update:
        self._updates += 1
        self.steps.note_update(optimizer)
        update = Update(optimizer, self._stepping_scaler, withheld)
        self._tell("on_update", update)
        return update

    def _before_optimizer(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if self._stepping:
            # No hook is called after a step that raises, so only the stack tells which still run.
            frames = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
            self._stepping = {key: run for key, run in self._stepping.items() if run[0] in frames}
        if optimizer in self._stepping or innermost(optimizer) is not optimizer:
            return None  # A subclass calls its parent's step, or a wrapper its optimiser's.
        if self._has_engine_updated():
            return None
        begun: list[Update] = []
        self._stepping[optimizer] = (_callers_frame(), begun)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            begun.append(self._begin_update(optimizer, withheld=False))
            return None

        def closure_then_update() -> Any:
            loss = closure()
            if not begun:  # L-BFGS calls it again, with the weights already moved.
                begun.append(self._begin_update(optimizer, withheld=False))
            return loss

        if len(args) > 1:
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_update}

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        frame, begun = self._stepping.get(optimizer, (None, []))
        if frame is not _callers_frame():
            return
        del self._stepping[optimizer]
        for update in begun:
            self._tell("after_update", update)
        if self._stepping_scaler is None and not self._stepping:
            self._end_step_if_complete()


def _callers_frame() -> types.FrameType | None:
    """The one that called the hook which asks."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((x for x in frames if not x.f_code.co_filename.startswith(_FOLDER)), None)


def _weakly(method: _Original) -> _Original:
    reference = weakref.WeakMethod(method)

    def call(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
        alive = reference()
        return alive(original, *args, **kwargs) if alive else original(*args, **kwargs)

    return call


def _is_scaled_by(loss: object, node: object) -> bool:
    """Whether `loss` is the result of the autograd `node`, or that times or over a few numbers."""
    earlier = getattr(loss, "grad_fn", None)
    for _ in range(4):
        if earlier is None or earlier is node:
            return earlier is not None
        earlier = earlier.next_functions[0][0] if earlier.next_functions else None
    return False
