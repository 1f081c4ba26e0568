"""Compiled functions under emulation, against Inductor's CPU backend and against eager mode.

Compiling a program takes seconds, so only `ci/nightly inductor` compiles them all.
"""

import os
from pathlib import Path

import pytest
import torch
import torch._inductor.config
import torch._inductor.lowering
from compiled_programs import PROGRAMS, disagreement

from amp_regress import emulate

ALWAYS_COMPILED = ["rms_norm_squared_in_half", "kahan_update", "attention_divided"]
CPU_KEEPS_CASTS = "emulate_precision_casts" in (
    Path(torch._inductor.__file__).with_name("codegen").joinpath("cpp.py").read_text()
)
# Without vector instructions, each program compiles several times as fast.
SCALAR_CODE = {"cpp.simdlen": 1, "cpp.vec_isa_ok": False, "compile_threads": 1}


def emulated(program, is_compiled=True):
    compiled = torch.compile(program.function, options=program.options)
    with emulate("a100"):
        return program.results(compiled if is_compiled else program.function, "cuda")


@pytest.fixture
def numbers_as_on_a_gpu(monkeypatch):
    """Only for the CPU, newer releases round the number in `x + 1e-12` to the dtype of x."""
    promote = torch._inductor.lowering.promote_constants

    def without_rounding(*args, round_scalars_to_tensor_dtype=False, **kwargs):
        return promote(*args, **kwargs)

    monkeypatch.setattr(torch._inductor.lowering, "promote_constants", without_rounding)
    with torch._inductor.config.patch(fx_graph_cache=False):  # Its keys know nothing of this.
        yield


@pytest.mark.usefixtures("numbers_as_on_a_gpu")
@pytest.mark.filterwarnings("ignore")  # Inductor's own.
@pytest.mark.parametrize(
    "name", PROGRAMS if os.environ.get("AMP_REGRESS_ALL_PROGRAMS") else ALWAYS_COMPILED
)
def test_a_program_has_inductors_results(name):
    program = PROGRAMS[name]
    if "emulate_precision_casts" in (program.options or {}) and not CPU_KEEPS_CASTS:
        pytest.skip("this release's CPU backend ignores the switch, which its GPU backend obeys")
    with torch._inductor.config.patch(SCALAR_CODE):
        wanted = program.results(torch.compile(program.function, options=program.options), "cpu")
    assert disagreement(emulated(program), wanted) is None


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiling_changes_just_the_programs_that_inductor_changes(name):
    program = PROGRAMS[name]
    difference = disagreement(emulated(program, is_compiled=False), emulated(program))
    assert (difference is not None) == program.differs, difference
