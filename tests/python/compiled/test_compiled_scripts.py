"""Verdicts on whole scripts that compile."""

from scripts import HEAD, line_of

NORMALISED = (
    HEAD
    + """
class Norm(nn.Module):
    def forward(self, x):
        squares = x * x
        if sys.argv[1] == "breaks": print(end="")
        return x * squares.float().mean(-1, keepdim=True).rsqrt()
net = torch.compile(nn.Sequential(Norm(), nn.Linear(8, 1)).cuda())
optimizer = torch.optim.SGD(net.parameters(), 1e-3)
for _ in range(3):
    net((300 * torch.randn(4, 8, device="cuda")).half()).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
"""
)

COMPENSATED = (
    HEAD
    + """
@torch.compile
def add_with_remainder(weight, remainder, update):
    wanted = remainder + update
    moved = weight + wanted
    remainder.copy_(wanted - (moved - weight))
    weight.copy_(moved)
class Compensated(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            remainder = self.state[p].setdefault("remainder", torch.zeros_like(p))
            add_with_remainder(p, remainder, -3e-3 * p.grad.sign())
net = nn.Linear(32, 32, bias=False).to("cuda", torch.bfloat16)
nn.init.uniform_(net.weight, 1, 2)
optimizer = Compensated(net.parameters(), {})
for _ in range(12):
    net(torch.ones(4, 32, device="cuda").bfloat16()).float().square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
"""
)


def test_an_overflow_that_fusion_removes_is_no_fault_until_the_graph_breaks(project):
    project.write("train.py", NORMALISED)
    [note] = project.run("train.py whole", 0).answer["not_checked"]
    assert note.startswith("torch.compile compiles Sequential.")
    fault = project.run("train.py breaks", 1).answer["first_fault"]
    assert (fault["module"], fault["line"]) == ("0", line_of(NORMALISED, "squares = x * x"))


def test_a_compensated_sum_that_fusion_undoes_gets_the_switch_for_a_fix(project):
    project.write("train.py", COMPENSATED)
    answer = project.run("--explain train.py", 1).answer
    finding = answer["findings"][0]
    assert finding["kind"] == "lost_updates"
    assert finding["line"] == line_of(COMPENSATED, "weight.copy_(moved)")
    assert answer["cause"] == "compiled_code"
    assert "emulate_precision_casts = True" in answer["fixes"][0]["patch"]
