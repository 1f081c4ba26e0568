"""What the launcher hands to the harness, and what it builds first."""

import pytest


def test_the_harness_gets_the_callers_arguments_folder_and_input(machine):
    result = machine.run("--filter", "conv *", "", stdin="typed")
    assert machine.calls("amp_regress") == [["--filter", "conv *", ""]]
    assert result.stdout == f"{machine.folder}\ntyped"


def test_the_harness_decides_the_exit_status(machine):
    machine.make_fail("amp_regress", status=1)
    machine.run("--all", status=1)


def test_a_symlink_to_the_launcher_works(machine):
    link = machine.folder / "link"
    link.symlink_to(machine.root / "amp_regress")
    machine.run(script=link)
    assert (machine.root / "build/bin/amp_regress").exists()


def test_an_up_to_date_checkout_is_silent_and_only_asks_ninja(machine):
    machine.install("ninja", output="[0/2] Re-checking globbed directories...")
    machine.run()
    assert machine.run().stderr == ""
    assert len(machine.calls("micromamba")) == len(machine.calls("cmake")) == 1
    assert machine.calls("ninja")[-1][-2:] == ["amp_regress", "scenario_tests"]


def test_progress_takes_a_line_per_tenth(machine):
    machine.run()
    machine.install("ninja", output="\n".join(f"[{i}/99] Building x.o" for i in range(1, 100)))
    lines = machine.run().stderr.splitlines()
    assert len(lines) == 11
    assert lines[-1] == "amp_regress: building 99/99"


def test_a_failed_build_shows_the_error_and_does_not_run_the_old_program(machine):
    machine.run()
    machine.install("ninja", output="a.cpp:1: error: oops")
    machine.make_fail("ninja")
    assert "error: oops" in machine.run(status=2).stderr
    assert len(machine.calls("amp_regress")) == 1


def test_a_failed_configuration_is_repeated(machine):
    machine.install("cmake", output="Could NOT find hwy")
    machine.make_fail("cmake")
    assert "Could NOT find hwy" in machine.run(status=2).stderr
    machine.repair("cmake")
    machine.run()
    assert len(machine.calls("cmake")) == 2


def test_warnings_become_errors_on_request(machine):
    machine.run()
    machine.run(AMP_REGRESS_WERROR="1")
    assert [call[-1] for call in machine.calls("cmake")] == [
        "-DAMP_REGRESS_WERROR=OFF",
        "-DAMP_REGRESS_WERROR=ON",
    ]


def test_memory_bounds_the_number_of_compilers(machine):
    machine.install("nproc", output="1000000")
    machine.run()
    call = machine.calls("ninja")[-1]
    assert 1 <= int(call[call.index("-j") + 1]) < 1000000


@pytest.mark.parametrize(
    ("option", "location"),
    [
        (["--torch", "my torch"], "my torch"),
        (["--torch=my torch"], "my torch/libtorch"),
        (["--torch", "my torch"], "my torch/lib/python3.12/site-packages/torch"),
    ],
)
def test_torch_is_stripped_and_gets_its_own_build_folder(machine, option, location):
    torch = machine.make_libtorch(location)
    machine.run("list", *option, "--all")
    assert machine.calls("amp_regress") == [["list", "--all"]]
    assert f"-DAMP_REGRESS_TORCH={torch}" in machine.calls("cmake")[0]
    assert not (machine.root / "build").exists()


def test_each_libtorch_keeps_its_build(machine):
    first, second = machine.make_libtorch("first"), machine.make_libtorch("second")
    for torch in (first, second, first):
        machine.run("--torch", torch)
    assert len(machine.calls("cmake")) == 2


def test_a_reinstalled_libtorch_is_built_against_afresh(machine):
    torch = machine.make_libtorch("libtorch")
    machine.run("--torch", torch)
    (torch / "lib/new").touch()
    (torch / "lib/new").replace(torch / "lib/libtorch_cpu.so")
    machine.run("--torch", torch)
    assert sum("clean" in call for call in machine.calls("ninja")) == 2


@pytest.mark.parametrize("option", [["--torch"], ["--torch="], ["--torch", "stubs"]])
def test_a_bad_torch_is_refused_before_any_set_up(machine, option):
    result = machine.run(*option, status=2)
    assert "--torch" in result.stderr
    assert result.stdout == ""
    assert machine.calls("micromamba") == []
