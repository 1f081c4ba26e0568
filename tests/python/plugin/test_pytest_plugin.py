import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from junitparser import JUnitXml

import amp_regress

pytest_plugins = ["pytester"]

PLUGIN = ("-p", "amp_regress.pytest_plugin")
HEADER = """
import pytest, torch
from loops import *
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest in this process on a test file, and returns its output and its cells."""
    assert amp_regress.Gate
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), prepend=os.pathsep)

    def run(source, *options):
        pytester.makepyfile(test_it=HEADER + textwrap.dedent(source))
        result = pytester.runpytest_inprocess(*PLUGIN, "--amp-out=out", *options)
        cells = json.loads((pytester.path / "out/results.json").read_text())["cells"]
        return result, {cell["id"].removeprefix("test_it_test_"): cell for cell in cells}

    return run


def statuses(cells):
    return {name: cell["status"] for name, cell in cells.items()}


MATRIX = """
    @pytest.mark.amp(gpus=["gtx1660", "a100"], precisions=["fp16", "tf32"])
    def test_sums(amp):
        loop = training(Cancelling())
        # On any card, fp16 also rounds inputs near 1000 coarsely. Here only the overflow counts.
        amp.check(loop.model, loop.step, labelled(), min_headroom=0, allow="rounding_error")
"""
MATRIX_STATUSES = {
    "sums/emu_a100/fp16/none/dynamic": "pass",
    "sums/emu_a100/tf32/none/dynamic": "pass",
    "sums/emu_gtx1660/fp16/none/dynamic": "fail",
    "sums/emu_gtx1660/tf32/none/off": "skip",
}


def test_crosses_gpus_and_precisions_and_explains_the_failure(run, pytester):
    result, cells = run(MATRIX)
    result.assert_outcomes(passed=2, failed=1, skipped=1)
    assert statuses(cells) == MATRIX_STATUSES
    result.stdout.fnmatch_lines(
        ["The loss is not finite *", "*Keep conv in fp32*", "FAIL *got nonfinite_loss*"]
    )
    assert JUnitXml.fromfile(str(pytester.path / "out/junit.xml")).failures == 1
    assert "Where: " not in result.stdout.str()


def test_verbose_shows_the_tensors_of_the_op_at_fault(run):
    options = ("--amp-gpus=gtx1660", "--amp-precisions=fp16", "--amp-explain=cause")
    run(MATRIX, "-v", *options)[0].stdout.fnmatch_lines(["Where: step 0, *", "  weight * fp16 *"])


def test_xdist_gives_the_same_results(run, pytester, monkeypatch):
    # Workers get the path as it was when xdist was imported, which may be before conftest.py.
    monkeypatch.setattr("xdist.plugin._sys_path", list(sys.path))
    alone = run(MATRIX)[1]
    (pytester.path / "out/results.json").unlink()
    result, cells = run(MATRIX, "-p", "xdist.plugin", "-n", "2")
    result.assert_outcomes(passed=2, failed=1, skipped=1)
    assert statuses(cells) == MATRIX_STATUSES
    passed = "sums/emu_a100/fp16/none/dynamic"
    assert cells[passed]["digest"] == alone[passed]["digest"]


def test_the_command_merges_its_folders(run, pytester):
    run(MATRIX, "--amp-explain=off", "-k", "a100")
    (pytester.path / "out").rename("first")
    run(MATRIX, "--amp-explain=off", "-k", "gtx1660")
    command = Path(os.environ["AMP_REGRESS_BUILD"], "bin/amp_regress")
    assert pytester.run(command, "report", "first").ret == 0
    assert pytester.run(command, "report", "first", "out", "--out", "both").ret == 1
    cells = json.loads((pytester.path / "both/results.json").read_text())["cells"]
    merged = {cell["id"].removeprefix("test_it_test_"): cell for cell in cells}
    assert statuses(merged) == MATRIX_STATUSES


