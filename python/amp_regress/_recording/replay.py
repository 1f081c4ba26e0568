"""Puts a recording's state into the user's model, optimiser and scaler."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from amp_regress._core.recording import Spike
from amp_regress._observe.model import ModelView, device_of
from amp_regress._recording.files import RecordingError
from amp_regress._recording.optimizer_replay import OptimizerReplay, names_in
from amp_regress._recording.random_state import is_same_state, set_random_state
from amp_regress._recording.recording import Recording, contents_of, well_formed
from amp_regress._recording.replay_notes import notes_on, profile_for, some
from amp_regress._recording.triggers import FAILURES
from amp_regress._recording.values import Decoder
from amp_regress._rerun.resume_point import RecordedSpike, ResumePoint
from amp_regress._torch.tensors import plain_tensors


def _tensor_differences(
    kind: str, recorded: Mapping[str, torch.Tensor], present: Mapping[str, torch.Tensor]
) -> list[str]:
    differences = []
    if missing := [name for name in recorded if name not in present]:
        differences.append(f"it lacks the {kind} {some(missing)}")
    if extra := [name for name in present if name not in recorded]:
        differences.append(f"the recording lacks the {kind} {some(extra)}")
    if misshapen := [
        f"{name} has shape {list(present[name].shape)} and was recorded with {list(tensor.shape)}"
        for name, tensor in recorded.items()
        if name in present and present[name].shape != tensor.shape
    ]:
        differences.append(some(misshapen))
    return differences


def resume_point_of(recording: str | os.PathLike[str], model: nn.Module) -> ResumePoint:
    opened = recording if isinstance(recording, Recording) else Recording(recording)
    with well_formed(opened.path):
        return Replay(opened, model).resume_point()


class Replay:
    def __init__(self, recording: Recording, model: nn.Module) -> None:
        self._recording = recording
        self._document, self._tensors = contents_of(recording)
        self._state = self._document["state"]
        self._device = device_of(model)
        self._check(model)
        decode = Decoder(self._tensors).decode
        steps = self._document["steps"]
        self._calls = [call for step in steps for call in step["micro_batches"]]
        self._random_states = [decode(call["random"]) for call in self._calls]
        self._notes = notes_on(recording, model)
        self._optimizers = [
            OptimizerReplay(recording, place, self._note)
            for place in range(len(recording.optimizer_states))
        ]

    def resume_point(self) -> ResumePoint:
        was_real = self._recording.gpu is not None and not self._recording.emulated
        decode = Decoder(self._tensors, self._device, was_real).decode
        return ResumePoint(
            name=self._recording.path.name,
            batches=[decode(call["batch"]) for call in self._calls],
            restore=self._restore,
            before_call=self._before_call,
            gpu=profile_for(self._document["gpu"]),
            first_step=self._recording.first_step,
            steps=len(self._document["steps"]),
            failure=self._recording.failure,
            notes=self._notes,
            batch_source=self._recording.batch_source,
            batches_in_steps=[len(step["micro_batches"]) for step in self._document["steps"]],
            spike=self._spike(),
            is_failure=self._recording.trigger in [each.name for each in FAILURES],
        )

    def _spike(self) -> RecordedSpike | None:
        if (figures := self._document["spike"]) is None:
            return None
        trained = frozenset(self._optimizers[self._document["failed_optimizer"]].group_of)
        return RecordedSpike(Spike(**figures), self._recording.trigger == "loss_spike", trained)

    def _mismatch(self, what: str, differences: Sequence[str]) -> RecordingError:
        return RecordingError(
            f"{self._recording.path}: the {what} does not match the recording: "
            + "; ".join(differences)
        )

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)

    def _check(self, model: nn.Module) -> None:
        view = ModelView(model)
        if lazy := [name for name, p in view.parameters().items() if nn.parameter.is_lazy(p)]:
            raise self._mismatch("model", [f"{some(lazy)} is lazy; run one forward pass first"])
        transient = {*self._state["transient_buffers"], *view.transient_buffers()}

        def lasting(buffers: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {name: buffer for name, buffer in buffers.items() if name not in transient}

        if differences := [
            *_tensor_differences("parameter", self._recording.parameters, view.parameters()),
            *_tensor_differences(
                "buffer", lasting(self._recording.buffers), lasting(view.buffers())
            ),
        ]:
            raise self._mismatch("model", differences)

    def _restore(
        self, model: nn.Module, optimizers: Sequence[Optimizer], scalers: Sequence[GradScaler]
    ) -> None:
        with plain_tensors():
            view = ModelView(model)
            self._restore_model(view)
            self._restore_optimizers(view.parameters(), optimizers)
        self._restore_scalers([scaler for scaler in scalers if scaler.is_enabled()])

    def _restore_model(self, view: ModelView) -> None:
        for name, parameter in view.parameters().items():
            recorded = self._recording.parameters[name]
            parameter.copy_(recorded).requires_grad_(recorded.requires_grad)
        buffers = view.buffers()
        for name, recorded in self._recording.buffers.items():
            if name in buffers and buffers[name].shape == recorded.shape:
                buffers[name].copy_(recorded)
            else:
                self._note(
                    f"The buffer {name} is not restored: here it is absent or of other shape."
                )
        in_eval = set(self._state["eval_modules"])
        for path, module in view.modules.items():
            if path in self._state["modules"]:
                module.training = path not in in_eval

    def _restore_optimizers(
        self, parameters: Mapping[str, nn.Parameter], optimizers: Sequence[Optimizer]
    ) -> None:
        """Each recorded one goes to the user's that is most like it."""
        names = {id(parameter): name for name, parameter in parameters.items()}
        if self._optimizers and not optimizers:
            kinds = " and ".join(each.kind for each in self._optimizers)
            raise self._mismatch(
                "step function", [f"it uses no optimiser, and {kinds} was recorded"]
            )
        pairs = [(recorded, own) for recorded in self._optimizers for own in optimizers]
        pairs.sort(key=lambda pair: pair[0].likeness(pair[1], names), reverse=True)
        matches: dict[OptimizerReplay, Optimizer] = {}
        for recorded, own in pairs:
            is_free = recorded not in matches and own not in matches.values()
            if is_free and (not matches or recorded.likeness(own, names)[0]):
                if differences := recorded.differences(own, names):
                    raise self._mismatch("optimiser", differences)
                matches[recorded] = own
                recorded.restore(own, names)
        for recorded in self._optimizers:
            if recorded not in matches:
                trained = some(list(recorded.group_of))
                self._note(f"No optimiser was found here for the {recorded.kind} of {trained}.")
        covered = {name for recorded in self._optimizers for name in recorded.group_of}
        for own in optimizers:
            if not covered.issuperset(name for group in names_in(own, names) for name in group):
                self._note(f"The {type(own).__name__} optimiser's state was not recorded.")

    def _restore_scalers(self, scalers: Sequence[GradScaler]) -> None:
        """Both are in the order of their first use."""
        recorded = self._recording.scaler_states
        if scalers and not recorded:
            self._note("The recorded run had no GradScaler, so this one starts as it is.")
        elif recorded and not scalers:
            self._note("The recorded run had a GradScaler, and this one has none.")
        elif len(recorded) != len(scalers):
            self._note(
                f"The recorded run had {len(recorded)} GradScalers, and this has {len(scalers)}."
            )
        for scaler, state in zip(scalers, recorded, strict=False):
            progress = {key: state[key] for key in ("scale", "_growth_tracker")}
            scaler.load_state_dict(scaler.state_dict() | progress)

    def _before_call(self, index: int) -> None:
        states = self._random_states
        with plain_tensors():
            for optimizer in self._optimizers:
                optimizer.set_options(index)
            # Transformers' Trainer fetches all of a step's batches before it runs the first.
            is_fetched_early = self._recording.batch_source == "loader" and index > 0
            if not (is_fetched_early and is_same_state(states[index - 1], states[index])):
                set_random_state(states[index], self._device)
