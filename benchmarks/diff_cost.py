"""What tracing costs for SmolLM2-135M with LoRA: its time, the size of a golden, and diff's time.

The model has SmolLM2's shape and random weights. The two sides take turns, and are timed in CPU
seconds on a watch's second step, which has the fp32 shadow with or without tracing.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

import amp_regress  # noqa: F401  It loads the core.
from amp_regress._core import comparing, diagnosis
from amp_regress._script.inside.op_tracer import ScriptOpTracer
from amp_regress._script.inside.run import ScriptRun, gpu_of

MOST_ADDED, MOST_SECONDS_FOR_DIFF, MOST_GOLDEN_BYTES = 0.15, 5, 1_000_000


def lora_model(attention: str) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    base = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation=attention
    )
    model: torch.nn.Module = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    return model.train()


def train(
    model: torch.nn.Module, steps: int, tokens: int, is_traced: bool
) -> tuple[list[float], bytes]:
    """The CPU seconds of each step, and the trace."""
    parts: list[bytes] = []
    seconds = []
    generator = torch.Generator().manual_seed(0)
    with ScriptRun(gpu_of("a100"), diagnosis.WatchOptions([], True), None) as run:
        tracer = ScriptOpTracer(run, parts.append) if is_traced else None
        run.last_listeners += [tracer] if tracer else []
        run.observe()
        trained = [each for each in model.cuda().parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-4)
        for _ in range(steps):
            text = torch.randint(1000, (1, tokens), generator=generator).cuda()
            began = time.process_time()
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=text, labels=text).loss
            torch.autograd.backward(loss)
            optimizer.step()
            seconds.append(time.process_time() - began)
        run.finish(False)
        if tracer:
            tracer.close()
    return seconds, b"".join(parts)


def seconds_for_diff(a: bytes, b: bytes) -> float:
    """Of the whole command, by the clock."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (("a", a), ("b", b)):
            Path(folder, name).mkdir()
            Path(folder, name, comparing.RUN_FILE).write_bytes(content)
        began = time.monotonic()
        words = [sys.executable, "-m", "amp_regress", "diff", "a", "b", "--tolerant"]
        subprocess.run(words, cwd=folder, check=True)
        return time.monotonic() - began


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128, help="in a timed step")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = lora_model("sdpa")
    times: dict[bool, list[float]] = {False: [], True: []}
    for is_traced in [False, True] * options.rounds:
        times[is_traced].append(train(model, 2, options.tokens, is_traced)[0][1])
    plain, traced = min(times[False]), min(times[True])
    print(f"an examined step: {plain:.2f} s, and traced {traced:.2f} s ({traced / plain - 1:+.0%})")

    # A trace's size does not depend on the tokens.
    seconds, first = train(lora_model("sdpa"), 20, 8, True)
    print(f"steps 2 to 10 take {sum(seconds[2:11]):.1f} s, and 11 to 19 {sum(seconds[11:]):.1f} s")
    golden = comparing.StoredRun(first, "").golden()
    print(f"20 steps: a trace of {len(first) / 1e6:.1f} MB, a golden of {len(golden) / 1e3:.0f} kB")
    for_diff = seconds_for_diff(first, train(lora_model("eager"), 20, 8, True)[1])
    print(f"diff takes {for_diff:.1f} s")
    return not (
        traced <= (1 + MOST_ADDED) * plain
        and for_diff < MOST_SECONDS_FOR_DIFF
        and len(golden) < MOST_GOLDEN_BYTES
    )


if __name__ == "__main__":
    sys.exit(main())
