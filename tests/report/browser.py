"""Headless Chromium, with no network."""

import shutil
from pathlib import Path
from typing import Any

from selenium import webdriver


def is_installed() -> bool:
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def start() -> webdriver.Chrome:
    options = webdriver.ChromeOptions()
    # With both paths given, Selenium downloads nothing.
    options.binary_location = str(shutil.which("chromium"))
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    for argument in (
        "--headless",
        "--no-sandbox",  # Chromium's sandbox does not start as root.
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options=options, service=service)


def visit(
    driver: webdriver.Chrome,
    file: Path,
    cell: str = "",
    width: int = 1400,
    height: int = 900,
    scheme: str = "light",
) -> None:
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
    driver.get("about:blank")
    driver.get(file.as_uri() + (f"#{cell}" if cell else ""))


class Page:
    def __init__(self, driver: webdriver.Chrome, file: Path) -> None:
        self.driver = driver
        self.file = file

    def visit(self, cell: str = "", **options: Any) -> None:
        visit(self.driver, self.file, cell, **options)

    def one(self, selector: str) -> Any:
        return self.driver.find_element("css selector", selector)

    def each(self, selector: str, expression: str = "node.textContent") -> Any:
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.driver.execute_script(script, selector)

    def cells(self) -> Any:
        return self.each("[data-cell]", "node.dataset.cell")

    def press(self, *keys: str) -> Any:
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()
        return self.driver.switch_to.active_element

    def assert_quiet(self) -> None:
        """It may not log an error or fetch anything."""
        assert self.driver.get_log("browser") == []  # type: ignore[no-untyped-call]
        assert self.driver.execute_script("return performance.getEntriesByType('resource')") == []
