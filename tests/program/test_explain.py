import json
from pathlib import Path

CONVOLUTION = "conv_overflow/emu_gtx1660/fp16/none/dynamic"
ECT = "ect_loss_nan/emu_a100/fp16/none"


def explained(program, arguments):
    output = program(f"explain {arguments} --out out")
    return output, json.loads((program.folder / "out/explain.json").read_text())


def test_prints_one_screen_and_writes_the_documented_file(amp):
    output, document = explained(amp, CONVOLUTION)
    assert len(output.stdout.splitlines()) <= 40
    assert "emulated" in output.stdout.splitlines()[0]
    assert output.stdout.splitlines()[2] == "decoder.conv: a running sum overflows fp16"
    assert "Read more: amp_regress help running_sum_overflow" in output.stdout
    assert "[512, 512, 3, 3]" not in output.stdout
    assert "explain: 6 steps of fp16, scaler dynamic, with auto_dtype" in output.stderr
    assert "bf16" not in output.stderr  # This card has none.
    assert (document["format_version"], document["id"]) == (1, CONVOLUTION)
    assert (document["outcome"], document["cause"]) == ("nonfinite_loss", "running_sum_overflow")
    fault = document["first_fault"]
    place = [fault[key] for key in ("step", "phase", "module", "op")]
    assert place == [0, "forward", "decoder.conv", "aten::convolution"]
    assert abs(fault["reference"]) < fault["limit"] == 65504
    assert {fix["outcome"] for fix in document["fixes"]} == {"healthy"}
    assert document["fixes"][0]["modules"] == ["decoder.conv"]


def test_verbose_adds_the_ops_tensors(amp):
    output = amp(f"explain -v {CONVOLUTION}").stdout
    assert "Where: step 0, forward, decoder.conv, aten::convolution" in output
    assert "fp16 [512, 512, 3, 3]" in output


def test_a_healthy_ect_run_shows_its_margin_shrinking_stage_by_stage(amp):
    _, document = explained(amp, f"{ECT}/dynamic")
    assert (document["outcome"], document["first_fault"], document["fixes"]) == (
        "healthy",
        None,
        [],
    )
    periods = document["headroom"]["periods"]
    assert [period["first_step"] for period in periods] == list(range(0, 250, 25))
    # r is 0 for most noise levels in the first stage. From then on, each stage halves t - r.
    bits = [period["backward_bits"] for period in periods[1:]]
    assert bits == sorted(bits, reverse=True)
    assert 6 < bits[0] - bits[-1] < 10


def test_starts_from_a_checkpoint_and_counts_steps_from_the_start_of_training(suite):
    cell = "small/emu_a100/fp16/none/static"
    suite(f"run {cell} --steps 8 --save state.safetensors")
    _, document = explained(suite, f"{cell} --resume state.safetensors --loss-scale 1e7")
    assert (document["cause"], document["first_fault"]["step"]) == ("scale_too_high", 8)
    assert {fix["verified_steps"] for fix in document["fixes"]} == {12}

    refused = suite(f"explain {cell} --resume state.safetensors --steps 8", status=2)
    assert "state.safetensors: already at step 8" in refused.stderr


def test_a_checkpoint_from_after_the_damage_is_called_that(suite):
    cell = "small/emu_a100/fp16/none/static"
    suite(f"run {cell} --steps 1 --loss-scale 1e7 --save state.safetensors")
    output, document = explained(suite, f"{cell} --resume state.safetensors")
    assert (document["cause"], document["fixes"]) == ("nonfinite_state", [])
    assert "model.0.bias was not finite before the first step" in output.stdout


def test_an_error_of_no_known_kind_is_quoted(suite):
    _, document = explained(suite, "throws/emu_a100/fp16/none/off")
    assert (document["outcome"], document["cause"]) == ("error", "exception")
    assert 'a <bad> "thing"' in document["reason"]


def test_names_what_was_not_emulated(suite):
    output, _ = explained(suite, "recurrent/emu_a100/fp16/none/off")
    assert "NOT EMULATED, so not computed as on the GPU: aten::rnn_tanh" in output.stdout


def test_fails_only_when_it_could_not_analyse_the_cell(suite):
    assert "crashed" in suite("explain crashes/emu_a100/fp16/none/off", status=1).stderr
    assert "the nearest are" in suite("explain smal/emu_a100/fp16/none/off", status=2).stderr
    missing = suite("explain small/emu_a100/fp16/none/off --resume absent", status=2)
    assert "absent" in missing.stderr


def members(value, path=""):
    if isinstance(value, list):
        return {name for item in value for name in members(item, path)}
    if isinstance(value, dict):
        return {n for key, item in value.items() for n in members(item, f"{path}/{key}")}
    return {path}


def test_the_file_keeps_every_member_of_its_stored_sample(amp):
    sample = json.loads((Path(__file__).parents[1] / "formats/v1/explain.json").read_text())
    assert members(sample) <= members(explained(amp, CONVOLUTION)[1])


def test_a_scaler_that_is_still_backing_off_needs_no_fix(amp):
    cell = "scheduler_on_skipped_steps/emu_a100/fp16/hold_schedule/dynamic"
    _, document = explained(amp, f"{cell} --steps 5")
    assert (document["cause"], document["fixes"]) == ("scaler_backing_off", [])


def test_the_lines_for_bf16_cast_weights_that_are_in_fp16(amp):
    _, document = explained(amp, "adam_eps_underflow/emu_a100/fp16/none/off")
    (fix,) = (fix for fix in document["fixes"] if fix["kind"] == "bf16")
    assert "model.to(torch.bfloat16)" in fix["pytorch"]
    assert "holds a zero" in document["reason"]
