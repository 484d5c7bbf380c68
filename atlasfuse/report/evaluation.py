"""The report of `evaluate` and `crossval`."""

from collections.abc import Callable, Iterator, Sequence

from atlasfuse.core.volume import Array, Grid, Volume
from atlasfuse.evaluate.cohort import COMPARED, Cohort, Origin, Row, Spread
from atlasfuse.evaluate.columns import METRICS
from atlasfuse.report import tables
from atlasfuse.report.findings import cautions, remarks, some
from atlasfuse.report.page import Html, bullets, cards, figure, folded, key, note, page, section, table, tag
from atlasfuse.report.pictures import Contour, three_planes
from atlasfuse.report.plots import bland_altman, box_plot

_RESULT_COLOR, _TRUTH_COLOR = "#ffc400", "#00a2f0"  # apart for colour-blind readers too
_MOST_PLOTS, _WORST_CASES, _LONG_TABLE, _MOST_ROWS = 8, 10, 25, 5000
_MEANS = (
    "Mean (SD) over cases. A case's score is the mean over its structures. A missed one counts with Dice 0 "
    "and an infinite distance. An invented one, which a label map of the truth lacks, counts with Dice 0. "
    "Extra ones have a name that the truth never contoured, and are left out."
)
_BOXES = "Boxes span the quartiles, with a bar at the median. Whiskers reach the last value within 1.5 IQR."
_AGREEMENT = (
    "Bias is the mean of result minus truth, over the cases whose truth has the structure; a missed one has "
    "volume 0. The limits of agreement lie 1.96 SD to either side. ICC(A,1) is of absolute agreement."
)
_TESTS = (
    "Two-sided Wilcoxon signed-rank tests, with one pair of scores for each case, or for each subject where "
    "these are known. Holm's correction covers the comparisons of one metric."
)


def picture(image: Volume | None, grid: Grid, result: Array, truth: Array) -> Html:
    """The runs of one structure. The truth is drawn wider, so that it shows where the two agree."""
    return three_planes(image, grid, [Contour(truth, _TRUTH_COLOR, 3.4), Contour(result, _RESULT_COLOR)])


def evaluation_report(cohort: Cohort, figures: Sequence[tuple[Row, Html]], command: str = "") -> str:
    """The HTML page. `figures` picture some of the rows; after `crossval`, `command` runs the best method."""
    best, several = cohort.ranking[0], len(cohort.results) > 1
    dice = {label: cohort.spread(best, "dice", label) for label in cohort.structures}
    by_dice = sorted(dice, key=lambda label: dice[label].mean if dice[label].n else 2)
    alerts = {"The results are incomplete": cohort.problems, "Warnings": cautions(cohort)}
    criteria = tables.criteria_table(cohort)
    if len(cohort.cases) > 1 or several:
        lines = tables.summary_table(cohort, by_dice)
    else:
        lines = tables.rows_table(cohort, cohort.worst(best))
    by_structure = folded("By structure, worst first", table(*lines), shown=len(lines.rows) <= _LONG_TABLE)
    statistics = [section("Distributions", *_plots(cohort, by_dice), note(_BOXES))]
    statistics += [_comparisons(cohort)] if cohort.comparisons else []
    statistics += [section("Agreement of volumes", *_agreement(cohort))] if cohort.agreements else []
    worst = [section("Worst first", *_worst(cohort, figures))]
    return page(
        "Cross-validation report" if command else "Evaluation report",
        tables.definitions(cohort),
        *(section(title, bullets(listed), alert=True) for title, listed in alerts.items() if listed),
        cards(_headlines(cohort, best)),
        section("Criteria", table(*criteria)) if criteria.rows else "",
        section(
            "Summary",
            table(*tables.summary_table(cohort)),
            note(_MEANS),
            bullets(remarks(cohort)),
            by_structure,
            *((tag("h3", "To use the best method"), tag("pre", command)) if command else ()),
        ),
        *(statistics + worst if len(cohort.cases) > 1 else worst + statistics),
        section("What made the results", *(_origins(cohort, method) for method in cohort.ranking)),
        section("All measurements", *(_measurements(cohort, method) for method in cohort.ranking)),
    )


def _headlines(cohort: Cohort, best: str) -> Iterator[tuple[object, str]]:
    if len(cohort.results) > 1:
        yield best, f"best of {len(cohort.results)} by Dice"
    if judged := cohort.judged(best):
        yield tables.passes(judged), "structures pass"
    for metric in "dice", "surface_dice":
        yield METRICS[metric].text(cohort.spread(best, metric).mean), f"mean {METRICS[metric].title}"
    hd95 = Spread.of(row.structure.values["hd95"] for row in cohort.rows(best) if row.structure.in_truth)
    yield METRICS["hd95"].text(hd95.median), "median HD95 mm"
    counts = cohort.statuses(best)
    yield f"{counts['missed']} of {counts['ok'] + counts['missed']}", "structures missed"
    if counts["invented"]:
        yield counts["invented"], "structures invented"
    yield len(cohort.results[best]), "case" if len(cohort.results[best]) == 1 else "cases"


