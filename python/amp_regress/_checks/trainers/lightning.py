"""Lightning's `Trainer`, from either of its two packages.

`fit` sets everything up, and Lightning's own loop takes each step, one batch at a time.
"""

# ruff: noqa: SLF001

import contextlib
import copy
import dataclasses
import importlib
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from amp_regress._checks.trainers.adapter import (
    FIXED_SCALER,
    Adapter,
    Prepared,
    needs_one_device,
    not_from,
)
from amp_regress._errors import UnsupportedError
from amp_regress._rerun.reachable import Reach
from amp_regress._rerun.spelling import Spelling
from amp_regress._torch.loaders import with_fresh_workers
from amp_regress._torch.modules import unwrapped
from amp_regress._torch.patches import target

PACKAGES = ("lightning.pytorch", "pytorch_lightning")

_LIBRARIES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
# Of Lightning's own callbacks, these are part of the training, and write nothing.
_KEPT_CALLBACKS = ("GradientAccumulationScheduler", "BaseFinetuning")
# These change the weights too, but keep state that a rerun cannot put back.
_WEIGHT_CALLBACKS = ("ModelPruning", "StochasticWeightAveraging")
# A replay needs no data, but a schedule may ask how long an epoch is.
_EPOCH_WITHOUT_DATA = range(1000)

_START_LOADER = target("torch.utils.data.DataLoader.__iter__")


@dataclasses.dataclass(frozen=True)
class _MicroBatch:
    batch: Any
    index: int
    ends_epoch: bool


class _OneBatch:
    """Stands in for the loop's data fetcher."""

    def __init__(self, micro_batch: _MicroBatch) -> None:
        self.done, self._micro_batch = micro_batch.ends_epoch, micro_batch

    def __next__(self) -> tuple[Any, int, int]:
        return self._micro_batch.batch, self._micro_batch.index, 0


