"""Fine-tunes flan-t5-small as an A100 would: fp16 gives a NaN loss, `watch` says where, and
keeping those layers in fp32 cures it.

The loop is ordinary code for a GPU. Needs `pip install transformers`, and downloads 300 MB.
"""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import amp_regress

NAME = "google/flan-t5-small"
PAIRS = {
    "Translate to German: The gradients are too large.": "Die Gradienten sind zu groß.",
    "Translate to German: The loss is still finite.": "Der Verlust ist noch endlich.",
}


def fine_tune(dtype: torch.dtype, fixed: bool = False) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer(
        list(PAIRS), text_target=list(PAIRS.values()), padding=True, return_tensors="pt"
    ).to("cuda")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME).cuda().train()
    if fixed:
        amp_regress.keep_in_fp32(model, "*.DenseReluDense.wo")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scaler = torch.GradScaler(init_scale=1024, enabled=dtype == torch.float16)

    print(f"{dtype}{', with each wo in fp32' if fixed else ''}")
    with amp_regress.watch(model) as watch:
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            print(f"  step {step}: loss {loss.item():.3f}, loss scale {scaler.get_scale():g}")
    print(f"  first fault: {watch.first_fault}")


if __name__ == "__main__":
    with amp_regress.emulate("a100") as emulation:
        fine_tune(torch.bfloat16)
        fine_tune(torch.float16)
        fine_tune(torch.float16, fixed=True)
    print("ops that were not emulated:", ", ".join(emulation.unemulated_ops) or "none")
