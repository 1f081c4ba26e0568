"""Each example goes from its failure to a verified fix with one command.

test_docs_examples.py runs those that the docs show.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
EXAMPLES = ROOT / "examples/scripts"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


@pytest.mark.parametrize(
    ("name", "code", "fix"),
    [
        ("gan", "torch.log(1 - probability", "dtype=torch.bfloat16"),
        ("generate", "hidden_states = residual + hidden_states", "torch_dtype=torch.bfloat16"),
        ("trainer_lora", "self.up_proj(x)", "bf16=True"),
        ("lightning_module", "flat @ flat", 'precision="bf16-mixed"'),
        ("fsdp2", 'reduction="sum"', "param_dtype=torch.bfloat16"),
    ],
)
def test_example(tmp_path, name, code, fix):
    launcher = TORCHRUN if name == "fsdp2" else []
    words = ["-m", "amp_regress", "python", "--explain", "--out", tmp_path, f"{name}.py"]
    result = subprocess.run(
        [sys.executable, *launcher, *words], cwd=EXAMPLES, capture_output=True, text=True
    )
    assert result.returncode == 1, result.stderr
    assert result.stderr.count("\nWhy: ") == 1, result.stderr
    answer = json.loads((tmp_path / "explain.json").read_text())
    assert code in answer["first_fault"]["code"]
    assert answer["first_fault"]["rank"] == (name == "fsdp2")
    assert any(fix in (each["patch"] or "") for each in answer["fixes"]), result.stderr
