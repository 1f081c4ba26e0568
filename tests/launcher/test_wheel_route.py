"""Set-up from PyTorch's wheel and the distribution's packages."""

import pytest

MISSING = ["libhwy-dev", "ninja-build"]


@pytest.fixture
def root(debian):
    debian.install("id", output="0")
    return debian


def test_root_installs_what_is_missing_and_the_wheel(root):
    root.run()
    assert root.calls("apt-get")[0] == ["update"]
    assert root.calls("apt-get")[1][3:] == MISSING
    assert root.calls("python")[0][-1] == str(root.root / "ci/requirements/build.txt")
    assert f"-DAMP_REGRESS_TORCH={root.root}/.deps/wheel" in root.calls("cmake")[0]


def test_passwordless_sudo_is_used(debian):
    debian.install("sudo")
    debian.run()
    assert debian.calls("sudo")[-1][0] == "-n"
    assert debian.calls("sudo")[-1][-2:] == MISSING


@pytest.mark.parametrize("has_sudo", [False, True])
def test_without_rights_the_one_command_is_printed(debian, has_sudo):
    if has_sudo:
        debian.install("sudo")
        debian.make_fail("sudo")
    stderr = debian.run(status=2).stderr
    assert stderr.endswith("sudo apt-get update && sudo apt-get install libhwy-dev ninja-build\n")
    assert debian.calls("apt-get") == debian.calls("python3") == []


def test_the_wheel_can_be_forced_and_the_choice_is_remembered(root):
    root.install("micromamba")
    root.run(AMP_REGRESS_SETUP="wheel")
    root.run()
    assert root.calls("micromamba") == []
    assert len(root.calls("python3")) == 1


def test_a_failed_download_is_repeated(root):
    root.make_fail("python")
    root.run(status=2)
    root.repair("python")
    root.run()
    assert len(root.calls("python")) == 2


def test_an_environment_that_lost_its_python_is_made_again(root):
    root.run()
    (root.root / ".deps/wheel/bin/python").unlink()
    root.run()
    assert len(root.calls("python3")) == 2


def test_the_users_own_libtorch_spares_the_wheel(root):
    root.run("--torch", root.make_libtorch("libtorch"))
    assert root.calls("python3") == []


def test_a_card_that_the_wheel_dropped_is_reported(root):
    root.install("nvidia-smi", output="6.1, 580.65.06")
    assert "cannot use this GPU" in root.run().stderr


def test_another_distribution_is_told_what_it_lacks(bare_machine):
    assert "c++ is missing" in bare_machine.run(status=2).stderr
    bare_machine.install("c++")
    bare_machine.install("python3")
    bare_machine.run()
