import locale
import os
import shutil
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


@pytest.fixture(scope="session")
def cluster():
    """The environment that reaches a one-node Slurm. Its ports are fixed, so its tests share a group."""
    from registration_cases import ON_PATH

    script = SHARED / "tools" / "with-slurm"
    if (
        not script.exists()
        or os.geteuid()
        or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "sbatch")))
    ):
        pytest.skip("needs root, Slurm's daemons, munge and ../shared/tools/with-slurm")
    words = [script, "sh", "-c", 'echo "$SLURM_CONF"; cat']
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        configuration = process.stdout.readline().strip()
        assert configuration, "Slurm did not start"
        environment = os.environ | ON_PATH | {"SLURM_CONF": configuration}
        with open(configuration, "a") as file:
            file.write("MaxArraySize=4\nSchedulerParameters=batch_sched_delay=0,sched_interval=1\n")
            file.write("PartitionName=brief Nodes=ALL MaxTime=1\nPartitionName=shut Nodes=ALL State=DOWN\n")
        subprocess.run(["scontrol", "reconfigure"], env=environment, check=True)
        yield environment


@pytest.fixture(autouse=True)
def _keep_locale():
    """A library can switch the process to the C locale, after which later tests would read text as ASCII."""
    before = locale.setlocale(locale.LC_CTYPE)
    yield
    locale.setlocale(locale.LC_CTYPE, before)
