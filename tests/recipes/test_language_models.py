"""Transformers, PEFT and TRL, under their launchers."""

import pytest
from local_data import save_llama, save_rows, sentence

ONE_EPOCH = "--output_dir output --num_train_epochs 1 --per_device_train_batch_size 4"


@pytest.fixture
def texts(recipe):
    """32 sentences, and the weights of an earlier run in the place where the next one saves."""
    save_llama(recipe.folder / "model")
    save_rows(recipe.folder / "data", [{"text": sentence(index)} for index in range(32)])
    recipe.write("output/model.safetensors", "a week of training")
    recipe.write("output/adapter_model.safetensors", "another week")
    return recipe


def test_trainer_under_accelerate_launch(texts):
    texts.add_script("finetune.py")
    options = "--bf16 --gradient_accumulation_steps 2 --save_steps 1 --save_total_limit 1"
    verdict = texts.check_healthy(f"accelerate launch finetune.py {ONE_EPOCH} {options}", steps=4)
    assert "output/" in verdict.stderr


def test_lora_on_two_ranks_under_torchrun(texts):
    texts.add_script("finetune.py")
    launcher = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1"
    texts.check_healthy(f"{launcher} finetune.py {ONE_EPOCH} --fp16 --lora", steps=4)


def test_an_outlier_channel_gets_its_line_and_a_fix(recipe):
    save_llama(recipe.folder / "model", with_outlier=True)
    save_rows(recipe.folder / "data", [{"text": f"{sentence(i)} rare w0"} for i in range(12)])
    recipe.add_script("finetune.py")
    verdict = recipe.check(f"--explain accelerate launch finetune.py {ONE_EPOCH} --fp16")
    assert (verdict.status, verdict.steps) == (1, 3)
    assert verdict.first_fault["module"] == "model.layers.0.mlp"
    assert "self.up_proj(x)" in verdict.first_fault["code"]
    assert verdict.fixes


def test_trl_sft_with_its_pytorch_loss(texts):
    texts.add_script("sft_without_triton.py")
    texts.check_healthy("python sft_without_triton.py", steps=8)


def test_trl_reward_ends_after_the_given_steps(recipe):
    save_llama(recipe.folder / "model")
    pairs = [{"chosen": sentence(index), "rejected": sentence(index + 32)} for index in range(32)]
    save_rows(recipe.folder / "data", pairs)
    command = f"trl reward --model_name_or_path model --dataset_name data {ONE_EPOCH}"
    recipe.check_healthy(f"--steps 3 {command}", steps=3)
