"""The cohort page, and its thumbnails, which each target of a batch leaves ready."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from atlasfuse.errors import AtlasfuseError
from atlasfuse.evaluate.study import Study
from atlasfuse.io.outputs import write_chunks, write_text
from atlasfuse.io.paths import extension
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.store import fingerprint
from atlasfuse.io.volumes import open_image
from atlasfuse.jobs.batch.cohort import study_of
from atlasfuse.jobs.batch.results import Outcome
from atlasfuse.report.study import TITLE, study_report
from atlasfuse.report.thumbnails import thumbnail
from atlasfuse.runtime.workers import Workers

_KEPT = ".thumbnails"  # in the folder of reports; a cache


def write_page(
    page: Path, study: Study, outcomes: Sequence[Outcome], workers: Workers, reports: Path | None = None
) -> None:
    """`reports` is the folder in which a batch has each target's report and thumbnail."""
    valid = [(each.name, each.labels, next(iter(each.target), None)) for each in outcomes if each.labels]
    drawn = workers.map(lambda own: kept_thumbnail(own[1], own[2], reports), valid, "Drawing")
    thumbnails = {name: picture for (name, *_), picture in zip(valid, drawn, strict=True) if picture}
    # The report of labels that were edited shows them as they were before.
    files = [reports / f"{each.name}.html" for each in outcomes if reports and each.status == "done"]
    links = {file.stem: quote(os.fsencode(file.name)) for file in files if file.is_file()}
    write_text(page, study_report(study, thumbnails, links))
    if reports:
        wanted = {_place(labels, reports) for _, labels, _ in valid}
        for file in set((reports / _KEPT).glob("[!.]*.webp")) - wanted:
            file.unlink(missing_ok=True)


def write_batch_page(reports: Path, outcomes: Sequence[Outcome], workers: Workers) -> Path:
    """As index.html, unless that is a target's own report or somebody else's page."""
    page, taken = reports / "index.html", {each.name.casefold() for each in outcomes}
    while page.stem in taken or (page.exists() and f"<title>{TITLE}<".encode() not in page.read_bytes()):
        page = page.with_stem(f"{page.stem}_")
    write_page(page, study_of(outcomes, workers), outcomes, workers, reports)
    return page


def kept_thumbnail(labels: Path, scan: Path | None, reports: Path | None) -> bytes | None:
    """None if the labels cannot be read. A scan that is gone leaves the outlines on black."""
    with suppress(AtlasfuseError, OSError):
        file = _place(labels, reports) if reports else None
        if file and file.is_file():
            return file.read_bytes()
        image = None
        with suppress(AtlasfuseError):
            image = open_image(scan).read() if scan else None
        grid = image.grid if image and extension(labels) == ".dcm" else None
        picture = thumbnail(image, open_segmentation(labels, reference=grid).read())
        if file and image:
            write_chunks(file, [picture])
        return picture
    return None


def _place(labels: Path, reports: Path) -> Path:
    """Named after the labels as they are now."""
    files = sorted(labels.iterdir()) if labels.is_dir() else [labels]
    stamps = [(file.name, (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
    return reports / _KEPT / f"{fingerprint((labels.name, stamps))[:32]}.webp"
