"""The core's one judge, and what carries its evidence between the processes of a command."""

import json
import math
import pickle

import pytest
import torch
from loops import Squaring, labelled, mlp, training

import amp_regress
from amp_regress._core import checks, diagnosis


def evidence_of(model, steps=2, **options):
    with amp_regress.emulate("a100"):
        loop, watch, trace = training(model, **options), diagnosis.Watch(), checks.Trace()
        for number, batch in enumerate(labelled(steps)):
            watch.begin_step(number)
            scale = loop.scaler.get_scale()
            watch.set_loss_scale(scale, True)
            loss = loop.step(batch).item()
            skipped = loop.scaler.get_scale() < scale
            norm = math.inf if skipped else 1
            trace.add_step(loss, norm, norm, scale, skipped, not skipped)
        watch.stop()
    return diagnosis.Evidence(watch, trace, {})


def explained(evidence, **members):
    gpu = amp_regress.emulate("a100").gpu
    loop = diagnosis.TrainingLoop("test/emu_a100/fp16/none/dynamic", gpu, None)
    explanation = loop.without_reruns(evidence)
    for name, value in members.items():
        setattr(explanation, name, value)
    return explanation


@pytest.fixture(scope="module")
def runs():
    torch.manual_seed(0)
    return {
        "sound": evidence_of(mlp(), init_scale=8),
        "longer": evidence_of(mlp(), 3, init_scale=8),
        "overflow": evidence_of(Squaring()),
        "backing off": evidence_of(mlp(), init_scale=2.0**40),
        "idle": diagnosis.Evidence(),
    }


ERROR = diagnosis.RaisedError("OSError", "no \x1b[2J room", (__file__, 1), None)


@pytest.mark.parametrize(
    ("run", "members", "status", "outcome", "headline"),
    [
        ("sound", {}, 0, "healthy", "healthy (2 steps in fp16 on an emulated"),
        ("sound", {"not_checked": ["a gap"]}, 0, "healthy", "healthy"),
        ("sound", {"unseen": "it chose the CPU"}, 2, None, "not seen: it chose the CPU"),
        ("sound", {"unseen": "it chose the CPU", "error": ERROR}, 1, "error", "raised an error"),
        ("sound", {"reproduced": True}, 1, "healthy", "the recorded spike came again"),
        ("sound", {"interrupted": True}, 130, "healthy", "interrupted, with no fault so far"),
        ("overflow", {"unseen": "it chose the CPU"}, 1, "nonfinite_loss", "loss is not finite"),
        ("overflow", {"interrupted": True}, 130, "nonfinite_loss", ", then interrupted)"),
        ("backing off", {}, 2, "stalled", "the scaler skipped all 2 steps"),
        ("idle", {}, 2, None, "nothing to check"),
        ("idle", {"error": ERROR, "is_command": True}, 1, "error", "failed before its first step"),
    ],
)
def test_status_outcome_and_headline_agree(runs, run, members, status, outcome, headline):
    explanation = explained(runs[run], **members)
    assert (explanation.status, explanation.outcome) == (status, outcome)
    assert explanation.ok == (status == 0)
    assert headline in explanation.headline
    document = json.loads(explanation.json())
    for name in ("status", "ok", "outcome", "headline", "unseen", "not_checked"):
        assert document[name] == getattr(explanation, name)
    for gap in filter(None, [explanation.unseen, *explanation.not_checked]):
        assert gap in explanation.headline + explanation.summary(False)


def test_the_process_with_the_most_to_say_is_chosen(runs):
    most_first = [
        explained(runs["overflow"]),
        explained(runs["sound"], error=ERROR),
        explained(runs["idle"], unseen="it chose the CPU"),
        explained(runs["backing off"]),
        explained(runs["longer"]),
        explained(runs["sound"]),
        explained(runs["longer"], is_training=False),
        explained(runs["idle"]),
    ]
    for start in range(len(most_first)):
        rest = most_first[start:]
        assert diagnosis.most_telling([*rest[::-1], rest[0]]) == len(rest) - 1


def test_evidence_survives_pickling(runs):
    for evidence in runs.values():
        assert explained(pickle.loads(pickle.dumps(evidence))).json() == explained(evidence).json()
    trial = pickle.loads(pickle.dumps(diagnosis.Trial(runs["overflow"].trace)))
    assert trial.broke_down
    assert math.isnan(trial.trace[0].loss)
    error = pickle.loads(pickle.dumps(ERROR))
    assert (error.text, error.code) == (ERROR.text, ERROR.code)


def test_no_control_character_reaches_the_terminal(runs):
    assert diagnosis.printable("a\x1b[2J\r\x9b\té\n") == "a\\x1b[2J\\x0d\\x9b\té\n"
    assert "no \\x1b[2J room" in str(explained(runs["sound"], error=ERROR))
    assert "\x1b" not in repr(ERROR)
