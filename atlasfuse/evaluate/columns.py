"""The names of the metrics and conventions. Imports nothing heavy, because `--help` reads it."""

from typing import NamedTuple

DEFAULT_TOLERANCE = 2.0  # mm
CONVENTIONS = {
    "deepmind": "marching-cubes surface elements weighted by area; HD95 is the larger directed percentile",
    "medpy": "centres of border voxels; HD95 is the percentile of both directions pooled",
    "monai": "centres of border voxels; HD95 is the larger directed percentile",
}


class Metric(NamedTuple):
    title: str
    digits: int  # shown to people; files hold more
    better: int = 0  # 1 if higher is better, -1 if lower is

    def text(self, value: float) -> str:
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
