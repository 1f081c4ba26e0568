"""`amp_regress check` finds the models and the steps of loops of every shape."""

import pytest
import torch
from scripts import HEAD, TRAINING, line_of

SET_UP = """
model, other = nn.Linear(4, 1).cuda(), nn.Linear(4, 4).cuda()
adam = lambda module: torch.optim.Adam(module.parameters())
x = torch.randn(8, 4, device="cuda")
def train(optimizer, loss):
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""

LOOPS = {
    "accumulation": """
optimizer = adam(model)
for i in range(15):
    model(x).mean().backward()
    if i % 3 == 2: optimizer.step(); optimizer.zero_grad()
""",
    "a GAN": """
d, g = adam(model), adam(other)
for i in range(5):
    train(d, model(x).mean() - model(other(x).detach()).mean())
    train(g, model(other(x)).mean())
""",
    "a critic with more turns": """
d, g = adam(model), adam(other)
for i in range(5):
    train(d, model(other(x).detach()).mean())
    if i % 2: train(g, model(other(x)).mean())
""",
    "an optimiser that is never used": """
optimizer, unused = adam(model), adam(other)
for i in range(5): train(optimizer, nn.MSELoss()(model(x), x[:, :1]))
""",
    "evaluation before, between and after": """
def evaluate():
    with torch.no_grad(): [model(x) for _ in range(7)]
evaluate()
optimizer = adam(model)
for i in range(5): evaluate(); train(optimizer, model(x).mean())
evaluate()
""",
    "a closure": """
optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2)
def closure():
    optimizer.zero_grad(); loss = model(x).pow(2).mean(); loss.backward(); return loss
for i in range(5): optimizer.step(closure)
""",
    "updates by hand": """
for i in range(5):
    model.zero_grad(); model(x).mean().backward()
    for p in model.parameters(): p.data -= 0.1 * p.grad
""",
    "updates by hand beside an idle optimiser": """
optimizer = adam(model)
for i in range(10):
    model(x).mean().backward()
    if i % 2:
        for p in model.parameters(): p.data = p.data - 0.1 * p.grad
        optimizer.zero_grad()
""",
    "bare tensors": """
w = torch.ones(4, requires_grad=True)
for i in range(5):
    (x @ w).mean().backward(); w.data -= 0.1 * w.grad; w.grad = None
""",
    "a scaler written by hand": """
optimizer, scale = adam(model), 2.0**17
for i in range(5):
    optimizer.zero_grad()
    with torch.autocast("cuda"): loss = model(x).float().mean()
    (loss * scale).backward()
    if all(p.grad.isfinite().all() for p in model.parameters()): optimizer.step()
    else: scale /= 2**8
""",
    "inference": "for i in range(5): model(x)",
    "compiled": """
optimizer, fast = adam(model), torch.compile(model)
for i in range(5): train(optimizer, fast(x).mean())
""",
}


@pytest.mark.parametrize("name", LOOPS)
def test_steps_are_counted(project, name):
    project.write("train.py", HEAD + SET_UP + LOOPS[name])
    whole = project.run("train.py", 0)
    assert whole.answer["steps"] == 5
    assert whole.stderr.count("torch.compile compiles") == (name == "compiled")
    assert project.run("--steps 3 train.py", 0).answer["steps"] == 3


def test_an_evaluation_does_not_use_up_the_steps_of_training(project):
    evaluation = "with torch.no_grad(): [net(torch.ones(8)) for _ in range(20)]\n"
    project.write("train.py", TRAINING.replace("optimizer = ", evaluation + "optimizer = "))
    assert project.run("--steps 9 train.py 2000", 1).answer["first_fault"]["step"] == 7


def test_training_is_waited_for_whatever_it_is_called(project):
    project.write("fitting.py", TRAINING)
    evaluation = "with torch.no_grad(): [nn.Linear(8, 1).cuda()(x) for _ in range(9)]\n"
    source = HEAD + "x = torch.ones(8).cuda()\n" + evaluation + "import fitting"
    project.write("train.py", source)
    assert project.run("--steps 8 train.py 2000", 1).answer["first_fault"]["step"] == 7


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_endless_forward_passes_are_ended_and_said(project, has_optimizer):
    source = "adam(model)\n" * has_optimizer + "with torch.no_grad():\n    while True: model(x)"
    project.write("serve.py", HEAD + SET_UP + source)
    answer = project.run("--steps 3 serve.py", 2 * has_optimizer).answer
    assert "--steps ended the script" in (answer["unseen"] or answer["not_checked"][0])
    assert answer["steps"] == 3


def test_lost_updates_by_hand_are_found_beside_an_idle_optimiser(project):
    loop = """
