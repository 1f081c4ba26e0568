"""Tiny models and data sets, in the formats that the libraries load from disk."""

import json
import random

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

WORDS = ["<pad>", "</s>", *(f"w{index}" for index in range(29)), "rare"]


def sentence(index):
    return " ".join(random.Random(index).choices(WORDS[2:-1], k=6 + index % 5))


def save_llama(folder, with_outlier=False):
    """With an outlier, one MLP channel passes 65,504 at the word "rare", and only there."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    model = transformers.LlamaForCausalLM(config)
    if with_outlier:
        embedding, mlp = model.model.embed_tokens.weight.data, model.model.layers[0].mlp
        embedding.normal_()[:, 0] = 0
        embedding[WORDS.index("rare"), 0] = 50
        mlp.gate_proj.weight.data[0, 0] = mlp.up_proj.weight.data[0, 0] = 100
        mlp.down_proj.weight.data[:, 0] *= 1e-4
    model.save_pretrained(folder)
    ids = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder)


def save_rows(folder, rows):
    folder.mkdir()
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def save_pictures(folder, count, size=32):
    """Noise with a bright square in the middle."""
    folder.mkdir(parents=True)
    noise = np.random.default_rng(list(folder.name.encode()))
    for index in range(count):
        pixels = noise.integers(128, size=(size, size, 3), dtype=np.uint8)
        pixels[size // 4 : -size // 4, size // 4 : -size // 4] += 127
        Image.fromarray(pixels).save(folder / f"{index}.png")
