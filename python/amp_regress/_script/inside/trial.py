"""What a rerun changes in each thread of the command."""

import contextlib

import torch
from torch.amp.grad_scaler import GradScaler

from amp_regress._observe.events import Call, Listener
from amp_regress._rerun.precision import Precision
from amp_regress._rerun.scaling import Scaling
from amp_regress._rerun.settings import DTYPES, Settings
from amp_regress._script.inside.run import ScriptRun
from amp_regress._script.report import Request
from amp_regress._torch.tf32 import tf32


class Changes(Listener):
    """Applies the wanted settings to each of the script's objects as it turns up."""

    def __init__(self, run: ScriptRun, request: Request) -> None:
        written, wanted = Settings.unpacked(request.written), Settings.unpacked(request.wanted)
        self._run, self._request, self._wanted = run, request, wanted
        self._parameters: list[torch.Tensor] = []
        self._own_precision = wanted.precision == written.precision
        self._lasting = contextlib.ExitStack()
        setup = request.setup
        setup.optimizers = run.steps.optimizers
        self.precision = Precision(setup, wanted, self._own_precision)
        self._scaling = None
        run.on_models.append(self._convert)
        run.first_listeners.append(self)
        run.last_listeners.append(self.precision)
        if not wanted.has_scaling_of(written) or wanted.remedy:
            self._scaling = run.tracer.scaling = Scaling(
                setup,
                wanted,
                wanted.has_scaling_of(written),
                written.loss_scale or 1.0,
                self._parameters,
                expects_scaler=any(request.stepping_scalers),
            )
            run.last_listeners.append(self._scaling)

    def on_forward(self, call: Call) -> None:
        # The script has set its own switches since it began.
        if DTYPES[self._wanted.precision] is torch.float32 and not self._own_precision:
            self._lasting.enter_context(tf32(self._wanted.precision == "tf32"))

    def replace_forward(self, call: Call) -> Call:
        return Call(call.module, *self.precision.cast_inputs((call.args, call.kwargs)))

    def on_scale(self, scaler: GradScaler, scaled_before: float | None) -> None:
        setup, stepping = self._request.setup, self._request.stepping_scalers
        if self._scaling is not None and scaler not in setup.scalers:
            if stepping[len(setup.scalers) :][:1] != [False]:
                setup.stepping_scalers.append(scaler)
            setup.scalers.append(scaler)
            self._scaling.adjust(scaler)

    def on_loss(self, losses: list[torch.Tensor]) -> None:
        self._parameters[:] = self._run.models.view.all_parameters(self._run.steps.optimizers)

    def _convert(self) -> None:
        view = self._run.models.view
        self.precision.convert(view, [*view.parameters().values(), *view.buffers().values()])
