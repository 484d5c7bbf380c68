"""The names of the metrics and conventions, and their digits. Imports nothing heavy: `--help` reads it."""

from typing import NamedTuple

DEFAULT_TOLERANCE = 2.0  # mm, for a person
CONVENTIONS = {
    "deepmind": "marching-cubes surface elements weighted by area; HD95 is the larger directed percentile",
    "medpy": "centres of border voxels; HD95 is the percentile of both directions pooled",
    "monai": "centres of border voxels; HD95 is the larger directed percentile",
}


def rounded(value: float) -> float:
    """For files: six decimals, or six significant digits if that keeps more.

    >>> rounded(1234.56789012), rounded(2.70000001e-11)
    (1234.56789, 2.7e-11)
    """
    return round(value, 6) if abs(value) >= 0.1 else float(f"{value:.6g}")


def size_text(value: float, digits: int = 2) -> str:
    """A volume or a length for people: `digits` decimals, or more digits where those would hide it.

    >>> size_text(12.345678), size_text(0.0123456), size_text(2.7e-11), size_text(0)
    ('12.35', '0.0123', '2.7e-11', '0.00')
    """
    if value != value:
        return "-"
    return f"{value:.3g}" if 0 < abs(value) < 10 ** (1 - digits) else f"{value:.{digits}f}"


class Metric(NamedTuple):
    title: str
    digits: int  # shown to people; files hold more
    better: int = 0  # 1 if higher is better, -1 if lower is

    @property
    def has_unit(self) -> bool:
        return self.title.endswith((" mm", " ml"))

    def text(self, value: float) -> str:
        if self.has_unit:
            return size_text(value, self.digits)
        return "-" if value != value else f"{value:.{self.digits}f}"


METRICS = {
    "dice": Metric("Dice", 3, 1),
    "jaccard": Metric("Jaccard", 3, 1),
    "sensitivity": Metric("Sensitivity", 3, 1),
    "precision": Metric("Precision", 3, 1),
    "result_ml": Metric("Result ml", 2),
    "truth_ml": Metric("Truth ml", 2),
    "hausdorff": Metric("Hausdorff mm", 2, -1),
    "hd95": Metric("HD95 mm", 2, -1),
    "modified_hausdorff": Metric("MHD mm", 2, -1),
    "assd": Metric("ASSD mm", 2, -1),
    "surface_dice": Metric("Surface Dice", 3, 1),
    "added_path_length": Metric("APL mm", 0, -1),
    "components": Metric("Pieces", 1),
    "truth_components": Metric("Truth pieces", 1),
}
