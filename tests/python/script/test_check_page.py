"""The report.html of a check, in headless Chromium."""

import pytest
from report import browser
from scripts import HEAD, TRAINING, line_of

HOSTILE = "</script><img src=x onerror=alert(1)>{{data}}"

# Block 11 subtracts two large numbers in bf16, and all the others are sound.
DEEP = (
    HEAD
    + f"""\
class Block(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.linear, self.offset = nn.Linear(16, 16), offset
    def forward(self, x):
        return x + (self.linear(x) + self.offset - self.offset).float() / 4  # {HOSTILE}
blocks = nn.Sequential(*(Block(1000.0 * (number == 11)) for number in range(16)))
net = nn.Sequential()
net.add_module("blocks", blocks)
net.add_module({HOSTILE!r}, nn.Linear(16, 1))
optimizer = torch.optim.SGD(net.cuda().parameters(), 1e-2)
for step in range(6):
    optimizer.zero_grad()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = net(torch.randn(32, 16).cuda()).float().pow(2).mean()
    loss.backward()
    optimizer.step()
"""
)

LATE = (
    HEAD
    + """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.zero, self.late, self.last = (nn.Linear(8, 8, False) for _ in range(4))
        nn.init.zeros_(self.zero.weight)
    def forward(self, x):
        x = self.first(x)
        x = x + self.zero(x)
        return self.last(self.late(x) if step else x)
net = Net().cuda()
optimizer = torch.optim.SGD(net.parameters(), 1e-2)
for step in range(3):
    optimizer.zero_grad()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = net(torch.randn(32, 8).cuda()).float().pow(2).mean()
    loss.backward()
    optimizer.step()
"""
)


@pytest.fixture
def page_of(driver):
    pages = []

    def visit(result, name="report.html"):
        pages.append(page := browser.Page(driver, result.out / name))
        page.visit()
        return page

    yield visit
    for page in pages:
        page.assert_quiet()


def assert_fits(page):
    for width in (1400, 800, 360):
        page.visit(width=width)
        edges = page.each("main *:not(svg *)", "node.getBoundingClientRect().right")
        assert max(edges) <= width
        assert not any(page.each("html, pre, td, th", "node.scrollWidth > node.clientWidth + 1"))


def test_a_fault_with_its_source_and_its_fix(project, page_of):
    project.write("train <b>.py", TRAINING)
    page = page_of(result := project.run("--explain --emulate t4 'train <b>.py' 2000", 1))
    line = line_of(TRAINING, "x * x")
    assert page.one("h1").text == "The loss is not finite"
    assert page.one(".what-ran").text.endswith("in fp16 on an emulated Tesla T4")
    assert page.one("h3").text == f"train <b>.py:{line}: a result overflows fp16"
    assert page.each("mark", "node.dataset.gutter") == [str(line)]
    assert page.one("mark").text.strip() == "return (x * x).clamp_min(1).log()"
    assert "class Square" in page.one("pre").text

    assert page.each("pre.patch")[0] == result.answer["fixes"][0]["patch"]
    added = [x for x in result.answer["fixes"][0]["patch"].splitlines(True)[2:] if x[0] == "+"]
    assert page.each("ins")[: len(added)] == added != []
    assert page.each("#steps figure:first-of-type .curve.fixed") != []

    assert page.each("tr.marked th") == ["net.square"]
    assert page.each("tr.marked td")[2].startswith("-6.")  # x * x is 68 times too large.
    assert page.each("#steps figcaption b")[0] == "Loss"
    assert "first fault: step 7" in page.one("#steps .legend").text
    assert page.one("#steps output").text.startswith("7")
    assert_fits(page)


