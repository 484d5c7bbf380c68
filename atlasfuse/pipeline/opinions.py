"""Scoring with more than the atlases: a library's network, and a user's own through `--opinion`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.core.case import Case
from atlasfuse.core.inputs import Inputs, Probabilities
from atlasfuse.core.scores import LabelScores
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.learn.library.panel import Opinion, Panel, opinion_on
from atlasfuse.pipeline.library import Advice, advise
from atlasfuse.pipeline.prepare import Prepared
from atlasfuse.pipeline.stages import Aid, score_cases
from atlasfuse.quality.calibration import Calibration
from atlasfuse.refine.probabilities import read_proposal

_LEAST_AGREEMENT = 0.3  # Dice with the atlases; one that is flipped or of another scan has less


def score_with_opinions(
    inputs: Inputs, prepared: Prepared, recipe: Recipe, models: Path | None
) -> tuple[list[LabelScores], list[Calibration | None]]:
    """What a library learnt is for `auto`. The fixed methods stay as they are defined."""
    cases, given = prepared.cases, _read_opinions(inputs, prepared)
    advice: Sequence[Advice | None] = [None] * len(cases)
    if inputs.library and "registration" in prepared.notes and recipe.method == "auto":
        advice = advise(inputs.library, inputs, prepared)

    def combined(number: int, scores: LabelScores) -> LabelScores:
        scores = own.combined(scores) if (own := advice[number]) else scores
        return (
            _with_opinions(scores, cases[number], given[number], inputs.opinions) if given[number] else scores
        )

    aids = [Aid(own and own.model, partial(combined, number)) for number, own in enumerate(advice)]
    found = score_cases(cases, recipe, prepared.given, models, aids)
    return found, [
        own.calibration(each.details) if own else None for own, each in zip(advice, found, strict=True)
    ]


def _read_opinions(inputs: Inputs, prepared: Prepared) -> list[list[Opinion]]:
    """For each case."""
    present = sorted({value for case in prepared.cases for value in case.values[1:].tolist()})
    some = bool(prepared.notes.get("structures_left_out"))
    found: list[list[Opinion]] = [[] for _ in prepared.cases]
    for given in inputs.opinions:
        listed = _listed(given, inputs, [] if some else present, prepared.named)
        proposal = read_proposal(given.name, given.channels, prepared.grid, given.labels, listed)
        values = proposal.values.tolist()
        if (unknown := set(values[1:]) - set(present)) and (not some or not set(values) & set(present)):
            raise AtlasfuseError(
                f"{given.name} has label {min(unknown)}, and the atlases have {present}. "
                "Give the atlases' label for each channel as --channel-labels."
            )
        scores = proposal.scores(proposal.grid)
        for own, case in zip(found, prepared.cases, strict=True):
            own += filter(None, [opinion_on(case, scores, proposal.grid, values)])
    return found


def _with_opinions(
    scores: LabelScores, case: Case, opinions: Sequence[Opinion], given: Sequence[Probabilities]
) -> LabelScores:
    """They count as much as the atlases do, and as a library's network does."""
    panel = Panel(case, scores, opinions)
    _check(panel, case, given[0].name)
    weight = 1 / 3 if "network" in scores.details else 1 / 2
    mixed = panel.mixed(np.full(case.values.size, weight))
    return replace(mixed, details={**scores.details, "opinion_weight": round(weight, 3)})


def _listed(given: Probabilities, inputs: Inputs, present: Sequence[int], named: bool) -> Sequence[int]:
    """The structures that the channels stand for, unless they say so themselves."""
    if named and not given.labels and not inputs.table and len(present) != 1:
        raise AtlasfuseError(
            f"the atlases know their structures by name, and {given.name} by number. Give a --label-table "
            "with the network's numbers and the atlases' names."
        )
    fitting = (
        own for own in (sorted(set(inputs.table) - {0}), present) if len(given.channels) - len(own) in (0, 1)
    )
    return next(filter(None, fitting), ())


def _check(panel: Panel, case: Case, name: str) -> None:
    agreement = panel.agreement()
    for ballot in panel.ballots:
        own, theirs = ballot.atlases.code_map(), ballot.other.code_map()
        for code in np.flatnonzero(agreement < _LEAST_AGREEMENT):
            under = np.bincount(own[theirs == code], minlength=agreement.size)
            other = under.argmax()
            if (
                other not in (0, code)
                and agreement[other] < _LEAST_AGREEMENT
                and 2 * under[other] > np.sum(own == other)
            ):
                raise AtlasfuseError(
                    f"{name} has label {case.values[code]} where the atlases have {case.values[other]}. "
                    "Check its left and right, and give each channel's label as --channel-labels."
                )
    if (seen := agreement[np.isfinite(agreement)]).size and np.median(seen) < _LEAST_AGREEMENT:
        raise AtlasfuseError(
            f"{name} overlaps the atlases' result with a Dice of only {np.median(seen):.2f}. Check that "
            "it was made from this scan, in this orientation."
        )
    for code in np.flatnonzero(agreement < _LEAST_AGREEMENT):
        log.warning(
            "%s and the atlases agree on label %d with Dice %.2f only.",
            name,
            case.values[code],
            agreement[code],
        )
