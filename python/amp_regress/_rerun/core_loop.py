"""Describes a loop to the core, which chooses the reruns."""

from collections.abc import Iterable

from amp_regress._core import diagnosis
from amp_regress._observe.training_setup import TrainingSetup
from amp_regress._rerun.fp8.remedies import FP8_REMEDIES
from amp_regress._rerun.settings import CAUSES_OF_REMEDY, REMEDIES, Settings


def core_loop(
    name: str,
    settings: Settings,
    setup: TrainingSetup,
    remedies: Iterable[str],
    has_narrow_weights: bool,
) -> diagnosis.TrainingLoop:
    loop = diagnosis.TrainingLoop(settings.cell(name), settings.gpu, settings.loss_scale)
    loop.has_16_bit_weights = has_narrow_weights
    loop.casts_by_hand = setup.cast_dtype is not None
    for remedy in remedies:
        for cause in CAUSES_OF_REMEDY.get(remedy, ("",)):
            loop.add_remedy(remedy, *REMEDIES[remedy], cause)
    for each in FP8_REMEDIES if settings.precision == "fp8" else ():
        for cause in each.causes:
            loop.add_remedy(each.name, each.change, each.pytorch, cause)
    return loop


def can_take(settings: Settings, written: Settings) -> bool:
    """A loop cannot leave a real GPU, or scale twice unless it was written to."""
    moves_off_real_gpu = settings.gpu.id != written.gpu.id and not written.gpu.emulated
    return not moves_off_real_gpu and (settings.scaler != "double" or written.scaler == "double")
