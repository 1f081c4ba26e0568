"""report.html in headless Chromium."""

import json
import shutil

import pytest
from program.runner import SMALL
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from report import browser
from report.folders import HOSTILE, editing

REPRODUCED = "double_loss_scaling/emu_v100/fp16/none/double"
CURED = "small/emu_a100/fp16/none/off"
FLAKY = "small/cuda_h100/fp16/none/off"


@pytest.fixture
def page(driver, night, tmp_path):
    """The page alone in a folder. It may not log an error or fetch anything."""
    page = browser.Page(driver, tmp_path / "alone.html")
    shutil.copy(night.folder / "after/report.html", page.file)
    page.visit()
    yield page
    page.assert_quiet()


def test_states_and_kinds_of_gpu_differ_by_more_than_colour(page, night):
    assert sorted(page.cells()) == sorted(night.cells("after"))
    texts = dict(zip(page.cells(), page.each("[data-cell]"), strict=True))
    assert texts["small/cuda_h100/fp16/none/static"] == "✓healthy"
    assert texts[REPRODUCED] == "◆nonfinite loss"
    assert texts[SMALL] == "✕regression"
    assert texts[CURED] == "▲not reproduced"
    assert texts["double_loss_scaling/emu_v100/tf32/none/off"] == "\N{EN DASH}skipped"
    assert page.each("thead .kind", "[node.textContent, node.colSpan]") == [
        ["real", 2],
        ["emulated", 2],
    ]
    assert page.each("thead .device.real") == ["cuda_h100", "cuda_t4no results"]
    assert page.each("#overview h2") == ["Since the baseline", "1 problem", "3 failed cells"]
    assert page.one("#verdict").text == "✕ failed"


def test_a_cell_opens_to_its_numbers_against_golden_and_control(page, night):
    page.one(f"[data-cell='{SMALL}']").click()
    assert page.each("figcaption b", "node.firstChild.data") == [
        "Loss",
        "Gradient norm",
        "Loss scale",
    ]
    assert (
        len(set(page.each("figure:first-of-type .curve path:first-child", "node.outerHTML"))) == 3
    )
    assert "first differs from golden: 6" in page.one(".legend").text
    assert page.each(".command code")[0] == f"amp_regress --filter {SMALL} --emulate a100"

    name = "small/emu_a100.fp16.none.dynamic.json"
    control = night.cells("drifted")[SMALL]["control_trace"]
    files = (f"drifted/traces/{name}", f"golden/{name}", f"drifted/references/{control}.json")
    steps = [json.loads((night.folder / file).read_text())["steps"][19] for file in files]
    page.one("#step").send_keys(Keys.END)
    shown = page.each(".readout > span", "[node.firstChild.textContent, node.lastChild.data]")
    for index, key in enumerate(("loss", "grad_norm", "loss_scale")):
        expected = dict(
            zip(("run ", "golden ", "control "), (float(s[key]) for s in steps), strict=True)
        )
        values = {line: float(text) for line, text in shown[3 * index : 3 * index + 3]}
        assert values == pytest.approx(expected, rel=1e-6)


def test_skipped_steps_and_the_first_bad_step_are_marked(page, night):
    cell = night.cells("after")[REPRODUCED]
    page.visit(REPRODUCED)
    assert len(page.each("figure:first-of-type .skipped-step")) == cell["skipped_steps"]
    bad = min(cell[key] for key in cell if key.startswith("first_bad") and cell[key] is not None)
    assert f"first bad step: {bad}" in page.one(".legend").text
    assert len(page.each("figure .first-bad")) == 3
    (loss_cross,) = page.each("figure:first-of-type .nonfinite.of-run", "node.getBBox().x + 3")
    assert loss_cross >= page.each("figure .first-bad", "node.getBBox().x")[0] - 0.01


def test_every_cell_opens(page):
    for cell in page.cells():
        page.driver.execute_script("arguments[0].click()", page.one(f"[data-cell='{cell}']"))
        assert page.each("#detail-title") == [cell]


def test_filters(page):
    page.one("[data-state=regression]").click()
    assert set(page.cells()) == {SMALL, FLAKY}
    Select(page.one("#device")).select_by_visible_text("Real GPUs")
    assert page.cells() == [FLAKY]
    assert page.one("#shown").text == "1 of 9 cells"
    Select(page.one("#precision")).select_by_visible_text("tf32")
    assert page.one("#nothing").text == "No cell matches the filters."
    for text, expected in {"V100 nonfinite": [REPRODUCED], "s*/emu_?100/*/off": [CURED]}.items():
        page.visit()
        page.press("/", text)
        assert page.cells() == expected
    page.visit()
    page.one("#changed").click()
    assert len(page.cells()) == 5


def test_the_keyboard_alone_is_enough(page):
    page.press("/", Keys.TAB * 5)
    assert page.press(Keys.ENTER).get_attribute("aria-expanded") == "false"
    assert REPRODUCED not in page.cells()
    assert page.press(Keys.DOWN * 2).get_attribute("data-cell") == FLAKY
    assert page.press(Keys.ENTER).get_attribute("id") == "detail"
    assert page.press(Keys.TAB * 2, Keys.HOME, Keys.RIGHT).get_attribute("value") == "1"
    assert page.press(Keys.ESCAPE).get_attribute("data-cell") == FLAKY
    assert not page.one("#detail").is_displayed()
    assert page.press(Keys.END, Keys.PAGE_DOWN).get_attribute("data-cell") == SMALL
    assert len(page.each("#matrix [tabindex='0']")) == 1


def test_messages_stay_text(page):
    page.visit(FLAKY)
    assert page.each("#detail .message")[0].startswith(HOSTILE)
    assert page.each(".command code") == [HOSTILE]
    assert {"flaky", "node7", "GPU-1234"} <= set(page.each("#detail dd"))
    assert page.each("img, #detail a") == []
    assert page.driver.title == "✕ failed: amp_regress report"


def test_a_phone_needs_no_sideways_scrolling(page):
    page.visit(width=360, scheme="dark")
    assert page.each("html", "node.scrollWidth <= node.clientWidth") == [True]
    page.one(f"[data-cell='{SMALL}']").click()
    assert page.each("#detail", "node.scrollWidth <= node.clientWidth") == [True]
    page.one("#close").click()
    assert page.driver.switch_to.active_element.get_attribute("data-cell") == SMALL


def test_12000_cells_build_only_the_rows_that_are_unfolded(page, reporter):
    with editing(reporter.folder / "drifted") as results:
        (failed,) = results["cells"]
        passed = failed | {"status": "pass"}
        results["cells"] = [
            (failed if i == 7777 else passed)
            | {"id": f"s{i // 60}/emu_{i % 6}/fp16/g{i // 6 % 10}/off"}
            for i in range(12000)
        ]
    reporter("report drifted --out out", status=1)
    page.file = reporter.folder / "out/report.html"
    page.visit()
    assert len(page.each("tr.scenario")) == 200
    assert {name.split("/")[0] for name in page.cells()} == {"s129"}
    page.visit("s199/emu_5/fp16/g9/off")
    assert page.each("[aria-selected]", "node.dataset.cell") == ["s199/emu_5/fp16/g9/off"]
    assert "did not hold this cell's trace" in page.one("#plots").text
