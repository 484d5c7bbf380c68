"""The page of a whole cohort, where there is no truth."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from atlasfuse.evaluate.cohort import Spread
from atlasfuse.evaluate.columns import size_text
from atlasfuse.evaluate.study import FEWEST, Finding, Scan, Study
from atlasfuse.report.findings import some
from atlasfuse.report.page import Html, bullets, cards, folded, note, page, section, table, tag
from atlasfuse.report.plots import box_plot

TITLE = "Cohort report"
_LONG_TABLE, _MOST_ROWS, _MOST_REASONS = 25, 500, 5
_SCANS = (
    "Axial, coronal and sagittal slices, with the patient's right on the left. Scans with the most "
    "structures in doubt come first, and then those of the lowest estimated Dice."
)


def study_report(study: Study, thumbnails: Mapping[str, bytes], links: Mapping[str, str]) -> str:
    """The HTML page. A case's thumbnail is a WebP file, and its link leads to its own report."""
    scans = study.scans
    measured = [index for index in study.worst_first if scans[index].volumes]
    lacking = [(scan.case, scan.status, scan.message) for scan in scans if not scan.volumes]
    figures = [
        (f"{len(measured)} of {len(scans)}", "scans labelled"),
        (sum(bool(scan.flags) for scan in scans), "with a flagged structure"),
        (len({finding.scan for finding in study.outliers}), "with an outlying volume"),
        (len({finding.scan for finding in study.jumps}), "with a jump"),
    ]
    tiles = (_tile(study, index, thumbnails, links) for index in measured)
    unlabelled = _listed(f"{len(lacking)} of {len(scans)}", ("Scan", "Status", "Cause"), lacking, 3)
    return page(
        TITLE,
        "No truth was used.",
        cards(figures),
        section("Without a result", unlabelled, alert=True) if lacking else "",
        section("Volumes", *_spreads(study)) if measured else "",
        section("Outliers against the cohort", _outliers(study)),
        section("Jumps between sessions", _jumps(study)),
        section("Scans, worst first", note(_SCANS), tag("div", *tiles, class_="tiles")),
    )


def _listed(title: str, header: Sequence[str], rows: Sequence[Sequence[object]], text: int) -> Html:
    return folded(title, table(header, rows, text), shown=len(rows) <= _LONG_TABLE)


def _spreads(study: Study) -> Iterator[Html]:
    rows, boxes = [], []
    for name, column in zip(study.structures, study.volumes.T, strict=True):
        known = column[~np.isnan(column)]
        if known.size:
            spread = Spread.of(known.tolist())
            numbers = spread.median, spread.mean, spread.sd, known.min(), known.max()
            rows.append([name, spread.n, *map(size_text, numbers)])
            boxes += [(name, np.minimum(100 * known / spread.median, 250))] if spread.median else []
    header = "Structure", "Scans", "Median ml", "Mean ml", "SD ml", "Least ml", "Greatest ml"
    yield _listed("By structure", header, rows, 1)
    title = "Volume, % of the median, up to 250"
    plots = [box_plot(title, boxes[at : at + _LONG_TABLE]) for at in range(0, len(boxes), _LONG_TABLE)]
    yield folded("Spread", tag("div", *plots, class_="plots"), shown=len(plots) <= 2)


def _outliers(study: Study) -> Html:
    if len(study.visits) < FEWEST:
        return note(f"It takes {FEWEST} participants to tell what is usual.")
    return _findings(study, study.outliers, ("Scan", "Structure", "Volume ml", "Median ml", "Difference"))


def _jumps(study: Study) -> Html:
    if all(len(own) == 1 for own in study.visits):
        return note("No participant has two scans.")
    return _findings(study, study.jumps, ("From", "To", "Structure", "Volume ml", "Before ml", "Change"))


def _findings(study: Study, findings: Sequence[Finding], header: Sequence[str]) -> Html:
    rows = [
        [
            *(tag("a", study.scans[i].case, href=f"#scan-{i}") for i in (f.earlier, f.scan) if i is not None),
            *(f.structure, size_text(f.volume), size_text(f.expected), _change(f)),
        ]
        for f in findings[:_MOST_ROWS]
    ]
    count = f"{len(findings)}, largest first" + f"; {len(rows)} are shown" * (len(rows) < len(findings))
    return _listed(count, header, rows, len(header) - 3) if rows else note("None.")


def _change(finding: Finding) -> str:
    return f"{finding.change:+.0%}" if math.isfinite(finding.change) else "new"


def _tile(study: Study, index: int, thumbnails: Mapping[str, bytes], links: Mapping[str, str]) -> Html:
    scan = study.scans[index]
    doubts = [
        *flag_sentences(scan),
        *(_sentence(study, finding) for finding in study.findings.get(index, ())),
    ]
    if len(doubts) > _MOST_REASONS + 1:
        doubts[_MOST_REASONS:] = [f"And {len(doubts) - _MOST_REASONS} more."]
    facts = "" if scan.status == "done" else f" · {scan.status}"
    facts += "" if scan.estimated_dice is None else f" · lowest estimated Dice {scan.estimated_dice:.2f}"
    picture = note("No picture.")
    if scan.case in thumbnails:
        source = "data:image/webp;base64," + base64.b64encode(thumbnails[scan.case]).decode()
        picture = tag("img", src=source, alt=scan.case, loading="lazy")
    name = tag("a" if scan.case in links else "span", tag("b", scan.case), href=links.get(scan.case))
    return tag(
        "figure",
        picture,
        tag("figcaption", name, facts, bullets(doubts) if doubts else ""),
        id=f"scan-{index}",
        class_="flagged" if doubts else None,
    )


def flag_sentences(scan: Scan, most: int = 4) -> Iterator[str]:
    """Each reason once, with the structures that it is about."""
    structures = defaultdict(list)
    for name, reasons in (scan.flags or {}).items():
        for reason in reasons or ["to review"]:
            structures[reason].append(name)
    return (f"{some(names, most)}: {reason.removesuffix('.')}." for reason, names in structures.items())


def _sentence(study: Study, finding: Finding) -> str:
    if finding.earlier is None:
        return f"{finding.structure}: {_change(finding)} against the cohort's median."
    first, second = study.scans[finding.earlier], study.scans[finding.scan]
    names = (first.session, second.session) if first.session != second.session else (first.case, second.case)
    return f"{finding.structure}: {_change(finding)} from {names[0]} to {names[1]}."
