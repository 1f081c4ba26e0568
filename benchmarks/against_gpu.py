"""How close whole emulated ops come to this machine's GPU, from compute capability 8.0 on.

    python benchmarks/against_gpu.py

For each op and format it prints the share of the result's elements that have the card's bits, and
the same share for stock PyTorch on the CPU, computing in fp32 and rounding once.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

import amp_regress

FORMATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32}


@dataclass
class Case:
    name: str
    op: Callable[..., torch.Tensor]
    shapes: list[tuple[int, ...]]


def channels_last_convolution(images: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.conv2d(images.contiguous(memory_format=torch.channels_last), weight)


def cases() -> Iterator[Case]:
    for m, k, n in [(256, 3, 3), (256, 8, 8), (256, 64, 256), (1024, 1024, 1024), (64, 8192, 64)]:
        yield Case(f"mm, {m} x {k} x {n}", torch.mm, [(m, k), (k, n)])
    yield Case("linear with a bias", functional.linear, [(512, 768), (768, 768), (768,)])
    yield Case("bmm", torch.bmm, [(16, 128, 64), (16, 64, 128)])
    images = (8, 64, 32, 32)
    yield Case("1x1 convolution", functional.conv2d, [images, (64, 64, 1, 1)])
    yield Case("3x3 convolution", functional.conv2d, [images, (64, 64, 3, 3)])
    yield Case("the same, channels last", channels_last_convolution, [images, (64, 64, 3, 3)])
    yield Case(
        "depthwise convolution",
        lambda x, weight, bias: functional.conv2d(x, weight, bias, groups=64),
        [images, (64, 1, 3, 3), (64,)],
    )
    yield Case("attention", functional.scaled_dot_product_attention, [(2, 4, 64, 64)] * 3)
    yield Case("gelu", functional.gelu, [images])
    yield Case("softmax", lambda x: x.softmax(-1), [images])
    yield Case("layer norm", lambda x: functional.layer_norm(x, [32]), [images])
    yield Case("group norm", lambda x: functional.group_norm(x, 8), [images])


def on_cuda(case: Case, operands: list[torch.Tensor]) -> torch.Tensor:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    return case.op(*(operand.cuda() for operand in operands)).cpu()


def shares(case: Case, dtype: torch.dtype, gpu: amp_regress.Gpu) -> str:
    torch.manual_seed(0)
    operands = [torch.randn(shape).to(dtype) for shape in case.shapes]
    stock = case.op(*(operand.float() for operand in operands)).to(dtype)
    real = on_cuda(case, operands)
    with amp_regress.emulate(gpu):
        emulated = on_cuda(case, operands)
    return " / ".join(f"{(result == real).double().mean():.2%}" for result in (emulated, stock))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this needs an NVIDIA GPU")
    capability = torch.cuda.get_device_capability()
    gpus = [gpu for gpu in amp_regress.emulated_gpus() if gpu.capability == capability >= (8, 0)]
    if not gpus:
        sys.exit(f"no profile is known to match a GPU of compute capability {capability}")
    # As in a cell. The emulator does not model split sums that are rounded to 16 bits.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: emulated / stock\n")
    print("| Op |", " | ".join(FORMATS), "|")
    print("| --- " * (len(FORMATS) + 1) + "|")
    for case in cases():
        row = [shares(case, dtype, gpus[0]) for dtype in FORMATS.values()]
        print(f"| {case.name} |", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