class LightningAdapter(Adapter):
    def __init__(self, package: str, trainer: Any, module: Any, data: Any) -> None:
        self._package = importlib.import_module(package)
        module = unwrapped(module) if isinstance(module, torch.nn.Module) else module
        if not isinstance(module, self._package.LightningModule):
            raise TypeError(
                f"after a Lightning trainer comes its {package}.LightningModule, as in "
                f"`explain(trainer, module, loader)`, not {type(module).__name__}"
            )
        if not isinstance(trainer.strategy, self._package.strategies.SingleDeviceStrategy):
            raise needs_one_device(type(trainer.strategy).__name__, "build it with devices=1")
        self._trainer, self._module, self._data = trainer, module, data
        self.model, self.device = module, trainer.strategy.root_device
        self.is_16_bit = "16" in trainer.precision
        self._outputs: Any = None
        dropped = [each for each in trainer.callbacks if not self._is_a(each, _KEPT_CALLBACKS)]
        self.reach = Reach(
            roots=[data if isinstance(data, DataLoader) else None, trainer, *self._datamodules()],
            libraries=_LIBRARIES,
            not_into=[
                *([] if isinstance(data, DataLoader) or self._datamodules() else [data]),
                *trainer.loggers,
                trainer.profiler,
                *dropped,
            ],
        )

    def prepare(self, is_replay: bool, cleanup: contextlib.ExitStack) -> int | None:
        trainer, module, fit_loop = self._trainer, self._module, self._trainer.fit_loop
        self._silence()
        data = self._data
        own_loader = type(module).train_dataloader
        if data is None and own_loader is self._package.LightningModule.train_dataloader:
            if not is_replay:
                raise TypeError(
                    f"{type(module).__name__} has no train_dataloader(), so pass a loader or a "
                    "datamodule after it, as to `fit`"
                )
            data = _EPOCH_WITHOUT_DATA
        with _START_LOADER.wrapped(_start_later):
            self._begin_fit(data)
            for each in (module, *self._datamodules()):
                cleanup.callback(each.teardown, stage=trainer.state.fn)
            module.zero_grad()
            fit_loop.setup_data()
        if fit_loop._combined_loader is None or fit_loop.max_batches == 0:
            raise ValueError("the Lightning trainer has no training batches")
        if type(fit_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
            raise UnsupportedError("a training_step that takes `dataloader_iter` cannot be rerun")
        planned = trainer.estimated_stepping_batches if trainer.global_step == 0 else math.inf
        if module.automatic_optimization:
            # No validation gives them their metric, and a replay has no epochs.
            trainer.strategy.lr_scheduler_configs = [
                each
                for each in trainer.lr_scheduler_configs
                if not (each.reduce_on_plateau or (is_replay and each.interval == "epoch"))
            ]
        fit_loop.reset()
        fit_loop.on_run_start()
        return int(planned) if 0 < planned < math.inf else None

    def __iter__(self) -> Iterator[_MicroBatch]:
        fit_loop = self._trainer.fit_loop
        while True:
            self._begin_epoch()
            index = -1
            with self._fetcher() as fetcher:
                for index, (batch, *_) in enumerate(fetcher):
                    yield _MicroBatch(batch, index, fetcher.done)
                    if fit_loop.epoch_loop._num_ready_batches_reached():
                        break
            if index < 0:
                return
            fit_loop.on_advance_end()

    def replayed(self, steps: list[list[Any]], first_step: int, are_raw: bool) -> list[Any]:
        fit_loop, module = self._trainer.fit_loop, self._module
        loop = fit_loop.epoch_loop
        self._begin_epoch()
        fit_loop.max_batches = math.inf
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = first_step
        updates = first_step * len(self._trainer.optimizers)
        loop.manual_optimization.optim_step_progress.total.completed = updates
        if not are_raw:  # They have been through these hooks already.
            module.on_before_batch_transfer = module.on_after_batch_transfer = _unchanged
        accumulation = self._trainer.accumulate_grad_batches
        length = max(accumulation, *map(len, steps))
        return [
            # Only the end of an epoch makes a step short.
            _MicroBatch(batch, number * length + index, index + 1 == len(step) < accumulation)
            for number, step in enumerate(steps)
            for index, batch in enumerate(step)
        ]

    def step(self, micro_batch: _MicroBatch) -> Any:
        trainer, self._outputs = self._trainer, None
        loop, plugin = trainer.fit_loop.epoch_loop, trainer.precision_plugin
        if hasattr(plugin, "_desired_input_dtype"):
            # "16-true" makes this the default dtype. A rerun redirects it only as an argument.
            plugin._desired_input_dtype = torch.empty(0, dtype=plugin._desired_input_dtype).dtype
        loop.batch_progress.current.ready = micro_batch.index
        fetcher = _OneBatch(micro_batch)
        with contextlib.suppress(StopIteration):  # A hook has asked to end the epoch.
            loop.advance(fetcher)
            loop.on_advance_end(fetcher)
        loss = self._outputs.get("loss") if isinstance(self._outputs, Mapping) else None
        return None if loss is None else float(loss) * trainer.accumulate_grad_batches

    def spellings(self, has_narrow_weights: bool) -> dict[str, Spelling]:
        is_true = self._trainer.precision.endswith("16-true")

        def lines(precision: str, dtype: str) -> str:
            weights = f"\nmodel.to(torch.{dtype})" if has_narrow_weights and not is_true else ""
            return f'precision="{precision}"  # in Trainer{weights}'

        spellings = {
            "bf16": Spelling(
                "Use bf16", lines("bf16-true" if is_true else "bf16-mixed", "bfloat16")
            ),
            "fp32": Spelling("Train in fp32", lines("32-true", "float32")),
        }
        if not is_true:  # Lightning has no scaler for fp16 weights.
            plugin = f'MixedPrecision("16-mixed", "cuda", {FIXED_SCALER})'
            spellings["fp16"] = Spelling(
                "Use fp16, which keeps three more bits", lines("16-mixed", "float32")
            )
            spellings["fixed_scale"] = Spelling(
                "",
                f"from {self._package.__name__}.plugins import MixedPrecision\n"
                f"plugins={plugin}  # in Trainer, in place of precision",
            )
        return spellings

    def _datamodules(self) -> list[Any]:
        return [self._data] if isinstance(self._data, self._package.LightningDataModule) else []

    def _is_a(self, callback: object, names: tuple[str, ...]) -> bool:
        return isinstance(callback, tuple(getattr(self._package.callbacks, each) for each in names))

    def _silence(self) -> None:
        """A module may use `self.logger.experiment`, so it keeps a logger, which does nothing."""
        trainer, package = self._trainer, self._package
        trainer.loggers = [package.loggers.logger.DummyLogger() for _ in trainer.loggers]
        trainer.profiler = package.profilers.PassThroughProfiler()
        trainer.limit_val_batches = 0
        trainer.save_checkpoint = trainer._signal_connector.register_signal_handlers = _nothing
        add_the_modules_callbacks = trainer._callback_connector._attach_model_callbacks

        def choose_callbacks() -> None:
            add_the_modules_callbacks()
            kept = [each for each in trainer.callbacks if self._is_a(each, _KEPT_CALLBACKS)]
            dropped = [each for each in trainer.callbacks if each not in kept]
            self.left_out = not_from(_LIBRARIES, dropped)
            self.left_out += [each for each in dropped if self._is_a(each, _WEIGHT_CALLBACKS)]
            listener = package.callbacks.LambdaCallback(on_train_batch_end=self._keep_outputs)
            trainer.callbacks = [*kept, listener]

        trainer._callback_connector._attach_model_callbacks = choose_callbacks

    def _begin_fit(self, data: Any) -> None:
        """As `fit` does, which would take the model off the GPU again at any exception."""
        trainer, states = self._trainer, self._package.trainer.states
        trainer.strategy._lightning_module = self._module
        trainer.state.fn = states.TrainerFn.FITTING
        trainer.state.status = states.TrainerStatus.RUNNING
        trainer.training, trainer.should_stop = True, False
        trainer._run_stage = _stop
        with contextlib.suppress(Prepared):
            trainer._fit_impl(self._module, data)

    def _begin_epoch(self) -> None:
        self._trainer.fit_loop.on_advance_start()
        self._trainer.fit_loop.epoch_loop.reset()

    @contextlib.contextmanager
    def _fetcher(self) -> Iterator[Any]:
        """One of our own, whose place in the epoch a restored snapshot leaves alone."""
        fit_loop = self._trainer.fit_loop
        loaders = copy.copy(fit_loop._combined_loader)
        loaders.flattened = [
            with_fresh_workers(each) if isinstance(each, DataLoader) else each
            for each in loaders.flattened
        ]
        fetcher = type(fit_loop._data_fetcher)()
        fetcher.setup(loaders)
        try:
            yield fetcher
        finally:
            fetcher.teardown()

    def _keep_outputs(self, trainer: object, module: object, outputs: Any, *_: object) -> None:
        self._outputs = outputs


def _start_later(start: Callable[..., Any], loader: DataLoader[Any]) -> Generator[Any, None, None]:
    """Lightning starts its loader during setup, which would draw the first epoch's seed twice."""
    yield from start(with_fresh_workers(loader))


def _stop() -> None:
    raise Prepared


def _nothing(*_: object, **__: object) -> None:
    pass


def _unchanged(batch: Any, dataloader_idx: int) -> Any:
    return batch
