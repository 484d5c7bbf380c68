"""picsl-greedy in processes of its own, because it holds the GIL, prints, and can crash on odd input.

Each runs one registration at a time on one thread, which also makes its sums repeatable.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError


class RegistrationFailed(Exception):
    """Greedy gave up on one pair of images."""


class Greedy:
    """Starts a process for each thread that calls it, when it does. Close it to end them."""

    def __init__(self) -> None:
        self._all: list[subprocess.Popen[bytes]] = []
        self._idle: list[subprocess.Popen[bytes]] = []

    def close(self) -> None:
        for process in self._all:
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:
                pass

    def affine(self, options: str, fixed: Array, spacing: Array, moving: Array, placement: Array) -> Array:
        """The 4 x 4 matrix, in mm, that moves each point of `fixed` to its match in `moving`.

        Images are (C, Z, Y, X) with NaN for no value. Voxel i of `fixed` lies at `spacing * i`, and voxel j
        of `moving` at `placement @ j`.
        """
        axes = np.ix_(*[_axes(fixed)] * 2)
        matrix = np.eye(4)
        matrix[axes] = self._run(f"-a -ia-identity {options}", fixed, spacing, moving, placement)
        return matrix

    def deformable(self, options: str, fixed: Array, spacing: Array, moving: Array) -> Array:
        """(Z, Y, X, 3) mm from each voxel of `fixed` to its match in `moving`, on the same grid."""
        found = self._run(f"-wp 0 {options}", fixed, spacing, moving, np.diag([*spacing, 1]))
        shifts = np.zeros((*fixed.shape[1:], 3), np.float32)
        shifts[..., _axes(fixed)[:-1]] = found.reshape(*fixed.shape[1:], -1)
        return shifts

    def _run(self, options: str, fixed: Array, spacing: Array, moving: Array, placement: Array) -> Array:
        axes = _axes(fixed)
        images: dict[str, tuple[Array, Array]] = {}
        for name, flag, channels, matrix in (
            ("fixed", "-gm", fixed, np.diag([*spacing, 1])),
            ("moving", "-mm", moving, placement),
        ):
            channels = channels.reshape(len(channels), *(channels.shape[1 + axis] for axis in axes[:-1]))
            matrix = matrix[np.ix_(axes, axes)]
            known = np.isfinite(channels).all(0)
            images |= {f"{name}{c}": (np.where(known, image, 0), matrix) for c, image in enumerate(channels)}
            if not known.all():
                images[f"{name}_mask"] = np.asarray(known, np.float32), matrix
                options += f" {flag} {name}_mask"
        options += "".join(f" -i fixed{c} moving{c}" for c in range(len(fixed)))
        answer = self._ask((options, images))
        if isinstance(answer, MemoryError):
            raise answer
        if isinstance(answer, Exception) or not np.isfinite(answer).all():
            raise RegistrationFailed
        return answer

    def _ask(self, request: object) -> Array | Exception:
        try:
            process = self._idle.pop()
        except IndexError:
            process = self._start()
        assert process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            if -process.wait() in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE):
                return RegistrationFailed()
            # Not the fault of this atlas, so leaving the atlas out would make the result a matter of chance.
            raise AtlasfuseError(
                f"a registration process ended with status {process.returncode}. If it ran out of memory, "
                "allow more, or use fewer threads or a coarser --resolution."
            ) from None
        self._idle.append(process)
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        if find_spec("picsl_greedy") is None:
            raise AtlasfuseError("registration needs picsl-greedy. Run 'pip install picsl-greedy'.")
        process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("greedy_server.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        self._all.append(process)
        return process


def _axes(channels: Array) -> list[int]:
    """The rows of a 4 x 4 matrix that matter: not that of a 2D image's missing axis."""
    return [*(axis for axis in range(3) if channels.shape[1 + axis] > 1), 3]
