import locale
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and tests run side by side
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real scans beside the checkout."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real scans in ../shared/data")
    return SHARED / "data"


@pytest.fixture(scope="session")
def atlasfuse():
    """Run the command line in a new process, and check its exit status."""

    def run(*arguments, status=0, **keywords):
        words = [sys.executable, "-m", "atlasfuse", *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, **keywords)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture(autouse=True)
def _keep_locale():
    """A library can switch the process to the C locale, after which later tests would read text as ASCII."""
    before = locale.setlocale(locale.LC_CTYPE)
    yield
    locale.setlocale(locale.LC_CTYPE, before)
