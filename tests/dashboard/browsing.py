"""A real TensorBoard, and ways around its XAI tab."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKS = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"),
    pytest.mark.xdist_group("dashboard"),
]
expect.set_options(timeout=20_000)


@contextmanager
def tensorboard(folder, *flags, before=""):
    command = [
        *(sys.executable, "-c", f"{before}\nfrom tensorboard.main import run_main; run_main()"),
        "--logdir",
        folder,
        "--host=127.0.0.1",
        "--port=0",
    ]
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as file:
        process = subprocess.Popen([*command, *flags], stderr=file, env=os.environ | {"TMPDIR": scratch})
        try:
            deadline = time.monotonic() + 60
            while not (found := re.search(r"http://127\S+ ", log.read_text())):
                assert time.monotonic() < deadline and process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield found[0].strip()
        finally:
            process.kill()  # TensorBoard sometimes hangs on a polite signal; its data server ends with it
            process.wait()


def open_tab(page, url, **view):
    page.goto(f"{url}#xai" + "".join(f"&xai.{name}={value}" for name, value in view.items()))
    return page.frame_locator("iframe[src*='xai']")


def show(tab, name):
    tab.get_by_role("tab", name=name).click()
