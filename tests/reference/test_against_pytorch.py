"""The C++ scaler, optimisers and EfficientNet against PyTorch's and torchvision's own."""

import subprocess

import pytest
import torch
import torchvision
from safetensors.torch import load_file


@pytest.fixture(scope="module")
def recorded(build, tmp_path_factory):
    def record(subject):
        file = tmp_path_factory.mktemp("cases") / f"{subject}.safetensors"
        subprocess.run([build / "bin/record_cases", subject, file], check=True)
        return load_file(file)

    return record


def part(tensors, prefix):
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


@pytest.mark.parametrize("number", range(4))
def test_scaler_follows_grad_scaler_on_random_overflows(recorded, number):
    case = part(recorded("scaler"), f"{number}.")
    first = {name: value.item() for name, value in part(case, "first.").items()}
    scaler = torch.amp.GradScaler("cpu")
    assert first.keys() == scaler.state_dict().keys()
    scaler.load_state_dict(first)
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    taken = []
    optimizer.register_step_post_hook(lambda *_: taken.append(True))

    for gradient, unscaled, ours in zip(
        case["gradients"], case["unscaled"], case["history"], strict=True
    ):
        scaler.scale(torch.ones(()))
        weight.grad = gradient.clone()
        taken.clear()
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(unscaled, weight.grad, rtol=0, atol=0, equal_nan=True)
        assert ours.tolist() == [
            not taken,
            scaler.get_scale(),
            scaler.state_dict()["_growth_tracker"],
        ]
    assert case["history"][:, 0].any()


def test_the_scale_stops_short_of_infinity(recorded):
    assert recorded("scaler")["2.history"][:, 1].max() == 2.0**127


OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.1}),
    "sgd_momentum": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    "adam": (torch.optim.Adam, {"lr": 0.01}),
    "adam_decay": (torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
    "radam": (torch.optim.RAdam, {"lr": 0.01}),
    "radam_decay": (torch.optim.RAdam, {"lr": 0.01, "betas": (0.9, 0.9), "weight_decay": 0.1}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_follows_torch_optim(recorded, name):
    cases = recorded("optimizers")
    kind, options = OPTIMIZERS[name]
    weight = cases["start"].clone().requires_grad_()
    optimizer = kind([weight], **options)
    for gradient, ours in zip(cases["gradients"], cases[name], strict=True):
        weight.grad = gradient.clone()
        optimizer.step()
        torch.testing.assert_close(ours, weight.detach(), rtol=1e-6, atol=1e-6)


def test_efficientnet_is_torchvisions(recorded):
    case = recorded("efficientnet")
    weights = part(case, "before.")
    model = torchvision.models.efficientnet_b0(dropout=0, stochastic_depth_prob=0).double()
    model.load_state_dict(weights, strict=True)
    assert len(weights) == 360
    assert sum(name.endswith("running_var") for name in weights) == 49
    assert sum(gradient.numel() for gradient in part(case, "grad.").values()) == 5_288_548

    logits = model(case["images"])
    logits.square().mean().backward()
    torch.testing.assert_close(case["logits"], logits.detach())
    torch.testing.assert_close(
        part(case, "grad."), {name: p.grad for name, p in model.named_parameters()}
    )
    evaluated = model.eval()(case["images"]).detach()
    torch.testing.assert_close(case["evaluation_logits"], evaluated, rtol=1e-7, atol=0)
