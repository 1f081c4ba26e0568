"""What DeepSpeed's engine does in place of a GradScaler."""

from typing import Any

from torch.amp.grad_scaler import GradScaler

from amp_regress._torch.patches import target

ENGINE_BACKWARD = target("deepspeed.runtime.engine.DeepSpeedEngine.backward")
# In this, ZeRO steps the optimiser once for each group of parameters, or not at all.
ENGINE_STEP = target("deepspeed.runtime.engine.DeepSpeedEngine._take_model_step")


class _EngineScale(GradScaler):
    """It scales nothing, and only tells the scale."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__("cpu")
        self._zero_optimizer = optimizer

    def get_scale(self) -> float:
        return float(self._zero_optimizer.loss_scale)


def dynamic_scaler_of(engine: Any) -> GradScaler | None:
    """A fixed scale shows in the loss itself, as it does in any loop."""
    if not (engine.fp16_enabled() and engine.dynamic_loss_scale()):
        return None
    if "_amp_regress_scale" not in vars(engine):
        vars(engine)["_amp_regress_scale"] = _EngineScale(engine.optimizer)
    scaler: GradScaler = vars(engine)["_amp_regress_scale"]
    return scaler
