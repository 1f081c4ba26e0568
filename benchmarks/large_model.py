"""The time and the peak memory of `amp_regress check` on LoRA steps of Llama 3 8B in bf16.

The weights are random, and are written to FOLDER first: 2.1 GB, and 0.44 GB for each layer. The
whole model has 32 layers. With several smaller numbers, it also extrapolates to that.

Memory is the peak of what all the check's processes hold, sampled 20 times a second. It leaves out
the mapped files, which the kernel can drop. The weights count, since moving them to the GPU copies.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import transformers
from safetensors.torch import save_file

ALL_LAYERS = 32
MOST_GB = 24
# The peak varies from run to run by more than one layer adds, so few layers give no slope.
# A layer's weights take 0.436 GB. Its adapters, their state and its checkpoint take 0.042 more,
# which is eight times what they took in 4 to 32 layers of an eighth of the width.
GB_PER_LAYER = 0.48

SCRIPT = """\
import sys, time
import peft, torch, transformers

folder, layers, tokens, steps = sys.argv[1], *map(int, sys.argv[2:])
torch.manual_seed(0)
base = transformers.AutoModelForCausalLM.from_pretrained(
    folder, num_hidden_layers=layers, dtype=torch.bfloat16, device_map="cuda"
)
base.gradient_checkpointing_enable({"use_reentrant": False})
model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4)
for _ in range(steps):
    began = time.process_time()
    text = torch.randint(base.config.vocab_size, (1, tokens), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=text, labels=text, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(time.process_time() - began)
"""


def write_model(folder: Path, layers: int) -> None:
    """A file for each layer, so that only one is in memory, and a later call finds it there."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    files = {name: f"{'.'.join(name.split('.')[:3])}.safetensors" for name in shapes}
    for number, file in enumerate(dict.fromkeys(files.values())):
        if not (folder / file).exists():
            torch.manual_seed(number)
            own = {name: random_like(shapes[name]) for name in shapes if files[name] == file}
            save_file(own, folder / "partial", {"format": "pt"})
            (folder / "partial").rename(folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "train.py").write_text(SCRIPT)


def random_like(weight: torch.Tensor) -> torch.Tensor:
    values = torch.ones(weight.shape, dtype=torch.bfloat16)
    for part in torch.split(values, 4096) if weight.dim() > 1 else ():
        part.copy_(0.02 * torch.randn(part.shape))
    return values


def gigabytes_of(processes: list[psutil.Process]) -> float:
    total = 0
    for each in processes:
        with contextlib.suppress(psutil.Error):
            memory = each.memory_info()
            total += memory.rss - memory.shared
    return total / 1e9


def measure(folder: Path, layers: int, tokens: int, steps: int) -> list[float]:
    """The peak in GB, and then the CPU seconds of each step."""
    write_model(folder, layers)
    script = [folder / "train.py", folder, layers, tokens, steps]
    call = [sys.executable, "-m", "amp_regress", "python", "--emulate", "a100", *map(str, script)]
    peak = 0.0
    with subprocess.Popen(call, stdout=subprocess.PIPE, text=True) as check:
        while check.poll() is None:
            processes = [own := psutil.Process(check.pid), *own.children(recursive=True)]
            for _ in range(40):
                peak = max(peak, gigabytes_of(processes))
                time.sleep(0.05)
        output = check.communicate()[0]
    if check.returncode != 0:
        sys.exit(f"the check exited with status {check.returncode}")
    return [peak, *map(float, output.split())]


def print_row(label: str, figures: list[float]) -> None:
    times = ", ".join(f"{each:.0f}" for each in figures[1:])
    print(f"{label}: {figures[0]:.2f} GB at the peak; CPU seconds by step: {times}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--layers", type=int, nargs="+", default=[ALL_LAYERS])
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="the first two have a shadow")
    options = parser.parse_args()
    rows = {}
    for layers in sorted(options.layers):
        rows[layers] = measure(options.folder, layers, options.tokens, options.steps)
        print_row(f"{layers} of {ALL_LAYERS} layers", rows[layers])
    few, many = min(rows), max(rows)
    if few < many < ALL_LAYERS:
        reach = (ALL_LAYERS - many) / (many - few)
        rows[ALL_LAYERS] = [b + reach * (b - a) for a, b in zip(rows[few], rows[many], strict=True)]
        peaks = (rows[x][0] + GB_PER_LAYER * (ALL_LAYERS - x) for x in options.layers)
        rows[ALL_LAYERS][0] = max(peaks)
        print_row("extrapolated to all layers", rows[ALL_LAYERS])
    return rows[max(rows)][0] > MOST_GB


if __name__ == "__main__":
    sys.exit(main())
