"""How quick a report.html is in headless Chromium, as it is and with ten times its cells.

usage: python -m benchmarks.report_page FOLDER/report.html [TIMES...]
"""

import itertools
import json
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from selenium.webdriver import Chrome

from tests.report import browser

DATA = re.compile(r'(<script id="data" type="application/json">)(.*?)(</script>)', re.DOTALL)
SHARED_BY_RUNS = ("own", "golden", "control", "settings", "environment")
ACTIONS = {
    "load": "",
    "open a cell": "document.querySelector('tr.scenario [aria-expanded=false]')?.click();"
    "document.querySelector('[data-cell]').click()",
    "filter": "const box = document.getElementById('search');"
    "box.value = 'fp16/none/dynamic'; box.dispatchEvent(new Event('input'))",
}


def multiplied(page: str, times: int) -> tuple[str, int]:
    """With each scenario repeated under new names. The copies share no trace."""
    before, opening, text, closing, after = DATA.split(page, maxsplit=1)
    data = json.loads(text)
    for copy in range(1, times):
        more: dict[str, Any] = json.loads(text)
        offset = len(data["shared"])
        for cell in more["cells"]:
            cell["id"] = f"copy{copy}_{cell['id']}"
            if "run" in cell:
                cell["run"] += offset
        for run in (entry for entry in more["shared"] if "badLoss" in entry):
            run.update({key: run[key] + offset for key in SHARED_BY_RUNS if key in run})
        data["cells"] += more["cells"]
        data["shared"] += more["shared"]
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return before + opening + text + closing + after, len(data["cells"])


def cpu_seconds_after(driver: Chrome, script: str) -> float:
    """Of the page's main thread, once the next frame has been drawn."""
    driver.execute_async_script(f"{script}; requestAnimationFrame(() => setTimeout(arguments[0]))")
    metrics = driver.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
    return float(next(one["value"] for one in metrics if one["name"] == "ThreadTime"))


def measure(driver: Chrome, file: Path) -> list[float]:
    browser.visit(driver, file)
    driver.execute_cdp_cmd("Performance.enable", {})
    # The clock starts again with the new document.
    driver.refresh()
    marks = [0.0] + [cpu_seconds_after(driver, script) for script in ACTIONS.values()]
    return [later - earlier for earlier, later in itertools.pairwise(marks)]


def main() -> None:
    page = Path(sys.argv[1]).read_text()
    print("| cells | size | " + " | ".join(ACTIONS) + " |")
    with browser.start() as driver, tempfile.TemporaryDirectory() as folder:
        for times in [int(word) for word in sys.argv[2:]] or [1, 10]:
            file = Path(folder, f"{times}.html")
            text, cells = multiplied(page, times)
            file.write_text(text)
            runs = [measure(driver, file) for _ in range(3)]
            medians = [f"{1000 * statistics.median(one):.0f} ms" for one in zip(*runs, strict=True)]
            print(f"| {cells} | {file.stat().st_size / 1e6:.2f} MB | {' | '.join(medians)} |")


if __name__ == "__main__":
    main()
