"""Which GPU a recording is replayed on, and how the replay differs from the run."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from amp_regress._core import emulated_gpus, nearest_emulated_gpu, numerics_revision, real_gpu
from amp_regress._observe.model import ModelView, device_of
from amp_regress._recording.environment import backend_flags
from amp_regress._recording.recording import Recording, contents_of
from amp_regress._torch.tensors import all_finite


def some(items: Sequence[str], shown: int = 3) -> str:
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more


def profile_for(gpu: Mapping[str, Any] | None) -> str | None:
    if gpu is None:
        return None
    if any(each.profile == gpu["profile"] for each in emulated_gpus()):
        return str(gpu["profile"])
    nearest = nearest_emulated_gpu(real_gpu(0, gpu["name"], tuple(gpu["capability"])))
    return nearest.profile if nearest else None


def _on_device(recording: Recording, device: torch.device) -> list[str]:
    document, _ = contents_of(recording)
    was_real = recording.gpu is not None and not recording.emulated
    here = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    notes = []
    if was_real and here is None:
        profile = profile_for(document["gpu"])
        notes.append(
            f"Recorded on a real {recording.gpu}. The nearest emulation is {profile}, which comes "
            "close to its numbers and does not match its bits."
            if profile
            else f"Recorded on a real {recording.gpu}, and no emulated GPU computes like it. "
            "A failure that comes from that card's own kernels may not recur here."
        )
    elif here is not None and (here != recording.gpu or recording.emulated):
        place = f"{'an emulated ' * recording.emulated}{recording.gpu or 'the CPU'}"
        notes.append(f"Recorded on {place}, and replayed on {here}.")
    if recording.emulated and recording.numerics_revision != numerics_revision:
        notes.append(
            f"Recorded with numerics revision {recording.numerics_revision} of the emulator, and "
            f"replayed with revision {numerics_revision}, which may round differently."
        )
    if document["drew_random_numbers"] and recording.emulated and recording.numerics_revision == 1:
        notes.append(
            "The step drew random numbers from the CPU's generator, as revision 1 did. The masks "
            "of attention's dropout differ in the replay, and on a real GPU all masks do, so a "
            "failure that depends on them may not recur."
        )
    elif document["drew_random_numbers"] and here != (recording.gpu if was_real else None):
        notes.append(
            "The step drew random numbers, and the replay starts from the same state of the GPU's "
            "generator. cuDNN's dropout masks may still differ, and so may the numbers of a large "
            "tensor on a card of another size."
            if was_real or recording.emulated
            else "The step drew random numbers, such as dropout masks, from a generator that this "
            "device cannot follow. The replay draws others, so a failure that depends on them may "
            "not recur."
        )
    if (version := document["environment"]["torch"]) != torch.__version__:
        notes.append(f"Recorded with PyTorch {version}, and replayed with {torch.__version__}.")
    for name, now in backend_flags().items():
        if (then := document["environment"]["backends"].get(name, now)) != now:
            notes.append(f"torch.backends.{name} was {then!r}, and is {now!r} here.")
    return notes


def _on_model(recording: Recording, model: nn.Module) -> list[str]:
    """Differences that the recorded weights still fit, and that may be the user's fix."""
    view = ModelView(model)
    recorded = contents_of(recording)[0]["state"]["modules"]
    present = {path: type(module).__name__ for path, module in view.modules.items()}
    differences = [
        f"{path or 'the model'} was {recorded.get(path, 'absent')} "
        f"and is {present.get(path, 'absent')}"
        for path in recorded | present
        if recorded.get(path) != present.get(path)
    ]
    differences += [
        f"{name} was {recording.parameters[name].dtype} and is {parameter.dtype}"
        for name, parameter in view.parameters().items()
        if parameter.dtype != recording.parameters[name].dtype
    ]
    return [f"The model differs from the recorded one: {some(differences)}."] if differences else []


def _on_run(recording: Recording) -> list[str]:
    document, _ = contents_of(recording)
    notes = []
    if ruined := [name for name, p in recording.parameters.items() if not all_finite([p])]:
        notes.append(
            f"{some(ruined)} began the step non-finite, so an earlier update or a checkpoint did "
            "the damage. To catch such an update, record with Recorder(..., rewind=N)."
        )
    if changed := document["changed_ahead_of_update"]:
        notes.append(
            f"The step changed {some(changed)} in place, and the changed values were saved."
        )
    if document["is_after_update"]:
        notes.append(
            "The state was saved after the step's update, so the replay meets the same batches "
            "with later weights. To keep an earlier state, record with Recorder(..., rewind=N)."
        )
    if recording.batch_source == "forward":
        notes.append(
            "The batches are the model's arguments. Whatever the loop uses besides them, such as "
            "the targets of its loss, was not recorded."
        )
    turns = collections.Counter(
        row["optimizer"] for row in document["trace"] if row["step"] < recording.step
    )
    if (
        len(recording.optimizer_states) > 1
        and len({turns[i] for i in range(len(recording.optimizer_states))}) > 1
    ):
        order = ", ".join(map(str, document["steps"][-1]["updates"]))
        notes.append(
            "The optimisers do not all step equally often, so make sure that the replay takes the "
            f"same branch. The recorded step used these optimisers, counted from 0: {order}."
        )
    if left_out := document["left_out"]:
        notes.append(f"The batch's {some(left_out)} could not be recorded.")
    if recording.rank not in recording.failed_ranks:
        ranks = some([str(rank) for rank in recording.failed_ranks])
        notes.append(f"This is rank {recording.rank}; the failure showed on rank {ranks}.")
    elif len(recording.failed_ranks) > 1 and recording.trigger != "nonfinite_loss":
        notes.append(
            f"This is rank {recording.rank} of {document['world_size']}. Ranks share their "
            "gradients, so the cause may lie in another rank's batch."
        )
    return notes


def notes_on(recording: Recording, model: nn.Module) -> list[str]:
    return (
        _on_device(recording, device_of(model)) + _on_model(recording, model) + _on_run(recording)
    )