def test_each_check_fails_alone(run):
    result, cells = run("""
        class Tiny(nn.Module):
            def __init__(self):
                super().__init__()
                self.main, self.side = mlp(), nn.Linear(8, 4)
            def forward(self, x):
                side = self.side(x).float()
                return self.main(x) + side.detach() + 0.01 * (side - side.detach())

        def test_headroom(amp):
            loop = training(Squaring(gain=70))
            amp.check(loop.model, loop.step, labelled(), min_headroom=4)

        def test_gradients(amp):
            model = Tiny().cuda()
            optimizer = torch.optim.Adam(model.parameters(), 1e-4)
            def step(x, y):
                optimizer.zero_grad()
                with torch.autocast("cuda"):
                    loss = 1e-4 * functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                return loss
            amp.check(model, step, labelled())

        def test_swallowed(amp):
            loop = training(nn.Sequential(mlp(), Saturating()))
            amp.check(loop.model, loop.step, labelled())

        class Saturating(nn.Module):
            def forward(self, x):
                return x + torch.tanh(x.detach() * 1e6)

        def test_broken(amp):
            raise KeyError("no such dataset")
    """)
    result.assert_outcomes(failed=4)
    reasons = {name.partition("/")[0]: cell["reason"] for name, cell in cells.items()}
    assert "under min_headroom=4" in reasons["headroom"]
    assert "the gradients of 1 of 3 modules" in reasons["gradients"]
    assert reasons["gradients"].endswith("side")
    assert "a fault that the loss does not show" in reasons["swallowed"]
    assert "no such dataset" in reasons["broken"]


def test_a_model_that_magnifies_rounding_gets_a_wider_bound(run):
    _, cells = run("""
        @pytest.mark.amp(precisions=["bf16"])
        @pytest.mark.parametrize("bound", ["auto", 0.4], ids=["measured", "fixed"])
        def test_deep(amp, bound):
            block = lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())
            loop = training(nn.Sequential(*[block() for _ in range(24)]))
            amp.check(loop.model, loop.step, labelled(), steps=1, max_gradient_error=bound)
    """)
    assert statuses(cells) == {
        "deep_fixed/emu_a100/bf16/none/dynamic": "fail",
        "deep_measured/emu_a100/bf16/none/dynamic": "pass",
    }


def test_save_and_load_must_bring_back_every_part(run):
    result, cells = run("""
        @pytest.mark.parametrize("forgotten", ["nothing", "optimizer", "scaler", "random"])
        def test_resume(amp, forgotten):
            loop = training(nn.Sequential(nn.Dropout(0.1), mlp()))
            parts = {"model", "optimizer", "scaler"} - {forgotten}
            def save(path):
                state = {part: getattr(loop, part).state_dict() for part in parts}
                torch.save({**state, "random": torch.cuda.get_rng_state()}, path)
            def load(path):
                state = torch.load(path)
                for part in parts:
                    getattr(loop, part).load_state_dict(state[part])
                if forgotten != "random":
                    torch.cuda.set_rng_state(state["random"])
            amp.check(loop.model, loop.step, labelled(), save=save, load=load)
    """)
    result.assert_outcomes(passed=1, failed=3)
    cells = {name.partition("/")[0]: cell for name, cell in cells.items()}
    assert cells["resume_nothing"]["resume"] == "exact"
    lost = {"optimizer": "the optimiser", "scaler": "the GradScaler", "random": "the random state"}
    for forgotten, name in lost.items():
        assert cells[f"resume_{forgotten}"]["resume"] == "mismatch"
        assert f"did not bring back: {name}\n" in cells[f"resume_{forgotten}"]["reason"]


def test_goldens_change_only_by_accept(run, pytester):
    source = """
        def test_golden(amp):
            loop = training(mlp())
            amp.check(loop.model, loop.step, labelled(size={}), golden=True, steps=8)
    """
    cell = "golden/emu_a100/fp16/none/dynamic"
    file = pytester.path / "golden/test_it_test_golden/emu_a100.fp16.none.dynamic.json"

    def golden(size, *options):
        return run(source.format(size), *options)[1][cell]

    missing = golden(1)
    assert (missing["status"], missing["golden"], file.exists()) == ("fail", "missing", False)
    assert "--amp-accept" in missing["reason"]
    assert "golden new" in golden(1, "--amp-accept")["notes"]
    accepted = file.read_text()
    assert golden(1)["golden"] == "exact"
    assert golden(1.01)["golden"] == "mismatch"
    assert golden(1e6, "--amp-accept", "--amp-explain=off")["status"] == "fail"
    assert "golden unchanged" in golden(1, "--amp-accept")["notes"]
    assert file.read_text() == accepted
    file.write_text(accepted[:100])
    assert file.name in golden(1)["reason"]
    assert "golden changed" in golden(1, "--amp-accept")["notes"]


