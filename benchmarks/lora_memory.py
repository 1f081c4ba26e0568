"""The peak memory of a LoRA step in bf16, for a model of half a billion parameters and 512 tokens.

Each way of taking the step gets a process of its own, on an emulated A100. The figures are of the
whole process, whose CPU time for the step is printed too.
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import time

import peft
import torch
import transformers

import amp_regress

WAYS = ("unwatched", "watch", "explain")
MOST_FOR_WATCH = 2.5


def lora_model(layers: int) -> torch.nn.Module:
    """The shape of Qwen2.5-0.5B, with random weights."""
    config = transformers.Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=layers,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model: torch.nn.Module = peft.get_peft_model(
        base, peft.LoraConfig(r=16, target_modules="all-linear")
    )
    return model


def take_step(way: str, layers: int, tokens: int) -> None:
    torch.manual_seed(0)
    model, text = lora_model(layers).train(), torch.randint(1000, (1, tokens))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = model(input_ids=text, labels=text).loss
        torch.autograd.backward(loss)
        optimizer.step()
        return loss

    with amp_regress.emulate("a100"):
        if way == "explain":
            amp_regress.explain(model, step, steps=1, search=False)
            return
        with amp_regress.watch(model) if way == "watch" else contextlib.nullcontext():
            start = time.process_time()
            step()
            print(f"{way}: {time.process_time() - start:.1f} s", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=WAYS, help=f"among {', '.join(WAYS)}")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    if len(options.ways) == 1:
        take_step(options.ways[0], options.layers, options.tokens)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        return 0
    peaks = {}
    for way in dict.fromkeys(["unwatched", *options.ways]):
        sizes = [f"--layers={options.layers}", f"--tokens={options.tokens}"]
        peaks[way] = int(subprocess.check_output([sys.executable, __file__, way, *sizes]))
        ratio = peaks[way] / peaks["unwatched"]
        print(f"{way}: {peaks[way] / 2**20:.2f} GiB, {ratio:.2f}x", flush=True)
    return peaks.get("watch", 0) > MOST_FOR_WATCH * peaks["unwatched"]


if __name__ == "__main__":
    sys.exit(main())
