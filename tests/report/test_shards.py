"""--shard, and merging shards."""

import shutil
import signal

import pytest
from program.runner import Program

from report.folders import editing

SELECTION = "--filter 'small/*/*16/*' --emulate a100,t4 --seed 1"


@pytest.fixture(scope="module")
def recorded(build, tmp_path_factory):
    suite = Program(build / "bin/fixture_suite", tmp_path_factory.mktemp("shards"))
    for index in (1, 2, 3):
        suite(f"{SELECTION} --shard {index}/3 --out s{index}")
    return suite.folder


@pytest.fixture
def shards(recorded, suite):
    shutil.copytree(recorded, suite.folder, dirs_exist_ok=True)
    return suite


def test_each_cell_is_in_one_shard_whatever_the_order_of_the_gpus(amp):
    parts = [amp(f"list --emulate a100,ada,t4 --shard {i}/3").stdout.split() for i in (1, 2, 3)]
    everything = amp("list --emulate a100,ada,t4").stdout.split()
    assert sorted(name for part in parts for name in part) == sorted(everything)
    assert set(amp("list --emulate t4,ada,a100 --shard 2/3").stdout.split()) == set(parts[1])


def test_merged_shards_are_the_whole_run(shards):
    shards(f"{SELECTION} --out whole")
    output = shards("report s3 s1 s2 --out out").stdout
    assert shards.results()["cells"] == shards.results("whole")["cells"]
    assert "seed 1: outcomes alone" in output
    assert "0 of 12 cells differ" in shards("diff whole out").stdout


def test_a_missing_shard_fails_until_it_arrives(shards):
    result = shards("report s1 s3 --out partial", status=1)
    assert "missing shard 2/3 of --filter 'small/*/*16/*' --emulate a100,t4" in result.stderr
    assert result.stdout.splitlines()[-1].startswith("FAILED with 1 problem")
    shards("report partial", status=1)
    shards("report partial s2")


def test_a_shard_sent_twice_counts_once_and_stands_for_no_other(shards):
    shutil.copytree(shards.folder / "s1", shards.folder / "again")
    assert "missing shard 2/3" in shards("report s1 again s3", status=1).stderr
    assert "counted once" in shards("report s1 ./s1/ again s2 s3 --out out").stderr
    assert len(shards.results()["cells"]) == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{SELECTION} --shard 3/4", "only if they have the same N"),
        (f"{SELECTION} --filter 'small/*/fp32/*' --shard 3/3", "missing shard 3/3"),
        (f"{SELECTION.replace('--seed 1', f'--seed {2**64 - 1}')} --shard 3/3", f"{2**64 - 1}"),
    ],
    ids=["count", "selection", "seed"],
)
def test_a_shard_of_another_run_does_not_complete_this_one(shards, options, message):
    shards(f"{options} --out other")
    assert message in shards("report s1 s2 other", status=1).stderr


def test_a_shard_with_no_cell_passes_and_still_counts(suite):
    one = "--filter small/emu_a100/fp16/none/off --seed 1"
    suite(f"{one} --shard 1/2 --out a")
    assert "has no cell" in suite(f"{one} --shard 2/2 --out b").stderr
    assert suite.results("b")["cells"] == []
    suite("report a b")
    suite("report b", status=1)


def test_a_killed_shard_leaves_a_report_of_the_others(shards):
    (shards.folder / "s2/results.json").unlink()
    assert "s2/results.json: cannot read" in shards("report s1 s2 s3 --out out", status=2).stderr
    assert [p["kind"] for p in shards.results()["problems"]] == ["unreadable", "missing_shard"]
    assert len(shards.cells()) == len(shards.cells("s1") | shards.cells("s3"))


def test_an_interrupted_run_fails_the_report(suite):
    process = suite.start("--filter 'waits/*' --seed 0 --jobs 1 --shard 1/1 --out a")
    assert process.stderr.readline() == "waiting\n"
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert "✕ failed" in (suite.folder / "a/summary.md").read_text()
    assert "a was interrupted, with 1 cell to go" in suite("report a", status=1).stderr


def test_a_second_attempt_makes_an_interruption_good(shards):
    shutil.copytree(shards.folder / "s2", shards.folder / "cut")
    with editing(shards.folder / "cut") as results:
        results["interrupted"] = True
        results["cells"][-1] |= {
            "status": "skip",
            "reason": "interrupted before it finished",
            "outcome": None,
            "digest": None,
        }
    shards("report s1 cut s3", status=1)
    shards("report s1 cut s2 s3 --out out")
    assert {cell["status"] for cell in shards.cells().values()} == {"pass"}


def test_its_own_earlier_output_hides_no_missing_shard(shards):
    shards("report s1 s2 s3 --out out")
    assert "is not read" in shards("report s1 s2 s3 out --out out").stderr
    assert "missing shard 2/3" in shards("report s1 s3 out --out out", status=1).stderr
    before = shards.results("s1")
    assert "would replace" in shards("report s1 s2 s3 --out s1", status=2).stderr
    assert shards.results("s1") == before