def test_precisions_reach_loops_that_were_not_written_for_them(run):
    result, cells = run(
        """
        pytestmark = pytest.mark.amp(precisions=["fp16", "bf16"])

        def test_plain(amp):
            model = Squaring().cuda()
            optimizer = torch.optim.Adam(model.parameters())
            def step(x, y):
                optimizer.zero_grad()
                functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            amp.check(model, step, labelled())

        def test_off(amp):
            loop = training(Squaring(), dtype=None, scaled=False)
            amp.check(loop.model, loop.step, labelled())

        def test_setting(amp):
            loop = training(mlp(), amp.dtype, scaled=amp.dtype == torch.float16)
            assert amp.check(loop.model, loop.step, labelled()).gradient_errors[0].error > 0
    """,
        "--amp-explain=off",
    )
    assert statuses(cells) == {
        "plain/emu_a100/fp16/none/dynamic": "fail",
        "plain/emu_a100/bf16/none/off": "pass",
        "off/emu_a100/fp32/none/off": "pass",
        "off_2/emu_a100/fp32/none/off": "pass",
        "setting/emu_a100/fp16/none/dynamic": "pass",
        "setting/emu_a100/bf16/none/off": "pass",
    }
    result.stdout.fnmatch_lines(["*step function switches autocast off, so fp16 ran as fp32*"])


def test_gpus_by_name(run):
    source = """
        @pytest.mark.amp(gpus=["cuda"])
        def test_name(amp):
            assert "T4" in torch.cuda.get_device_name()
    """
    run(source, "--amp-gpus=T4,emu_t4")[0].assert_outcomes(passed=1)
    run(source.replace("(amp)", "()"))[0].stdout.fnmatch_lines(["*needs the amp fixture"])
    run(source, "--amp-gpus=t5")[0].stdout.fnmatch_lines(["*gpus must be some of *t4*, not 't5'"])
    if not torch.cuda.is_available():
        run(source)[0].assert_outcomes(skipped=1)
        run(source, "--amp-gpus=cuda")[0].assert_outcomes(errors=1)


def test_a_bad_output_folder_stops_the_run_at_once(pytester):
    (pytester.path / "taken").touch()
    with pytest.raises(pytest.UsageError, match="--amp-out taken: File exists"):
        pytester.parseconfigure(*PLUGIN, "--amp-out=taken")


def test_other_projects_do_not_notice_the_plugin(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.parametrize('amp', [True, False])\n"
        "def test_own_parameter(amp):\n"
        "    assert isinstance(amp, bool) and 'torch' not in sys.modules\n"
    )
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", *PLUGIN]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "2 passed" in output
    assert "amp_regress" not in output


CHECK = """
    def check(amp, size=1.0, **more):
        loop = training(mlp(), init_scale=256)
        amp.check(loop.model, loop.step, labelled(size=size), steps=1, **more)
"""


def test_the_reports_are_red_wherever_pytest_is(run, pytester):
    pytester.makepyfile(test_broken="import missing_module")
    result, cells = run(
        CHECK
        + """
    @pytest.fixture(scope="module")
    def data():
        raise OSError("no data")

    @pytest.fixture
    def untidy():
        yield
        raise OSError("no tidying")

    def test_early(amp, data): ...

    def test_late(amp, untidy):
        check(amp)

    def test_bytes(amp):
        raise ValueError(b"caf\\xe9".decode(errors="surrogateescape"))

    @pytest.mark.xfail(strict=True)
    def test_mended(amp):
        check(amp)
    """,
        "--continue-on-collection-errors",
    )
    result.assert_outcomes(passed=1, failed=2, errors=3)
    reasons = "\n".join(cell["reason"] for cell in cells.values() if cell["status"] == "fail")
    for cause in "missing_module", "no data", "no tidying", "caf\\udce9", "XPASS(strict)":
        assert cause in reasons
    assert "ValueError: caf\\udce9" in result.stdout.str()