optimizer = adam(model.bfloat16())
for i in range(5):
    optimizer.zero_grad(); model(x.bfloat16()).mean().backward()
    for p in model.parameters(): p.data -= 1e-6 * p.grad
"""
    project.write("train.py", HEAD + SET_UP + loop)
    answer = project.run("train.py", 1).answer
    assert (answer["steps"], answer["findings"][0]["kind"]) == (5, "lost_updates")


def test_a_module_is_named_by_the_outermost_that_holds_it(project):
    project.write(
        "train.py",
        HEAD
        + """
pair = nn.ModuleDict({"encoder": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))}).cuda().half()
critic = torch.compile(nn.Sequential(nn.Linear(4, 4)).cuda().half())
huge = {"pair": pair.encoder[1], "critic": critic._orig_mod[0]}[sys.argv[1]]
nn.init.constant_(huge.weight, 60000)
critic(pair.encoder(100 * torch.ones(4).half()))
""",
    )
    for model, module in (("pair", "encoder.1"), ("critic", "0")):
        fault = project.run(f"train.py {model}", 1).answer["first_fault"]
        assert (fault["model"], fault["module"]) == (model, module)


def test_a_loop_that_gives_up_at_a_nan_is_not_healthy(project):
    guard = "    if not loss.isfinite(): continue\n    scaler.scale"
    project.write("train.py", TRAINING.replace("    scaler.scale", guard))
    assert project.run("train.py 2000", 1).answer["first_fault"]["module"] == "square"


def test_allow_shows_the_next_fault(project):
    source = (
        HEAD
        + """\
model = nn.Linear(4, 4).cuda().half()
x = model(torch.ones(4).half()) + 300
x = torch.tanh(x**3)
if sys.argv[1:]: torch.sigmoid(x * 300 * 300)
"""
    )
    project.write("train.py", source)
    assert project.run("train.py", 1).answer["first_fault"]["line"] == line_of(source, "x**3")
    assert project.run("--allow pow train.py 1", 1).answer["first_fault"]["op"] == "aten::mul"
    project.write("pyproject.toml", '\ufeff[tool.amp_regress]\r\nallow = ["train.py:6"]\r\n')
    result = project.run("train.py", 0)
    assert result.answer["allowed"]["op"] == "aten::pow"
    assert "Allowed: overflow" in result.stderr


@pytest.mark.parametrize("source_of_batches", ["DataLoader", "tensor"])
def test_a_recording_replays_in_the_same_script(project, source_of_batches):
    source = TRAINING
    if source_of_batches == "tensor":
        source = source.replace("torch.utils.data.DataLoader(data, batch_size=None)", "data")
    project.write("train.py", source)
    recorded = project.run("--emulate t4 --record saved train.py 2000", 1)
    assert "--recording saved/step_7" in recorded.stderr

    # The script's own data is sound now, so only the recording can bring the fault.
    replayed = project.run("--recording saved/step_7 train.py 1", 1)
    for key in ("step", "module", "line", "inputs", "result"):
        assert replayed.answer["first_fault"][key] == recorded.answer["first_fault"][key]
    assert (replayed.answer["reproduced"], replayed.answer["steps"]) == (True, 1)
    assert "T4" in replayed.answer["gpu"]

    project.write("train.py", source.replace("torch.float16", "torch.bfloat16"))
    assert project.run("--recording saved train.py 1", 0).answer["reproduced"] is False
    project.write("train.py", source.replace("head", "tail"))
    assert "does not match" in project.run("--recording saved/step_7 train.py 1", 2).stderr


def test_a_sweep_does_not_pile_up_its_models(project):
    project.write(
        "train.py",
        HEAD
        + """
