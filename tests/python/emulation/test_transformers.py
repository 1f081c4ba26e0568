"""Transformers' Trainer, which knows nothing of the emulation, on a small fresh model."""

import torch
import transformers

from amp_regress import emulate


@emulate("a100")
def test_the_trainer_trains_in_fp16_and_its_checkpoint_loads_onto_the_gpu(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    before = model.lm_head.weight.detach().cpu()
    dtypes = set()
    model.lm_head.register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype))
    arguments = transformers.TrainingArguments(
        tmp_path, fp16=True, gradient_checkpointing=True, max_steps=4, save_steps=4
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 8))]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert dtypes == {torch.float16}

    # Newer versions would download CUDA kernels for a model that goes to a GPU.
    saved = tmp_path / "checkpoint-4"
    loaded = type(model).from_pretrained(saved, device_map="cuda", use_kernels=False)
    assert loaded.device.type == "cuda"
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert not torch.equal(loaded.lm_head.weight, before)
