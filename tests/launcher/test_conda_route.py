"""Set-up with micromamba, mamba or conda."""

import pytest
from stub_machine import STUB


@pytest.mark.parametrize("manager", ["micromamba", "mamba", "conda"])
def test_each_manager_installs_the_pins_from_conda_forge_alone(bare_machine, manager):
    bare_machine.install(manager)
    bare_machine.run()
    (call,) = bare_machine.calls(manager)
    assert call[4:8] == [
        "--override-channels",
        "--channel",
        "conda-forge",
        "libtorch=2.10.0=cpu_mkl*_103",
    ]
    assert call[-1] == "rapidcheck"


def test_a_conda_that_is_not_on_the_path_is_found(bare_machine):
    conda = bare_machine.folder / "conda"
    conda.symlink_to(STUB)
    bare_machine.run(CONDA_EXE=str(conda))
    assert len(bare_machine.calls("conda")) == 1


def test_a_finished_set_up_needs_no_manager(machine):
    machine.run()
    machine.uninstall("micromamba")
    assert machine.run().stderr == ""


def test_a_set_up_that_stopped_halfway_is_redone_from_nothing(machine):
    machine.install("micromamba", output="connection reset")
    machine.make_fail("micromamba")
    assert "connection reset" in machine.run(status=2).stderr
    leftover = machine.root / ".deps/conda-cpu/leftover"
    leftover.touch()
    machine.repair("micromamba")
    machine.run()
    assert not leftover.exists()


def test_a_new_dependency_is_installed_and_a_new_comment_is_not(machine):
    machine.run()
    for line in ("  # a remark\n", "  - inja  # for templates\n"):
        with (machine.root / "environment.yml").open("a") as file:
            file.write(line)
        machine.run()
    assert [call[-1] for call in machine.calls("micromamba")] == ["rapidcheck", "inja"]
    assert len(machine.calls("cmake")) == 2


def test_a_checkout_that_moved_is_set_up_again(machine):
    machine.run()
    machine.root = machine.root.rename(machine.folder / "elsewhere")
    machine.run()
    assert len(machine.calls("micromamba")) == 2


def test_launchers_that_start_together_set_up_once(machine):
    machine.make_slow("micromamba", 0.3)
    machine.make_slow("cmake", 0.3)
    launchers = [machine.start() for _ in range(3)]
    for launcher in launchers:
        _, stderr = launcher.communicate(timeout=60)
        assert launcher.returncode == 0, stderr
    assert len(machine.calls("micromamba")) == len(machine.calls("cmake")) == 1


def test_a_running_harness_does_not_hold_up_the_next_launcher(machine):
    first = machine.start()
    first.stdout.readline()
    assert machine.run().stderr == ""
    first.communicate(timeout=60)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"AMP_REGRESS_SETUP": "conda"}, "micromamba, mamba or conda is needed"),
        ({"AMP_REGRESS_SETUP": "pip"}, "must be conda or wheel"),
        ({"AMP_REGRESS_SETUP": "conda", "AMP_REGRESS_CUDA": "11"}, "must be 13.0, 12.9 or none"),
    ],
)
def test_an_impossible_request_is_explained(bare_machine, variables, message):
    assert message in bare_machine.run(status=2, **variables).stderr
