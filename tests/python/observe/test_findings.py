import copy
import json
from pathlib import Path

import pytest
import torch
from reported_loops import BF16, REPORTS, bf16, classes, perceptron, stepping
from sound_loops import CURES, SOUND, bf16_weights
from torch import nn
from torch.nn import functional
from variant_loops import VARIANTS

import amp_regress


@pytest.fixture(autouse=True)
def _on_an_a100():
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        yield


def watched(model, step, batches, steps=5, **options):
    with amp_regress.watch(model, **options) as watch:
        for batch in batches[:steps]:
            step(batch)
    return watch


def kinds(watch):
    return [finding.kind for finding in watch.findings]


def classifying(model):
    return lambda x, y: functional.cross_entropy(model(x), y)


def pure_bf16(optimizer=torch.optim.AdamW, rate=1e-5, **options):
    model = perceptron().cuda().to(BF16)
    optimizer = optimizer(model.parameters(), rate, **options)

    def step(batch):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(batch[0].to(BF16)).float(), batch[1])
        loss.backward()
        optimizer.step()  # The update.
        return loss

    return model, step, classes(5)


def with_average(update, every=1):
    model = perceptron().cuda()
    average = {name: each.detach().to(BF16) for name, each in model.named_parameters()}
    count = [0]

    def follow(_):
        count[0] += 1
        for name, now in model.named_parameters() if count[0] % every == 0 else ():
            average[name] = update(average[name], now)

    return model, stepping(model, classifying(model), follow), classes(8)


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_is_found_and_its_fix_is_silent(name):
    build, kind, _ = REPORTS[name]
    assert kind in kinds(watched(*build(False)))
    assert not watched(*build(True)).findings


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loop_is_silent(name, dtype):
    assert not watched(*SOUND[name](dtype)).findings


@pytest.mark.parametrize("cure", CURES)
def test_a_cure_for_lost_updates_is_no_finding(cure):
    assert not watched(*bf16_weights(cure), steps=17).findings


def test_the_same_optimiser_without_a_cure_is_one():
    assert kinds(watched(*bf16_weights(lambda p, update, _: p.add_(update)))) == ["lost_updates"]


def test_a_decay_outside_the_cure_is_one():
    def decay_first(p, update, state):
        CURES[0](p.mul_(0.999), update, state)

    (finding,) = watched(*bf16_weights(decay_first)).findings
    assert (finding.kind, finding.op) == ("lost_constants", "aten::mul_")


@pytest.mark.parametrize(
    ("optimizer", "options", "op"),
    [
        (torch.optim.AdamW, {"foreach": False}, "addcdiv_"),
        (torch.optim.AdamW, {"foreach": True}, "_foreach_addcdiv_"),
        (torch.optim.AdamW, {"fused": True}, "_fused_adamw_"),
        (torch.optim.SGD, {"momentum": 0.9, "foreach": True}, "_foreach_add_"),
        (torch.optim.SGD, {"momentum": 0.9, "fused": True}, "_fused_sgd_"),
    ],
)
def test_weights_that_do_not_move(optimizer, options, op):
    finding = watched(*pure_bf16(optimizer, **options)).findings[0]
    assert (finding.kind, finding.op) == ("lost_updates", f"aten::{op}")
    assert (finding.file, finding.code) == (__file__, "optimizer.step()  # The update.")
    assert sorted(finding.modules) == ["0", "2"]
    assert finding.size > 0.9


@pytest.mark.parametrize("fused", [False, True])
def test_large_steps_do_move_bf16_weights(fused):
    loop = pure_bf16(torch.optim.Adam, 3e-2, betas=(0.9, 0.95), fused=fused)
    assert not watched(*loop).findings


@pytest.mark.parametrize(
    "update",
    [
        lambda mean, now: mean.mul_(0.999).add_(now, alpha=0.001),
        lambda mean, now: mean.copy_(0.999 * mean.float() + 0.001 * now),
        lambda mean, now: mean + (0.001 * (now - mean)).to(BF16),
    ],
    ids=["in place", "copied back", "replaced"],
)
def test_an_average_that_does_not_move(update):
    assert kinds(watched(*with_average(update)))[0] == "lost_updates"


def test_an_average_of_every_seventh_step():
    loop = with_average(lambda mean, now: mean.lerp_(now.to(BF16), 1e-3), every=7)
    assert kinds(watched(*loop, steps=8)) == ["lost_updates"]


