"""Libraries fetch no CUDA binaries, and each stand-in that changed a run is named."""

import os

import pytest

from amp_regress import UnsupportedError, emulate
from amp_regress._compiled import notes
from amp_regress._emulation import stand_ins


@pytest.fixture(autouse=True)
def _none_used(monkeypatch):
    monkeypatch.setattr(stand_ins, "_used", {})
    monkeypatch.setattr(notes, "_functions", {})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_flash_attn_is_named_once_it_is_imported():
    with emulate("a100"):
        assert stand_ins.used() == []
        import flash_attn.bert_padding  # noqa: F401
    (sentence,) = stand_ins.used()
    assert "stand-in for version 2.8.3, and the real package is not installed." in sentence


def test_the_users_own_switch_is_overruled_meanwhile(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    with emulate("a100"):
        assert os.environ["USE_HUB_KERNELS"] == "NO"
    assert os.environ["USE_HUB_KERNELS"] == "1"
    assert stand_ins.used() == []


@pytest.mark.parametrize(
    ("switch", "options", "is_named"),
    [("1", {"use_kernels": True}, True), ("1", {"use_kernels": False}, False), ("0", {}, False)],
)
def test_a_model_loads_without_hub_kernels(tmp_path, monkeypatch, switch, options, is_named):
    pytest.importorskip("kernels")
    import transformers

    monkeypatch.setenv("USE_HUB_KERNELS", switch)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    transformers.LlamaModel(config).save_pretrained(tmp_path)
    with emulate("a100"):
        os.environ["USE_HUB_KERNELS"] = switch
        model = transformers.AutoModel.from_pretrained(tmp_path, device_map="cuda", **options)
        assert not model.use_kernels
    assert any("Hub were switched off" in each for each in stand_ins.used()) == is_named


def test_a_hub_kernel_that_is_asked_for_by_name_is_refused():
    kernels = pytest.importorskip("kernels")
    with emulate("a100"), pytest.raises(UnsupportedError, match="kernels-community/flash-attn2"):
        kernels.get_kernel("kernels-community/flash-attn2", version=1)
