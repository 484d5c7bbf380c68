import base64
import io
import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from browser import shown

from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.evaluate.runs import structure_runs
from atlasfuse.report.fusion import fusion_report
from atlasfuse.report.pictures import Contour, three_planes
from atlasfuse.report.plots import box_plot

RAS = Grid((60, 30, 20), np.diag([1.0, 2, 3, 1]))


def marked_cube():
    """A cube of 24 mm, brightest at the patient's right, then at the front, then at the top."""
    x, y, z = np.indices(RAS.shape)
    labels = np.zeros(RAS.shape, np.uint8)
    labels[18:42, 9:21, 6:14] = 1
    return Volume(x + 2 * y + 3 * z, RAS), Segmentation(RAS, (Volume(labels, RAS),))


def planes_of(image, segmentation):
    grid = segmentation.grid.canonical()
    return three_planes(image, grid, [Contour(structure_runs(segmentation, grid)[1], "red")])


def test_planes_are_to_scale_and_face_as_their_marks_say():
    decoder = pytest.importorskip("PIL.Image")
    panels = ElementTree.fromstring(planes_of(*marked_cube()))
    assert [panel.get("aria-label") for panel in panels] == ["axial", "coronal", "sagittal"]
    for panel, (left, top) in zip(panels, ("RA", "RS", "AS"), strict=True):
        marks = {text.text: (float(text.get("x")), float(text.get("y"))) for text in panel.findall("text")}
        assert marks[left][0] < 10 and marks[top][1] < 10
        png = base64.b64decode(panel.find("g/image").get("href").partition(",")[2])
        grey = np.asarray(decoder.open(io.BytesIO(png)), int)
        assert (
            (np.diff(grey, axis=0) <= 0).all() and (np.diff(grey, axis=1) <= 0).all() and np.ptp(grey) > 100
        )
        across, down = map(
            float, re.search(r"scale\((\S+) (\S+)\)", panel.find("g").get("transform")).groups()
        )
        strokes = re.findall(r"M(\d+) (\d+)([hv])(\d+)", panel.find("g/path").get("d"))
        units_per_mm = float(panel.find("rect").get("width")) / 10  # of the scale bar
        sides = [int(n) * (across if way == "h" else down) / units_per_mm for *_, way, n in strokes]
        assert "10 mm" in marks and sides == pytest.approx([24] * 4, rel=1e-3)
        assert 2 * int(strokes[0][0]) + int(strokes[0][3]) == grey.shape[1]  # centred on the image


def test_pictures_do_not_depend_on_how_the_files_are_stored():
    image, segmentation = marked_cube()
    turned = Grid((20, 60, 30), [[0, -1, 0, 59], [0, 0, -2, 58], [3, 0, 0, 0], [0, 0, 0, 1]])
    stored = Segmentation(turned, (segmentation.layers[0].on(turned),))
    assert planes_of(image.on(turned), stored) == planes_of(image, segmentation)


def test_a_box_plot_places_quartiles_and_counts_failures():
    plot = ElementTree.fromstring(
        box_plot("t", [("a", [0, 1, 2, 3, 10]), ("b", [1, math.inf, math.nan]), ("c", [])])
    )
    ticks = {float(text.text): float(text.get("x")) for text in plot.findall("text")[1:]}
    first, second, _ = plot.findall("g")
    whisker, median = first.findall("line")
    places = [first.find("rect").get("x"), median.get("x1"), whisker.get("x1"), whisker.get("x2")]
    assert np.interp(np.array(places, float), [*ticks.values()], [*ticks]) == pytest.approx(
        [1, 2, 0, 3], abs=0.01
    )
    assert second.findall("text")[1].text == "1 inf"


def hostile_report(fits=True, target=True):
    image, segmentation = marked_cube()
    name = "<script>document.title='ran'</script>"
    structures = [
        {
            "label": 2,
            "name": "Lost",
            "volume_ml": 0.0,
            "estimated_dice": None,
            "review": True,
            "reasons": [name],
        },
        {
            "label": 1,
            "name": name,
            "volume_ml": 13.824,
            "estimated_dice": 0.87,
            "review": False,
            "reasons": [],
        },
    ]
    provenance = {
        "options": {"method": "lwv", "mrf": "smooth", "refine": "none"},
        "inputs": {"atlases": [{"name": name, "images": [name]}]},
        "warnings": [name],
        "structures": structures,
        "misfit": None if fits else name,
    }
    named = Segmentation(RAS, segmentation.layers, {1: Structure(name, (1, 2, 255))})
    return fusion_report(image if target else None, named, provenance)


def test_a_fusion_report_leads_with_a_misfit_and_keeps_the_order_of_the_structures():
    page = hostile_report(fits=False, target=False)
    assert page.index("do not fit") < page.index("Overview") and "<image" not in page
    assert page.index("Lost") < page.index("13.82") and "lwv+smooth" in page and 'stroke="#0102ff"' in page
    assert "do not fit" not in hostile_report()
    assert not re.search(r"<script|https?:|url\(", hostile_report())


def test_a_browser_draws_the_contours_and_runs_nothing(tmp_path):
    page, pixels = shown(hostile_report(), tmp_path)
    assert "<title>Segmentation report</title>" in page and "<script" not in page
    assert (pixels[..., 2] - pixels[..., 0] > 150).sum() > 3 * 4 * 100  # three blue squares