@pytest.mark.parametrize(("momentum", "expected"), [(0.1, []), (1e-3, ["lost_updates"])])
def test_running_statistics(momentum, expected):
    norm = nn.BatchNorm1d(16, momentum=momentum).cuda().to(BF16)
    with amp_regress.watch(norm) as watch:
        norm((0.5 * torch.randn(64, 16)).to(BF16))
    assert kinds(watch) == expected


@pytest.mark.parametrize(("terms", "expected"), [(32, []), (1000, ["long_sums"])])
def test_a_sum_is_a_finding_once_it_is_long(terms, expected):
    with amp_regress.watch(nn.Identity()) as watch:
        sum(torch.rand(terms, 16).to(BF16))
    assert kinds(watch) == expected


@pytest.mark.parametrize(("length", "expected"), [(256, []), (2048, ["merged_values"])])
def test_positions_are_a_finding_once_they_merge(length, expected):
    with amp_regress.watch(nn.Identity()) as watch:
        torch.arange(length).to(BF16)
    assert kinds(watch) == expected


@pytest.mark.parametrize("in_loss", [False, True])
def test_a_variance_is_a_finding_unless_it_is_only_logged(in_loss):
    model = perceptron()

    def loss_of(x, y):
        out = model(x)
        with bf16(False), torch.set_grad_enabled(in_loss):
            shifted = out + 8
            variance = (shifted * shifted).mean(0) - shifted.mean(0) * shifted.mean(0)
            spread = variance.abs().mean()
        return functional.cross_entropy(out, y) + (spread if in_loss else 0)

    assert set(kinds(watched(model, stepping(model, loss_of), classes(5)))) == (
        {"cancellation"} if in_loss else set()
    )


caches_without_gradient = pytest.mark.skipif(
    torch.__version__ >= "2.11", reason="autocast keeps the gradient of a cast under no_grad"
)


def cached_without_gradient():
    model = nn.Sequential(nn.LayerNorm(16), perceptron())

    def loss_of(x, y):
        with torch.no_grad():
            model(x)
        return functional.cross_entropy(model(x), y)

    return model, stepping(model, loss_of), classes(5)


def unscaled_by_hand_too():
    model = perceptron().cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        for each in model.parameters():
            each.grad /= scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return model, step, classes(5)


@pytest.mark.parametrize(
    ("build", "cause", "fix"),
    [
        (pure_bf16, "updates_rounded_away", "fp32_weights_with_autocast"),
        (
            lambda: with_average(lambda mean, now: mean.lerp_(now.to(mean.dtype), 1e-3)),
            "updates_rounded_away",
            "fp32_state",
        ),
        pytest.param(
            cached_without_gradient,
            "autocast_cache",
            "no_autocast_cache",
            marks=caches_without_gradient,
        ),
        (lambda: REPORTS["stale_cache"][0](False), "autocast_cache", "no_autocast_cache"),
        (unscaled_by_hand_too, "unscaled_twice", "unscale_once"),
        (lambda: REPORTS["close_distributions"][0](False), "lost_precision", "fp32_lines"),
        (lambda: REPORTS["clamp_below_one"][0](False), "constant_rounded_away", "fp32_lines"),
    ],
)
def test_explain_verifies_a_fix_for_the_first_finding(build, cause, fix):
    answer = amp_regress.explain(*build(), steps=5)
    assert not answer.ok
    assert answer.cause == cause
    assert (answer.fixes[0].remedy or answer.fixes[0].kind) == fix


def test_a_finding_is_in_explain_json_and_can_be_allowed(tmp_path):
    loop = REPORTS["clamp_below_one"][0](False)
    answer = amp_regress.explain(*loop, steps=2, search=False, out=tmp_path)
    (written,) = json.loads((tmp_path / "explain.json").read_text())["findings"]
    for field in ("kind", "module", "op", "file", "line", "text"):
        assert written[field] == getattr(answer.findings[0], field)

    rule = f"lost_constants {Path(written['file']).name}:{written['line']}"
    assert f'"{rule}"' in str(answer)
    allowed = amp_regress.explain(*loop, steps=2, allow=rule)
    assert allowed.ok
    assert "Allowed: lost_constants" in str(allowed)
    assert not amp_regress.explain(*loop, steps=2, search=False, allow="lost_updates").ok


def test_an_overflow_in_a_model_beside_the_one_that_is_trained():
    encoder = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)).cuda().requires_grad_(False)
    encoder[0].weight *= 1e5
    model = perceptron()

    def loss_of(x, y):
        latent = encoder(x)
        return functional.cross_entropy(model(latent), y)

    step = stepping(model, loss_of, dtype=torch.float16)
    answer = amp_regress.explain(model, step, classes(3), steps=3)
    assert (answer.first_fault.model, answer.first_fault.module) == ("encoder", "0")
    assert answer.fixes[0].kind == "fp32_lines"


