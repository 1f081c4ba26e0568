import pytest
from stub_machine import Machine


@pytest.fixture
def bare_machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def machine(bare_machine):
    bare_machine.install("micromamba")
    return bare_machine


@pytest.fixture
def debian(bare_machine):
    """A machine without conda, whose user has no rights and lacks only Highway and Ninja."""
    wanted = (bare_machine.root / "ci/requirements/debian.txt").read_text().splitlines()
    states = {"libhwy-dev": "config-files", "ninja-build": "not-installed"}
    listing = "".join(f"{states.get(name, 'installed')}:{name} " for name in wanted[1:])
    bare_machine.install("dpkg-query", output=listing)
    bare_machine.install("id", output="1000")
    bare_machine.install("apt-get")
    bare_machine.install("python3")
    return bare_machine
