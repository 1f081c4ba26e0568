"""The CPU time of an emulated bf16 LoRA step, against stock PyTorch's in fp32, on one thread.

The two take turns, and the best of each counts. To time AVX2 alone on a CPU that has more, set
AMP_REGRESS_VECTOR_TARGET=avx2, ATEN_CPU_CAPABILITY=avx2 and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import argparse
import contextlib
import time
from collections.abc import Callable

import peft
import torch
import transformers

import amp_regress


def lora_step(name: str, dtype: torch.dtype, tokens: int) -> Callable[[], float]:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    text = torch.randint(base.config.vocab_size, (1, tokens))

    def seconds_for_a_step() -> float:
        began = time.process_time()
        optimizer.zero_grad()
        with contextlib.nullcontext() if dtype == torch.float32 else torch.autocast("cuda", dtype):
            loss = model(input_ids=text, labels=text, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return time.process_time() - began

    return seconds_for_a_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gpu", default="a100")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    stock_step = lora_step(options.model, torch.float32, options.tokens)
    emulated_step = lora_step(options.model, torch.bfloat16, options.tokens)
    rounds = []
    for _ in range(options.rounds):
        stock = stock_step()
        with amp_regress.emulate(options.gpu):
            rounds.append((stock, emulated_step()))
    stock, emulated = map(min, zip(*rounds, strict=True))
    print(f"stock fp32 {stock:.2f} s, emulated bf16 {emulated:.2f} s: {emulated / stock:.2f}x")


if __name__ == "__main__":
    main()