def test_no_scaler_excuses_an_overflow_after_its_update():
    model = perceptron()
    statistics = torch.full((4,), 1e5)
    after = lambda _: statistics.copy_(statistics.half())  # noqa: E731
    step = stepping(model, classifying(model), after, dtype=torch.float16)
    fault = amp_regress.explain(model, step, classes(2), steps=2, search=False).first_fault
    assert (fault.phase, fault.op) == ("update", "aten::_to_copy")


@pytest.mark.parametrize("name", ["overfit", "adversarial"])
def test_a_loss_near_zero_or_a_noisy_one_has_not_diverged(name):
    loop = SOUND[name](BF16)
    assert amp_regress.explain(*loop, search=False).ok
    assert amp_regress.explain(*loop, search=False, max_divergence=1e-3).outcome == "diverged"


@caches_without_gradient
def test_a_run_that_learns_nothing_has_diverged_from_every_sound_run():
    model, step, batches = cached_without_gradient()
    answer = amp_regress.explain(model, step, batches, steps=20, search=False)
    assert answer.outcome == "diverged"
    assert "6 sound runs allow a gap of" in answer.details()


def test_looking_for_findings_changes_no_weight():
    model, step, batches = pure_bf16(rate=1e-3)
    start = copy.deepcopy(model.state_dict())
    assert watched(model, step, batches).findings
    torch.manual_seed(0)
    again, step, batches = pure_bf16(rate=1e-3)
    for batch in batches:
        step(batch)
    assert not torch.equal(start["0.weight"], model[0].weight)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_found_in_bf16_and_silent_in_fp32(name):
    build, kind = VARIANTS[name]
    assert kinds(watched(*build(BF16)))[0] == kind
    assert not watched(*build(torch.float32)).findings


@pytest.mark.parametrize(("bound", "expected"), [(1, ["lost_gradients"]), (0.1 * 2**16, [])])
def test_clipping_ahead_of_the_unscaling(bound, expected):
    model = perceptron().cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), bound)
        scaler.step(optimizer)
        scaler.update()

    assert kinds(watched(model, step, classes(5))) == expected


def test_other_dropout_masks_are_no_divergence():
    """A GPU draws other masks in bf16 than in fp32."""
    model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.5), nn.Linear(64, 4))
    batches = [(5 * x, y) for x, y in classes(2, rows=4)]
    loop = model, stepping(model, classifying(model)), batches
    assert amp_regress.explain(*loop, steps=2).ok
    assert not amp_regress.explain(*loop, steps=2, search=False, max_divergence=0.03).ok


def norm_of(gradients):
    return sum(each.square().sum().item() for each in gradients) ** 0.5


def replace_gradients(model, scale):
    for each in model.parameters():
        each.grad = each.grad / each.grad.norm().clamp_min(1)


def divide_by(count):
    return lambda model, scale: [each.grad.div_(count) for each in model.parameters()]


def clip_with_item(model, scale):
    gradients = [each.grad for each in model.parameters()]
    torch._foreach_mul_(gradients, min(1, 1 / norm_of(gradients)))


@pytest.mark.parametrize(
    ("change", "is_clipping"),
    [
        (clip_with_item, True),
        (replace_gradients, True),
        (lambda model, scale: nn.utils.clip_grad_norm_(model.parameters(), 1), True),
        (lambda model, scale: nn.utils.clip_grad_value_(model.parameters(), 1), True),
        (lambda model, scale: nn.utils.clip_grad_norm_(model.parameters(), 0.05 * scale), False),
        (lambda model, scale: nn.utils.clip_grad_value_(model.parameters(), 0.01 * scale), False),
        (lambda model, scale: [(each.grad / scale).norm() for each in model.parameters()], False),
        (divide_by(4), False),
        (divide_by(4096), False),
    ],
    ids=["item", "new", "norm", "value", "scaled norm", "scaled value", "log", "ranks", "tokens"],
)
def test_clipping_ahead_of_unscaling_is_a_finding(change, is_clipping):
    model = perceptron().cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = classifying(model)(*batch)
        scaler.scale(loss).backward()
        change(model, scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()

    causes = {each.cause for each in watched(model, step, classes(3)).findings}
    assert causes == ({"changed_while_scaled"} if is_clipping else set())
