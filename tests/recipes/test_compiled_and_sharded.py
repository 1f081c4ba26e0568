"""torch.compile, bitsandbytes and DeepSpeed."""

import json

import pytest
from local_data import save_llama

AUTO = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
BF16 = {"bf16": {"enabled": True}}
ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}


def test_compiled_training_in_the_style_of_nanochat(recipe):
    recipe.add_script("compiled_gpt.py")
    verdict = recipe.check_healthy("python compiled_gpt.py", steps=6)
    assert any("GPT" in note and "muon_update" in note for note in verdict.not_checked)


def test_qlora_with_a_paged_optimiser(recipe):
    save_llama(recipe.folder / "model")
    recipe.add_script("quantised.py")
    recipe.check_healthy("python quantised.py qlora paged_adamw_8bit 2e-4", steps=3)


def test_an_8_bit_optimiser_loses_small_updates_to_bf16_weights(recipe):
    save_llama(recipe.folder / "model")
    recipe.add_script("quantised.py")
    verdict = recipe.check("python quantised.py all adamw_bnb_8bit 1e-6")
    assert (verdict.status, verdict.findings[0]["kind"]) == (1, "lost_updates")


@pytest.mark.parametrize(
    ("ranks", "config"),
    [
        (1, BF16 | {"zero_optimization": {"stage": 1}}),
        (2, BF16 | ADAM | {"zero_optimization": {"stage": 2}}),
        (2, BF16 | {"zero_optimization": {"stage": 3}}),
        (
            1,
            BF16
            | ADAM
            | {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
        ),
        (
            1,
            {
                "fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1},
                "zero_optimization": {"stage": 2},
            },
        ),
    ],
    ids=["stage_1", "stage_2_fused_adam", "stage_3", "offload", "fp16_backing_off"],
)
def test_zero(recipe, ranks, config):
    save_llama(recipe.folder / "model")
    recipe.add_script("zero.py")
    recipe.write("zero.json", json.dumps(AUTO | config))
    launcher = f"torchrun --nproc-per-node {ranks} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    recipe.check_healthy(f"{launcher} zero.py zero.json 6", steps=6)
