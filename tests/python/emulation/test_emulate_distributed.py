"""NCCL jobs under emulation, as two processes over gloo on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = [
    "devices",
    "sums_keep_their_dtype",
    "averages_divide_first",
    "nccl_takes_more_than_gloo",
    "shards_can_stay_on_the_host",
    "sound_training_raises_no_alarm",
    "a_scaler_excuses_the_other_ranks_overflow",
    "a_fault_is_found_where_it_was_made",
    "digests_and_explain_take_shards",
    "a_sharded_model_is_initialised_in_place",
    "sync_batch_norm_is_batch_norm_over_both_ranks",
]


@pytest.fixture(scope="module")
def job():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*launcher, Path(__file__).parents[1] / "support/emulated_rank.py", *CHECKS],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


@pytest.mark.parametrize("check", CHECKS)
def test_on_both_ranks(job, check):
    assert job.stdout.count(check) == 2, job.stderr


def test_every_op_is_emulated(job):
    assert job.returncode == 0, job.stderr