def _plots(cohort: Cohort, labels: Sequence[int]) -> Iterator[Html]:
    """A box for each method, or for each structure if there is one method. `labels` are worst first."""
    best = cohort.ranking[0]
    labels = [label for label in labels if cohort.scores(best, "dice", label)]

    def by_structure(metric: str) -> Html:
        values = [(cohort.structures[v], [*cohort.scores(best, metric, v).values()]) for v in labels]
        pooled = f"all {len(labels)}", [value for _, own in values for value in own]
        return box_plot(METRICS[metric].title, [pooled, *values[:_LONG_TABLE]])

    def by_method(metric: str, label: int | None = None) -> Html:
        groups = [(method, cohort.scores(method, metric, label).values()) for method in cohort.results]
        return box_plot(METRICS[metric].title, groups)

    if len(cohort.results) == 1:
        yield tag("div", *map(by_structure, COMPARED), class_="plots")
        shown = _LONG_TABLE
    else:
        yield tag("div", *map(by_method, COMPARED), class_="plots")
        shown = _MOST_PLOTS
        for label in labels[:shown]:
            pair = by_method("dice", label), by_method("modified_hausdorff", label)
            yield folded(cohort.structures[label], tag("div", *pair, class_="plots"))
    if len(labels) > shown:
        yield note(f"The {shown} structures of lowest Dice are plotted separately, of {len(labels)}.")


def _agreement(cohort: Cohort) -> Iterator[Html]:
    """The table, and the best method's Bland-Altman plots from the widest limits down."""
    lines, best = tables.agreement_table(cohort), cohort.ranking[0]
    yield folded("By structure", table(*lines), shown=len(lines.rows) <= _LONG_TABLE)
    yield note(_AGREEMENT)
    own = {label: found for (method, label), found in cohort.agreements.items() if method == best}
    labels = sorted(own, key=lambda label: -max(map(abs, own[label].limits_ml)) / own[label].truth_ml)
    plots = [
        bland_altman(
            cohort.structures[label] + f", {best}" * (len(cohort.results) > 1),
            cohort.scores(best, "result_ml", label),
            cohort.scores(best, "truth_ml", label),
            own[label],
        )
        for label in labels
    ]
    yield tag("div", *plots[:_MOST_PLOTS], class_="plots")
    if rest := plots[_MOST_PLOTS:]:
        yield folded(f"{len(rest)} more Bland-Altman plots", tag("div", *rest, class_="plots"))


def _origins(cohort: Cohort, method: str) -> Html:
    origins = cohort.origins.get(method, {})

    def each(fact: Callable[[Origin], Sequence[str]]) -> str:
        return ", ".join(sorted({word for origin in origins.values() for word in fact(origin)}))

    unchecked = [case for case in cohort.results[method] if case not in origins or not origins[case].checked]
    found = [case for case, origin in origins.items() if origin.leaks]
    verdicts = [f"{some(found)}."] * bool(found) + [f"Not known for {some(unchecked)}."] * bool(unchecked)
    facts = {
        "Version": each(lambda origin: [f"atlasfuse {origin.version}"]),
        "Method": each(lambda origin: [origin.recipe]),
        "Atlases": each(lambda origin: origin.atlases),
        "Cases without a provenance file": some([c for c in cohort.results[method] if c not in origins]),
        "Cases that are also an atlas": " ".join(verdicts) or "None.",
    }
    return table(("Results", method), [fact for fact in facts.items() if fact[1]], 2)


def _comparisons(cohort: Cohort) -> Html:
    others = folded("Other metrics", table(*tables.comparison_table(cohort, COMPARED[1:])))
    return section(
        "Paired tests", table(*tables.comparison_table(cohort, COMPARED[:1])), note(_TESTS), others
    )


def _worst(cohort: Cohort, figures: Sequence[tuple[Row, Html]]) -> Iterator[Html]:
    if len(cohort.cases) > 1:
        scores = [cohort.scores(method, "dice") for method in cohort.ranking]
        cases = sorted(cohort.cases, key=lambda case: scores[0].get(case, 0))[:_WORST_CASES]
        rows = [[case, *(f"{dice[case]:.3f}" if case in dice else "-" for dice in scores)] for case in cases]
        yield table(["Mean Dice of case", *cohort.ranking], rows)
    yield tag("p", key(_RESULT_COLOR, "result"), key(_TRUTH_COLOR, "truth"))
    for (method, case, structure), planes in figures:
        numbers = [f"{METRICS[m].title} {METRICS[m].text(structure.values[m])}" for m in ("dice", "hd95")]
        facts = [case, *[method] * (len(cohort.results) > 1), *numbers]
        status = f" ({'invented' if structure.invented else structure.status})" * (structure.status != "ok")
        yield figure(tag("b", structure.title, status), " · ", " · ".join(facts), planes=planes)


def _measurements(cohort: Cohort, method: str) -> Html:
    rows = cohort.worst(method) + [row for row in cohort.rows(method) if row.structure.status == "absent"]
    shown = rows[: _MOST_ROWS // len(cohort.results)]
    count = (
        f"{len(rows)} rows" if shown == rows else f"the worst {len(shown)} of {len(rows)} rows; CSV has all"
    )
    return folded(f"{method}: {count}", table(*tables.rows_table(cohort, shown, METRICS)))
