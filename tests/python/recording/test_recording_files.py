import collections
import dataclasses
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from recorded_loop import OUTLIER, Loop, assert_same, batch_of
from torch import nn

from amp_regress import Recorder, Recording, RecordingError, TrainingStopped
from amp_regress._recording import files as recording_files

SAMPLE = Path(__file__).parents[2] / "formats/v1/recording"


def record(folder, batch, model=None):
    """Fails on a product that overflows fp32."""
    model = model or nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    recorder = Recorder(folder, model, optimizer, stop=True)
    recorder.batch(batch)
    recorder.loss(torch.tensor(1e30).square())
    with pytest.raises(TrainingStopped) as stopped:
        optimizer.step()
    return stopped.value.recording


def replayed(folder, batch):
    (result,) = Recording(record(folder, batch)).batches
    return result


def nested(depth):
    return [nested(depth - 1)] if depth else 7


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "step_3"))


def test_the_sample_of_version_1_opens():
    recording = Recording(SAMPLE)
    assert (recording.trigger, recording.step, recording.first_step) == ("nonfinite_loss", 3, 3)
    assert (recording.gpu, recording.emulated) == ("Tesla T4", True)
    assert recording.parameters["0.weight"].shape == (8, 4)
    assert recording.buffers["1.num_batches_tracked"] == 6
    assert recording.optimizer_state["0.weight"]["step"] == 3
    assert recording.scaler_state["scale"] == 1024
    assert recording.scaler_state["_growth_tracker"] == 3
    assert [batch["x"].abs().max() > 65504 for batch in recording.batches] == [False, True]
    assert [math.isnan(step["loss"]) for step in recording.trace] == [False, False, False, True]


def test_the_files_are_strict_json_and_safetensors(tmp_path):
    loop = Loop()
    loop.recorder = Recorder(tmp_path, loop.model, loop.optimizer, loop.scaler, stop=True)
    with pytest.raises(TrainingStopped):
        loop.train(1, outlier=True)
    files = sorted((tmp_path / "step_0").iterdir())
    assert [file.name for file in files] == [
        "batches-0.safetensors",
        "recording.json",
        "state-0.safetensors",
    ]
    assert len({file.stat().st_mode for file in files}) == 1
    document = json.loads(files[1].read_text(), parse_constant=pytest.fail)
    assert document["trace"][0]["loss"] == "nan"
    assert_same(safetensors.torch.load_file(files[0])["batch.0.1.x"], batch_of(1, OUTLIER)["x"])
    assert_same(safetensors.torch.load_file(files[2])["model.0.weight"], loop.model[0].weight)


def test_plain_values_come_back_with_their_types(tmp_path):
    batch = {"a": [1, (2.0, None, True)], 3: "\u00e9\ud800\n", (1, "b"): -math.inf, "dict": {}}
    batch["big"] = 2**70
    assert repr(replayed(tmp_path, batch)) == repr(batch)


def test_tensors_come_back_with_their_bits_and_layout(tmp_path):
    values = torch.tensor([[-0.0, math.nan], [math.inf, 1e-7]])
    batch = {
        "dtypes": [values.to(t) for t in (torch.half, torch.bfloat16, torch.double, torch.bool)],
        "complex": torch.randn(2, dtype=torch.complex128).conj(),
        "shared": (values, values, values[1], values.t(), values[0].expand(3, 2)),
        "image": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "empty": torch.zeros(0, 3),
        "sparse": torch.eye(3).to_sparse(),
        "leaf": torch.ones(2, requires_grad=True),
        "a.b": torch.tensor(1),
        "a": {"b": torch.tensor(2)},
        "numpy": (np.arange(6, dtype=np.uint8).reshape(2, 3)[:, ::-1].copy(), np.float32(0.1)),
    }
    result = replayed(tmp_path, batch)
    assert_same(result, batch)
    assert result["image"].stride() == batch["image"].stride()
    assert result["leaf"].requires_grad
    assert [type(item) for item in result["numpy"]] == [np.ndarray, np.float32]


def test_named_tuples_and_dataclasses_keep_their_fields(tmp_path):
    pair = collections.namedtuple("Pair", "x y")(1, 2)
    result = replayed(tmp_path, dataclasses.make_dataclass("Example", ["pair"])(pair))
    assert (result.pair.y, tuple(result.pair)) == (2, (1, 2))


