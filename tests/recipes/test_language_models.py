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


def test_lora_on_two_ranks_under_torchrun(texts):
    texts.add_script("finetune.py")
    launcher = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1"
    texts.check_healthy(f"{launcher} finetune.py {ONE_EPOCH} --fp16 --lora", steps=4)
