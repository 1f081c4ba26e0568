"""The state inside a GradScaler."""

from typing import Any

from torch.amp.grad_scaler import GradScaler

from amp_regress._torch.tensors import unobserved


def set_enabled(scaler: GradScaler, enabled: bool) -> None:
    scaler._enabled = enabled


def scale_of(scaler: GradScaler) -> float:
    with unobserved():
        return scaler.get_scale()


def steps_towards_growth(scaler: GradScaler) -> int:
    with unobserved():
        return int(scaler._get_growth_tracker())


def scale_left_to(optimizer: object) -> float:
    """During its step: the scale that a fused optimiser has to divide its gradients by itself."""
    with unobserved():
        return 1.0 if (scale := vars(optimizer).get("grad_scale")) is None else float(scale)


def found_overflow(scaler: GradScaler, optimizer: object) -> bool:
    """Also right for a fused optimiser, which is called in any case and skips by itself."""
    state: dict[str, Any] = scaler._per_optimizer_states.get(id(optimizer), {})
    with unobserved():
        return any(bool(found) for found in state.get("found_inf_per_device", {}).values())


def skips_by_itself(optimizer: object) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def take_scale_back(optimizer: object) -> None:
    """A fused optimiser whose step raised would apply that step's scale in the next as well."""
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)