def test_the_depth_plot_shows_where_the_error_enters(project, page_of):
    project.write("train.py", DEEP)
    page = page_of(project.run("train.py", 1))
    assert page.one("#depth p code").text == "net.blocks.11"
    assert page.each("#depth figure svg", "node.ariaLabel") == [
        "Error against fp32 by module",
        "Headroom, in bits below overflow by module",
    ]
    assert page.one("#depth output").text == "net.blocks.11"
    page.one("#module").send_keys(browser.webdriver.Keys.LEFT)
    assert page.one("#depth output").text == "net.blocks.11.linear"

    # bf16 has no loss scale to plot.
    assert page.each("#steps figure svg", "node.ariaLabel") == [
        "Loss by step",
        "Gradient norm by step",
    ]

    page.one("#depth summary").click()
    page.driver.execute_async_script("setTimeout(arguments[0], 0)")
    assert f"net.{HOSTILE}" in page.each("tbody th")
    assert HOSTILE in page.one("mark").text
    assert page.each("img") == []
    assert_fits(page)


def test_a_sound_run_is_drawn_beside_fp32s(project, page_of):
    project.write("train.py", TRAINING)
    page = page_of(project.run("--explain --steps 4 train.py 1", 0))
    assert page.one("header.is-good h1").text == "Healthy"
    assert page.each("#steps .legend li") == ["this run", "fp32"]
    ours, theirs = (float(x.split()[-1]) for x in page.each("#steps .readout > span")[:2])
    assert 0 < abs(ours - theirs) < 0.01


def test_a_run_that_was_not_seen_has_no_plot(project, page_of):
    project.write("train.py", "print('nothing')")
    page = page_of(project.run("train.py", 2))
    assert page.one("header.is-open h1").text == "There was nothing to check"
    assert page.one(".what-ran").text == "no model and no matrix product was run"
    assert page.each("#figures section") == []


def test_a_diff_has_both_runs_and_marks_the_first_difference(project, page_of):
    """The file has changed since run A, so the page may only show A's line as it was traced."""
    project.write("train.py", TRAINING)
    project.run("--golden golden --accept train.py 1", 0)
    changed = TRAINING.replace("(x * x)", "(x * x * (1 + (step >= 3)))")
    project.write("train.py", changed)
    page = page_of(project.run("--golden golden train.py 1", 1), "diff.html")
    assert page.one("header.is-bad h1").text.startswith("Different: the runs part")
    assert page.each(".what-ran li") == ["A is golden", "B is this run"]
    assert page.each("mark")[-1].strip() == "return (x * x * (1 + (step >= 3))).clamp_min(1).log()"
    assert "class Square" in page.each("pre")[-1]
    assert all("step >= 3" not in text for text in page.each("pre")[:-1])
    assert page.each("#steps .legend li") == ["A", "B", "first difference: step 3"]
    assert len(page.each("#steps figure .curve")) == 4
    assert_fits(page)


def test_modules_that_start_at_zero_or_late_keep_their_place_in_depth(project, page_of):
    project.write("train.py", LATE)
    page = page_of(project.run("train.py", 0))
    layers = [name for name in page.each("tbody th") if name.startswith("net.")]
    assert layers == ["net.first", "net.zero", "net.late", "net.last"]


def test_source_that_comes_again_is_cut_to_its_marked_line(project, page_of):
    project.write("train.py", TRAINING.replace("(x * x)", "(x * x * float(sys.argv[2]))"))
    project.run("--steps 2 --golden golden --accept train.py 1 1", 0)
    page = page_of(project.run("--steps 2 --golden golden train.py 1 2", 1), "diff.html")
    first, second = page.each("pre")
    assert "class Square" in first
    assert second == page.each("mark")[0]


def test_a_diff_shows_in_which_module_the_runs_part(project, page_of):
    project.write("train.py", TRAINING.replace("(x * x)", "(x * x * float(sys.argv[2]))"))
    project.run("--steps 2 --golden golden --accept train.py 1 1", 0)
    page = page_of(project.run("--steps 2 --golden golden train.py 1 9", 1), "diff.html")
    assert page.one("#depth p").text.startswith("Errors are against A in step 0,")
    assert page.each("#depth tbody th")[:3] == ["stem", "square", "head"]
    assert page.each("tr.marked th") == ["square"]
    stem, square = page.each("#depth tbody td:first-of-type")[:2]
    assert stem == "0%"
    assert float(square.removesuffix("%")) > 10
    assert_fits(page)
