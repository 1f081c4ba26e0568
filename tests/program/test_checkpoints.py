"""run --save and --resume."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from program.runner import SMALL

STATIC = SMALL.replace("dynamic", "static")


def test_a_new_process_continues_bit_for_bit_from_every_step(suite):
    whole = suite.cell(f"run {SMALL} --steps 12 --seed 5 --save whole")
    suite(f"run {SMALL} --steps 0 --seed 5 --save relay")
    scales = []
    for step in range(1, 13):
        relay = suite.cell(f"run {SMALL} --steps {step} --resume relay --save relay")
        scales.append(load_file(suite.folder / "relay")["scaler.scale"])
    assert {-1, 1} <= set(np.sign(np.diff(scales))), "the run must both skip and grow"
    assert relay["digest"] == whole["digest"]
    assert (suite.folder / "relay").read_bytes() == (suite.folder / "whole").read_bytes()


def test_python_opens_a_checkpoint_with_every_kind_of_state(suite):
    suite(f"run {SMALL} --steps 5 --save saved")
    tensors = load_file(suite.folder / "saved")
    owners = {name.split(".")[0] for name in tensors}
    assert owners == {"model", "optimizer", "ema", "random", "data", "schedule", "scaler"}
    assert tensors["model.1.num_batches_tracked"] == tensors["data.position"] == 10
    assert tensors["scaler.growth_interval"] == 5


def rewrite(file, change):
    with safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    save_file(change(load_file(file)), file, metadata)


def test_without_scaler_state_a_dynamic_scaler_starts_afresh_and_warns(suite):
    suite(f"run {STATIC} --steps 5 --save static")
    assert "static has no scaler state" in suite(f"run {SMALL} --resume static").stderr
    suite(f"run {SMALL} --steps 5 --save stripped")
    rewrite(suite.folder / "stripped", lambda t: {k: v for k, v in t.items() if "scaler" not in k})
    assert "stripped has no scaler state" in suite(f"run {SMALL} --resume stripped").stderr


def test_a_dynamic_scaler_overrides_the_loss_scale_and_says_so(suite):
    assert "overrides --loss-scale" in suite(f"run {SMALL} --loss-scale 8 --out a").stderr
    assert suite.cell(f"run {SMALL}")["digest"] == suite.cells("a")[SMALL]["digest"]
    assert suite.cell(f"run {STATIC} --loss-scale 1e9")["outcome"] == "nonfinite_loss"


def flip_last_byte(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: f.unlink(), "No such file"),
        (lambda f: f.write_bytes(f.read_bytes()[:-1]), "truncated"),
        (flip_last_byte, "does not match its checksum"),
        (lambda f: f.write_bytes(b"PK\3\4" + bytes(99)), "torch.save"),
        (lambda f: save_file({"a": np.ones(1)}, f), "not an amp_regress checkpoint"),
        (
            lambda f: f.write_bytes(f.read_bytes().replace(b'version\\": 1', b'version\\": 7')),
            "version 7 is newer",
        ),
        (
            lambda f: rewrite(f, lambda t: {k: v for k, v in t.items() if "tracker" not in k}),
            "scaler._growth_tracker is missing",
        ),
    ],
)
def test_a_damaged_checkpoint_is_named_with_the_cause(suite, damage, cause):
    suite(f"run {SMALL} --steps 3 --save saved.safetensors")
    damage(suite.folder / "saved.safetensors")
    message = suite(f"run {SMALL} --resume saved.safetensors", status=2).stderr
    assert "saved.safetensors: " in message
    assert cause in message


def test_a_checkpoint_must_fit_the_call(suite):
    suite(f"run {SMALL} --steps 5 --seed 2 --save saved")
    assert (
        "made with seed 2, not 3" in suite(f"run {SMALL} --resume saved --seed 3", status=2).stderr
    )
    assert "already at step 5" in suite(f"run {SMALL} --resume saved --steps 4", status=2).stderr
    assert (
        "not of throws"
        in suite("run throws/emu_a100/fp32/none/off --resume saved", status=2).stderr
    )


def test_a_run_that_broke_down_never_replaces_a_checkpoint(suite):
    suite(f"run {STATIC} --steps 3 --save saved")
    sound = (suite.folder / "saved").read_bytes()
    message = suite(f"run {STATIC} --resume saved --loss-scale 1e9 --save saved", status=1).stderr
    assert "saved was kept as it is" in message
    assert "not written" in suite("run throws/emu_a100/fp16/none/off --save saved", status=1).stderr
    assert (suite.folder / "saved").read_bytes() == sound
