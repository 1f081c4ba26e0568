"""What `torch.compile` adds to the first watched step of SmolLM2-135M on an emulated A100.

The compiled step comes first, so that it also pays for whatever a process does only once.
"""

import argparse
import sys
import time

import torch
import transformers

import amp_regress

MOST_ADDED_SECONDS = 30


def seconds_for_first_step(is_compiled: bool, tokens: int) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M", dtype=torch.float32
    ).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    text = torch.arange(1000, 1000 + tokens, device="cuda")[None]
    began = time.process_time()
    forward = torch.compile(model) if is_compiled else model
    with amp_regress.watch(model):
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(text, labels=text, use_cache=False).loss
        loss.backward()
        optimizer.step()
    seconds = time.process_time() - began
    print(f"{'compiled' if is_compiled else 'eager':8} {seconds:6.1f} s  loss {loss.item():.4f}")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    tokens = parser.parse_args().tokens
    with amp_regress.emulate("a100"):
        added = seconds_for_first_step(True, tokens) - seconds_for_first_step(False, tokens)
    print(f"compiling adds {added:.1f} s of CPU time; the limit is {MOST_ADDED_SECONDS} s")
    return int(added > MOST_ADDED_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
