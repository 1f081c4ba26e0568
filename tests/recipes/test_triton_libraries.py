"""Libraries whose training goes through Triton kernels: TRL, Liger and flash-linear-attention."""

import pytest
from local_data import save_llama, save_rows, sentence

THREE_STEPS = (
    "--output_dir output --max_steps 3 --per_device_train_batch_size 4 --learning_rate 1e-3"
)
TRL_ROWS = {
    "sft": lambda i: {"text": sentence(i)},
    "dpo": lambda i: {
        "prompt": sentence(i),
        "chosen": f" {sentence(i + 16)}",
        "rejected": f" {sentence(i + 32)}",
    },
    "grpo": lambda i: {"prompt": sentence(i)},
}
GRPO = "--num_generations 2 --max_completion_length 8 --reward_funcs rewards.ones"


@pytest.mark.parametrize("method", TRL_ROWS)
def test_trl(recipe, method):
    save_llama(recipe.folder / "model")
    save_rows(recipe.folder / "data", list(map(TRL_ROWS[method], range(16))))
    reward = "def ones(completions, **_): return [float(x.count('1')) for x in completions]\n"
    recipe.write("rewards.py", reward)
    command = f"trl {method} --model_name_or_path model --dataset_name data {THREE_STEPS}"
    recipe.check_healthy(f"{command} {GRPO if method == 'grpo' else ''}", steps=3)


def test_a_llama_with_liger(recipe):
    save_llama(recipe.folder / "model")
    save_rows(recipe.folder / "data", [{"text": sentence(index)} for index in range(16)])
    recipe.add_script("finetune.py")
    recipe.check_healthy(f"python finetune.py {THREE_STEPS} --bf16 --use_liger_kernel", steps=3)


def test_an_outlier_channel_gets_its_line_in_ligers_kernel(recipe):
    save_llama(recipe.folder / "model", with_outlier=True)
    save_rows(recipe.folder / "data", [{"text": f"{sentence(i)} rare w0"} for i in range(12)])
    recipe.add_script("finetune.py")
    verdict = recipe.check(f"python finetune.py {THREE_STEPS} --fp16 --use_liger_kernel")
    assert (verdict.status, verdict.first_fault["module"]) == (1, "model.layers.0.mlp")
    assert verdict.first_fault["file"].endswith("swiglu.py")
    assert "b_row" in verdict.first_fault["code"]


def test_a_gated_delta_net_from_fla(recipe):
    recipe.add_script("linear_attention.py")
    recipe.check_healthy("python linear_attention.py", steps=3)
