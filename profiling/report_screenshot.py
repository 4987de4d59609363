"""Profiles a model and saves a screenshot of the report for the docs.

Needs the test extra, and chromium on PATH.

Usage: python profiling/report_screenshot.py [FOLDER]. Results that FOLDER already has are reused.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from llamasrv import profiling
from llamasrv.profiling.report import write_report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCREENSHOT = Path(__file__).parents[1] / "docs" / "images" / "report.png"


def main(folder: Path) -> None:
    if not (folder / "trace.json").exists():
        profiling.trace(MODEL, out=folder, max_tokens=1024)
    if not (folder / "flame.json").exists():
        profiling.flame(MODEL, out=folder, max_tokens=512)
    if not (folder / "compare.json").exists():
        profiling.compare(MODEL, out=folder)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page = browser.new_page(viewport={"width": 1288, "height": 800}, device_scale_factor=1.25)
        page.goto(write_report(folder).absolute().as_uri())
        page.screenshot(path=SCREENSHOT, full_page=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
