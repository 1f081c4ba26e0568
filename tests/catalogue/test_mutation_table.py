"""The mutations run nightly, but an edit that strands one should fail at once."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
MUTATIONS = runpy.run_path(str(ROOT / "ci/checks/mutation_table.py"))["MUTATIONS"]


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.name)
def test_a_mutation_applies_in_exactly_one_place(mutation):
    assert (ROOT / mutation.file).read_text().count(mutation.old) == 1
