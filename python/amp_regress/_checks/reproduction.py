"""Whether a replay comes to the spike that its recording shows, also in fp32."""

import dataclasses

from amp_regress._recording.spike_replay import SpikeListener, spike_note
from amp_regress._rerun.loop import Loop
from amp_regress._rerun.run import Run
from amp_regress._rerun.settings import Settings


def spike_reproduction(loop: Loop, settings: Settings) -> tuple[bool, str]:
    """With a note for the user."""
    assert loop.resume_point is not None
    spike, calls = loop.resume_point.spike, len(loop.resume_point.batches)
    assert spike is not None

    def replayed(settings: Settings) -> SpikeListener:
        listener = SpikeListener(spike, loop.model)
        with Run(loop, settings) as run:
            run.listeners.append(listener)
            while run.calls < calls and not run.trace.has_ended():
                run.step()
        return listener

    own, fp32_peak = replayed(settings), None
    if own.recurs and settings.precision != "fp32":
        fp32 = dataclasses.replace(settings, precision="fp32", scaler="off", loss_scale=None)
        fp32_peak = replayed(fp32).peak
    return own.recurs, spike_note(spike, own.peak, fp32_peak)
