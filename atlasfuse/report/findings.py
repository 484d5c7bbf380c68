"""What a reader of an evaluation must be told in words: each thing once, with its structures named."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from atlasfuse.evaluate.cohort import Cohort, Origin, Spread
from atlasfuse.evaluate.metrics import Measurement

_KINDS: dict[str, Callable[[Measurement], bool]] = {
    "Missed, and counted as Dice 0": lambda s: s.status == "missed",
    "Invented, and counted as Dice 0": lambda s: s.invented,
    "Never contoured in the truth, and left out": lambda s: s.status == "extra" and not s.invented,
    "Listed in the result, but empty": lambda s: "result" in s.empty,
    "Listed in the truth, but empty": lambda s: "truth" in s.empty,
}


def some(names: Collection[str], most: int = 10) -> str:
    """A list for a sentence."""
    return ", ".join([*names][:most]) + f" and {len(names) - most} more" * (len(names) > most)


def remarks(cohort: Cohort) -> list[str]:
    """What was missed, invented, empty or left out, of each method where they differ."""
    methods = defaultdict(list)
    for method in cohort.ranking:
        for sentence in _remarks_on(cohort, method):
            methods[sentence].append(method)
    return [
        *(text if own == cohort.ranking else f"{', '.join(own)}: {text}" for text, own in methods.items()),
        *cohort.notes,
    ]


def _remarks_on(cohort: Cohort, method: str) -> Iterator[str]:
    rows = cohort.rows(method)
    for kind, applies in _KINDS.items():
        cases = defaultdict(list)
        for row in rows:
            if applies(row.structure):
                cases[row.structure.title].append(row.case)
        if cases:
            listed = (
                f"{title} ({some(own, 3)})" if cohort.cases[1:] else title for title, own in cases.items()
            )
            yield f"{kind}: {', '.join(listed)}."


def cautions(cohort: Cohort) -> list[str]:
    """Why the scores may mislead."""
    methods = defaultdict(list)
    for method, origins in cohort.origins.items():
        if own := {case: origin for case, origin in origins.items() if origin.leaks}:
            listed = some([f"{case} {_leak(origin)}" for case, origin in own.items()])
            others = Spread.of(v for case, v in cohort.scores(method, "dice").items() if case not in own)
            whose = f" for {method}" * (len(cohort.results) > 1)
            methods[listed].append(
                f" The other cases' mean Dice is {others.mean:.3f}{whose}." * bool(others.n)
            )
    return [
        *(
            f"A test patient is also an atlas, so the scores are too good: {listed}.{''.join(means)} "
            "Take that atlas out and segment again."
            for listed, means in methods.items()
        ),
        *cohort.warnings,
    ]


def _leak(origin: Origin) -> str:
    verb = "is" if origin.same_as_target else "has the PatientID of"
    return f"{verb} the atlas {' and '.join(origin.same_as_target or origin.same_patient)}"
