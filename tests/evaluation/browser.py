"""A page in a real browser."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image


def shown(page, folder, height=1200):
    """The document as Chromium holds it after loading, and its pixels."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    (folder / "page.html").write_text(page, "utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", f"--window-size=1100,{height}"),
        *(f"--user-data-dir={folder / 'profile'}", f"--screenshot={folder / 'page.png'}", "--dump-dom"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    words = [browser, *flags, (folder / "page.html").as_uri()]
    dom = subprocess.run(words, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    with Image.open(folder / "page.png") as picture:
        return dom, np.asarray(picture.convert("RGB"), int)