def test_a_mapping_of_another_class_acts_like_a_tokenisers_batch(tmp_path):
    result = replayed(tmp_path, collections.UserDict(input_ids=torch.arange(3), text=["a"]))
    assert result.to("cpu").input_ids.tolist() == [0, 1, 2]
    assert {**result}.keys() == {"input_ids", "text"}


def test_an_object_that_needs_pickle_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(RuntimeWarning, match="will lack the batch's PosixPath"):
        result = replayed(tmp_path, {"file": tmp_path, "x": 1})
    assert (result["file"].type_name, result["x"]) == ("PosixPath", 1)


def test_nesting_is_limited_to_32_levels(tmp_path):
    assert replayed(tmp_path, nested(32)) == nested(32)
    cycle = []
    cycle += [cycle, cycle]
    for batch in nested(33), cycle:
        with pytest.warns(RuntimeWarning, match="nested over 32 levels"):
            assert record(tmp_path, batch) is None


def test_large_state_is_split_into_shards_and_tied_weights_are_saved_once(tmp_path, monkeypatch):
    monkeypatch.setattr(recording_files, "SHARD_BYTES", 20_000)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    model[3].weight = model[0].weight
    path = record(tmp_path, None, model)
    sizes = [file.stat().st_size for file in path.glob("state-*")]
    assert len(sizes) >= 3
    assert max(sizes) < 21_000
    assert_same(Recording(path).parameters, dict(model.named_parameters()))


def test_the_json_may_be_saved_again_by_an_editor(sample):
    index = sample / "recording.json"
    text = json.dumps(json.loads(index.read_text()), indent=4).replace("\n", "\r\n")
    for encoding in "utf-8-sig", "utf-16":
        index.write_bytes(text.encode(encoding))
        assert Recording(index).step == 3


def resigned(change):
    def rewrite(content):
        document = json.loads(content)
        change(document)
        return json.dumps(document | {"checksum": recording_files._checksum(document)}).encode()

    return rewrite


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("state-0.safetensors", lambda b: b[:-1], "truncated"),
        ("state-0.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "damaged"),
        ("batches-0.safetensors", None, "No such file"),
        ("batches-0.safetensors", lambda b: b"version https://git-lfs", "git lfs pull"),
        ("recording.json", lambda b: b[:500], r"\d+:\d+: truncated, or not JSON"),
        ("recording.json", lambda b: b"", "not JSON"),
        ("recording.json", lambda b: b"\x80\x04\x95", "not JSON"),
        ("recording.json", lambda b: b"[" * 200_000, "nested too deeply"),
        ("recording.json", lambda b: b"[]", "not a recording"),
        ("recording.json", lambda b: b.replace(b"regress recording", b"x"), "not a recording"),
        ("recording.json", lambda b: b.replace(b'version": 1', b'version": 3'), "version 3"),
        ("recording.json", lambda b: b.replace(b'"step": 3', b'"step": 4'), "damaged or edited"),
        ("recording.json", resigned(lambda d: d.pop("state")), "lacks 'state'"),
        ("recording.json", resigned(lambda d: d.update(steps=[])), "malformed"),
        ("recording.json", resigned(lambda d: d["files"].update({"../x": {}})), "not one of"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(sample, name, damage, cause):
    file = sample / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(RecordingError, match=cause) as error:
        Recording(sample)
    assert str(error.value).startswith(str(file))


def test_a_wrong_path_is_explained(sample):
    for path, cause in (
        (sample / "nothing", "no such recording"),
        (sample.parent, "choose one of the recordings in it: step_3"),
        (sample / "state-0.safetensors", "a recording is a folder"),
    ):
        with pytest.raises(RecordingError, match=cause):
            Recording(path)


def test_a_packed_sequence_comes_back_as_one(tmp_path):
    packed = nn.utils.rnn.pack_sequence([torch.randn(2, 4), torch.randn(3, 4)], False)
    result = replayed(tmp_path, {"x": packed})["x"]
    assert type(result) is nn.utils.rnn.PackedSequence
    assert_same(tuple(result), tuple(packed))


def test_a_name_that_another_run_takes_at_the_last_moment_is_passed_over(tmp_path, monkeypatch):
    first = record(tmp_path, 1)
    monkeypatch.setattr(recording_files.os.path, "lexists", lambda path: False)
    second = record(tmp_path, 2)
    assert [(each.name, Recording(each).batches) for each in (first, second)] == [
        ("step_0", [1]),
        ("step_0.2", [2]),
    ]
