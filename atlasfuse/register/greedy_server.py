"""The program behind `greedy.Greedy`: answers pickled requests on its standard input until that closes."""

import os
import pickle
import sys
from typing import Any

import numpy as np
import picsl_greedy
import SimpleITK as sitk


def run(options: str, images: dict[str, tuple[Any, Any]]) -> Any:
    """The matrix or the displacements that greedy finds, in the images' world and their order of axes.

    Each image is an array, and the matrix from its indices to a world whose axes are in the same order.
    """
    dimensions = images["fixed0"][0].ndim
    reverse = np.eye(dimensions + 1)[[*reversed(range(dimensions)), dimensions]]
    greedy = picsl_greedy.GreedyFloat3D() if dimensions == 3 else picsl_greedy.GreedyFloat2D()
    named = {name: _image(array, reverse @ matrix @ reverse) for name, (array, matrix) in images.items()}
    greedy.execute(f"-threads 1 -V 0 -seed 1 {options} -o result", result=None, **named)
    result = greedy["result"]
    if isinstance(result, sitk.Image):
        return sitk.GetArrayFromImage(result)[..., ::-1]
    to_ras = np.diag([-1, -1, 1, 1][: dimensions + 1]) @ reverse  # ITK's world is LPS, greedy's matrices RAS
    return to_ras.T @ result @ to_ras


def _image(array: Any, matrix: Any) -> sitk.Image:
    image = sitk.GetImageFromArray(array)
    spacing = np.linalg.norm(matrix[:-1, :-1], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((matrix[:-1, :-1] / spacing).ravel().tolist())
    image.SetOrigin(matrix[:-1, -1].tolist())
    return image


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # greedy prints whatever its verbosity
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            answer = run(*pickle.load(sys.stdin.buffer))
        except (RuntimeError, MemoryError) as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