def test_a_failure_that_the_test_expects_is_not_red(run):
    result, cells = run(
        CHECK
        + """
    @pytest.mark.xfail
    def test_marked(amp):
        check(amp, 1e6)

    def test_caught(amp):
        with pytest.raises(AssertionError):
            check(amp, 1e6)
    """,
        "--amp-explain=off",
    )
    result.assert_outcomes(passed=1, xfailed=1)
    assert list(statuses(cells).values()) == ["skip", "skip"]


def test_a_run_takes_away_the_last_ones_reports_as_it_begins(run):
    run("def test_first(): ...")
    source = "import os\ndef test_second(): assert not os.path.exists('out/results.json')"
    run(source)[0].assert_outcomes(passed=1)


def test_the_marker_works_on_one_parameter(run):
    result, cells = run(
        CHECK
        + """
    @pytest.mark.parametrize("kind", [
        "plain",
        pytest.param("old", marks=pytest.mark.amp(gpus=["t4", "v100"])),
        pytest.param("wide", marks=pytest.mark.amp(precisions=["bf16"])),
    ])
    def test_it(amp, kind):
        check(amp)
    """,
        "-v",
    )
    assert set(cells) == {
        "it_plain/emu_a100/fp16/none/dynamic",
        "it_old/emu_t4/fp16/none/dynamic",
        "it_old/emu_v100/fp16/none/dynamic",
        "it_wide/emu_a100/bf16/none/dynamic",
    }
    plain = "plain" if hasattr(pytest, "HIDDEN_PARAM") else "-plain"  # From pytest 8.4 on.
    result.stdout.fnmatch_lines([f"*test_it[[]{plain}[]] PASSED*", "*test_it[[]t4-old[]] PASSED*"])


def test_no_two_tests_of_a_file_share_a_golden_whichever_are_selected(run):
    source = (
        CHECK
        + """
    def test_b(amp):
        check(amp, 1, golden=True)
        check(amp, 2, golden=True)

    def test_b_2(amp):
        check(amp, 3, golden=True)

    def test_B(amp):
        check(amp, 4, golden=True)
    """
    )
    for name in "b", "b_2", "B":
        run(source, "--amp-accept", f"test_it.py::test_{name}")
    result, cells = run(source)
    result.assert_outcomes(passed=3)
    assert [cell["golden"] for cell in cells.values()] == ["exact"] * 4
    assert {"b", "b_2"} < {name.partition("/")[0] for name in cells}


def test_files_of_one_name_that_share_a_golden_are_told_so(run, pytester):
    source = CHECK + "\n    def test_b(amp):\n        check(amp, {}, golden=True)\n"
    (pytester.mkdir("more") / "test_it.py").write_text(HEADER + textwrap.dedent(source.format(2)))
    result, _ = run(source.format(1), "--amp-accept", "--amp-golden=g", "--import-mode=importlib")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*more/test_it.py test_b and test_it.py test_b share a golden*"])


def test_fp8_is_a_precision_that_older_cards_skip(run):
    result, cells = run("""
        import fp8_loops

        @pytest.mark.amp(gpus=["a100", "h100"], precisions=["fp8"])
        @pytest.mark.parametrize("recipe", [None, "tensorwise", "rowwise"])
        def test_mlp(amp, recipe):
            model = fp8_loops.mlp(layer=torch.nn.Linear).cuda()
            loop = fp8_loops.training(fp8_loops.with_torchao(model, recipe) if recipe else model)
            errors = amp.check(loop.model, loop.step, fp8_loops.labelled()).gradient_errors
            assert errors[0].error > 0.02  # bf16 stays below that.

        @pytest.mark.amp(gpus=["h100"], precisions=["fp8"])
        def test_unfit(amp):
            model = torch.nn.Sequential(torch.nn.Linear(32, 17)).cuda()
            amp.check(model, fp8_loops.training(model).step, fp8_loops.labelled())
    """)
    outcomes = [(name.split("/", 1)[1], cell["status"]) for name, cell in cells.items()]
    assert sorted(outcomes) == [
        *[("emu_a100/fp8/none/off", "skip")] * 3,
        ("emu_h100/fp8/none/off", "fail"),
        *[("emu_h100/fp8/none/off", "pass")] * 3,
    ]
    assert "ValueError: this model has no layer to run in fp8" in result.stdout.str()
