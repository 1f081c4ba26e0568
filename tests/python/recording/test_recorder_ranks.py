"""DistributedDataParallel, as two processes over gloo on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from recorded_loop import OUTLIER, Loop, assert_same, batch_of

import amp_regress
from amp_regress import Recording
from amp_regress._recording.replay import resume_point_of


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(amp_regress.__file__).parent.parent),
    }
    command = [sys.executable, Path(__file__).parents[1] / "support/recorder_rank.py"]
    ranks = [
        subprocess.Popen([*command, str(rank), folder], env=environment, stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=600)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return folder, [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("case", ["goes_on", "stops", "unscaled", "sanitised"])
def test_each_rank_saves_its_own_batch(job, case):
    recordings = [Recording(job[0] / case / f"step_3_rank_{rank}") for rank in range(2)]
    assert_same(recordings[0].batches, [batch_of(6), batch_of(7)])
    assert_same(recordings[1].batches, [batch_of(106, OUTLIER), batch_of(107)])
    assert_same(recordings[0].parameters, recordings[1].parameters)
    for recording in recordings:
        assert (recording.trigger, recording.failed_ranks) == ("nonfinite_loss", [1])
        assert all(t.isfinite().all() for t in (recording.parameters | recording.buffers).values())


@pytest.mark.parametrize("case", ["stops", "unscaled", "sanitised"])
def test_all_ranks_stop_in_the_same_step(job, case):
    for results in job[1]:
        assert results[case]["ending"].startswith("a non-finite loss at step 3 on rank 1; saved")


def test_the_weights_are_those_of_a_job_without_a_recorder(job):
    for results in job[1]:
        assert results["goes_on"]["ending"] == "finished"
        assert results["goes_on"]["weights"] == results["plain"]["weights"]


@pytest.mark.parametrize(
    ("case", "obstacle"),
    [("one_recorder", "have no Recorder"), ("unwrapped", "wrapper"), ("joined", "join()")],
)
def test_a_rank_that_cannot_reach_the_others_saves_and_does_not_stop(job, case, obstacle):
    folder, results = job
    assert [each[case]["ending"] for each in results] == ["finished", "finished"]
    assert any(obstacle in warning for warning in results[1][case]["warnings"])
    assert [path.name for path in (folder / case).iterdir()] == ["step_3_rank_1"]


def test_the_sound_ranks_recording_fits_a_plain_model_and_points_to_the_other(job):
    start = resume_point_of(job[0] / "stops/step_3_rank_0", Loop().model)
    assert "This is rank 0; the failure showed on rank 1." in start.notes


def test_a_process_that_exits_at_a_nonfinite_loss_leaves_a_recording(job):
    assert Recording(job[0] / "exits_0/step_0").batches == [1e30]