import gc, weakref
weights = []
for fold in range(4):
    model = nn.Linear(4, 1).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    weights.append(weakref.ref(model.weight))
    for i in range(3):
        optimizer.zero_grad(); model(torch.ones(4)).sum().backward(); optimizer.step()
gc.collect()
print([each() is None for each in weights[:2]])
""",
    )
    result = project.run("train.py", 0)
    assert (result.stdout, result.answer["steps"]) == ("[True, True]\n", 12)


SOUND = (
    HEAD
    + """
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)).cuda()
x = torch.randn(8, 8, device="cuda")
{before}
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-2), torch.amp.GradScaler()
for step in range(12):
    optimizer.zero_grad()
    with torch.autocast("cuda", dtype=torch.float16):
        loss = (model(x) - 2).pow(2).mean()
    {penalty}
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
{after}
"""
)


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(
            {"before": "model = torch.jit.script(model)"},
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
            ),
        ),
        {"before": "torch.func.vmap(torch.func.jacrev(model))(x)"},
        {"before": "torch.export.export(model, (x,)).run_decompositions()"},
        {"after": "precision = (x > 9).sum() / (x > 9).sum()"},
        {
            "penalty": "(slope,) = torch.autograd.grad(scaler.scale(loss), model[0].weight, "
            "create_graph=True); loss = loss + (slope / scaler.get_scale()).norm()"
        },
    ],
    ids=["torchscript", "vmap", "export", "undefined metric", "gradient penalty"],
)
def test_sound_code_around_the_loop_is_healthy(project, parts):
    project.write("train.py", SOUND.format_map({"before": "", "penalty": "", "after": ""} | parts))
    assert project.run("train.py", 0).answer["steps"] == 12


def test_a_step_of_many_module_calls_does_not_report_after_each(project):
    """Each report examines the step so far, so their cost would grow with its square."""
    loop = """
from unittest import mock
from amp_regress._script.mailbox import Mailbox
optimizer = adam(other)
with mock.patch.object(Mailbox, "post", autospec=True, side_effect=Mailbox.post) as post:
    for i in range(500): x = other(x).tanh()
train(optimizer, x.mean())
print(sum(call.args[1] == "reports" for call in post.call_args_list))
"""
    project.write("train.py", HEAD + SET_UP + loop)
    assert 0 < int(project.run("train.py", 0).stdout) < 50


@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_weights_that_are_moved_and_then_frozen_need_no_gradient(project, stored):
    """As with `get_peft_model(model.cuda())`. The move is a cast under no_grad."""
    project.write(
        "train.py",
        HEAD
        + f"""\
base = nn.Linear(8, 8, bias=False)
# No op has made this memory, as with a file of safetensors.
values = torch.frombuffer(bytearray(b"\\x3e" * 256), dtype=torch.{stored}, count=64)
base.weight = nn.Parameter(values.view(8, 8))
base.to("cuda", torch.bfloat16).requires_grad_(False)
head = nn.Linear(8, 1).cuda()
optimizer = torch.optim.SGD(head.parameters(), 1e-2)
for step in range(3):
    optimizer.zero_grad()
    head(base(torch.randn(4, 8).cuda().bfloat16()).float()).pow(2).mean().backward()
    optimizer.step()
""",
    )
    project.run("train.py", 0)
