"""Switches off the experiment trackers that have a switch, and records those that were used."""

import functools
import os
import sys
from types import ModuleType
from typing import Any, NoReturn

from amp_regress._script.sandbox import journal

SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}

# Each module's name for people, and the function that starts a run.
_STARTS = {
    "comet_ml": ("Comet", "start"),
    "neptune": ("Neptune", "init_run"),
    "swanlab": ("SwanLab", "init"),
}


def record_use(module: ModuleType) -> None:
    tracker, name = _STARTS[module.__name__]
    if (start := getattr(module, name, None)) is None:
        return

    @functools.wraps(start)
    def record_and_start(*args: Any, **kwargs: Any) -> Any:
        journal.withhold(f"a run of {tracker}")
        return start(*args, **kwargs)

    setattr(module, name, record_and_start)


def guard_wandb(module: ModuleType) -> None:
    """A script's own `mode` beats the variable. Even an offline run needs wandb's Go service."""
    # A folder of old runs is named wandb too, and can be imported where the package is missing.
    if not hasattr(module, "init"):
        return
    init, setup = module.init, module.setup

    @functools.wraps(init)
    def init_disabled(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("mode") != "disabled":
            journal.withhold("a run of Weights & Biases")
        setup_disabled()
        return init(*args, **kwargs | {"mode": "disabled"})

    @functools.wraps(setup)
    def setup_disabled(*_: Any, **__: Any) -> Any:
        os.environ["WANDB_MODE"] = "disabled"
        return setup(module.Settings(mode="disabled"))

    def refuse_service(*_: Any, **__: Any) -> NoReturn:
        journal.withhold("a request to Weights & Biases")
        raise module.Error(
            "amp_regress does not let a check reach Weights & Biases. --write allows it."
        )

    vars(module).update(init=init_disabled, setup=setup_disabled, login=lambda *_, **__: True)
    sys.modules["wandb.sdk.wandb_setup"]._WandbSetup.ensure_service = refuse_service  # noqa: SLF001
