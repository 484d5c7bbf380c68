"""Which structures a job is about: `--structures`, `--skip`, and what is left out without them."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from atlasfuse.core.layers import label_map, labels_in, present_labels, relabel
from atlasfuse.core.naming import name_key, structure_key
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.errors import AtlasfuseError, log

TARGET, EQUIPMENT, HELPER = "target volume", "equipment", "planning helper"
SKIPPED, NOT_ASKED = "skipped", "not asked for"

# By DICOM's RT ROI Interpreted Type. AVOIDANCE is not here, since many clinics give it to their organs.
_KINDS = {
    **dict.fromkeys(("GTV", "CTV", "ITV", "PTV", "TREATED_VOLUME", "IRRAD_VOLUME"), TARGET),
    **dict.fromkeys(
        ("SUPPORT", "FIXATION", "BOLUS", "DEVICE", "BRACHY_CHANNEL", "BRACHY_ACCESSORY"), EQUIPMENT
    ),
    **dict.fromkeys(("BRACHY_SRC_APP", "BRACHY_CHNL_SHLD"), EQUIPMENT),
    **dict.fromkeys(("DOSE_REGION", "DOSE_MEASUREMENT", "CONTROL", "MARKER", "ISOCENTER"), HELPER),
    **dict.fromkeys(("REGISTRATION", "CONTRAST_AGENT", "PRV"), HELPER),
}
# By name, after AAPM TG-263, which starts a helper's with z or an underscore.
_NAMES = {
    TARGET: re.compile(r"[GCPI]TV|(?i:(?<![a-z])(?:i|hr|ir|opt)?[gcpi]tv|tumou?r)"),
    EQUIPMENT: re.compile(r"(?i)couch|(?<!em)bolus|table.?top|head.?rest|vac.?(?:bag|lok)|breast.?board"),
    HELPER: re.compile(
        r"^(?:z[A-Z]|[zZ]+[\W\d_]|zz|_)|PRV|(?<=[a-z])Opti?$"
        r"|(?i:(?<![a-z])(?:prv|(?:iso)?dose|avoid)|\d ?c?gy(?![a-z])"
        r"|[\W_]opti?[\W\d_]*$|^opti?[\W_](?!n|chi|tr|rad|dis|can)|isocent|art[ei]fact|override|fiducial|dummy)"
    ),
}
# Anatomy has rings, shells and tables too, so these words count only where the name holds nothing else.
_PLAIN_WORDS = {
    EQUIPMENT: re.compile(r"tables?|rails?|wires?|bbs?|clips?|markers?"),
    HELPER: re.compile(r"rings?|shells?|opti?|help|helper|tuning|hot|cold|hotspot|boost|iso|te?mp|test|nt"),
}
_FILLERS = re.compile(r"[a-z]|mm|cm|in|out|inner|outer|high|mid|low|left|right|post|ant|sup|inf|spot|scar")
_NODE_LEVEL = re.compile(
    r"(?i)(?:ctv.?)?(?:lns?[\W_]|(?:ln.?|n.?|neck.?)?(?:level|lvl).?[ivx\d]|(?:[lr][\W_])?(?:level|lvl))"
)


def not_anatomy(structure: Structure) -> str | None:
    """What a structure is, if it belongs to one patient's treatment and so is no use as an atlas."""
    name = structure.name
    if _NODE_LEVEL.match(name) and not re.search(r"(?i)[gpi]tv|\d\d\d|[4-7]\d", name):  # no dose level
        return None  # even as a CTV, a lymph-node level is drawn by anatomy
    if structure.kind in _KINDS:
        return _KINDS[structure.kind]
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for word in words if not _FILLERS.fullmatch(word)]
    found = [what for what, pattern in _NAMES.items() if pattern.search(name)]
    found += [what for what, plain in _PLAIN_WORDS.items() if words and all(map(plain.fullmatch, words))]
    return next(iter(found), None)


@dataclass(frozen=True)
class Selection:
    """Each entry is a label value, a name or a pattern such as `LN_*`, or several with commas between."""

    structures: Sequence[str | int] = ()  # only these, or "all"; by default, all that are anatomy
    skip: Sequence[str | int] = ()

    def left_out(self, structures: Mapping[int, Structure]) -> dict[int, str]:
        """Those of these structures that are not wanted, and why."""
        if self.structures:
            asked = set().union(*_matches(self.structures, structures).values())
            reasons = dict.fromkeys(structures.keys() - asked, NOT_ASKED)
        else:
            reasons = {label: what for label, each in structures.items() if (what := not_anatomy(each))}
        skipped = set().union(*_matches(self.skip, structures).values())
        return dict(sorted((reasons | dict.fromkeys(skipped, SKIPPED)).items()))

    def check(self, structures: Mapping[int, Structure]) -> None:
        """Refuse a misspelt name or a choice that leaves nothing, given all the structures of a job."""
        names = _listing([each.name or str(label) for label, each in structures.items()], 30)
        for entry, found in _matches(self.structures, structures).items():
            if not found:
                raise AtlasfuseError(f"--structures: nothing is called {entry!r}. There are {names}.")
        for entry, found in _matches(self.skip, structures).items():
            if not found:
                log.warning("--skip: nothing is called %r.", entry)
        if structures and len(self.left_out(structures)) == len(structures):
            raise AtlasfuseError(
                f"every structure is skipped, or belongs to one patient's treatment: {names}. "
                "Name those that you want with --structures."
            )

    def apply(self, segmentations: Sequence[Segmentation]) -> tuple[list[Segmentation], dict[str, str]]:
        """Check the choice and make it, after `naming.unify`. Also says what is left out and why."""
        described = {label: own for each in segmentations for label, own in each.structures.items()}
        if not (self.structures or self.skip or self.left_out(described)):
            return list(segmentations), {}
        labels = {
            v for each in segmentations for v in (each.structures if each.named else present_labels(each))
        }
        known = {label: described.get(label, Structure("")) for label in sorted(labels)}
        self.check(known)
        dropped = self.left_out(known)
        reasons = {known[label].name or str(label): reason for label, reason in dropped.items()}
        if unasked := [name for name, reason in reasons.items() if reason not in (SKIPPED, NOT_ASKED)]:
            log.info("Left out, as not anatomy: %s. --structures can ask for them.", _listing(unasked, 30))
        return [without(each, dropped) for each in segmentations], reasons


EVERYTHING = Selection(["all"])


def without(segmentation: Segmentation, labels: Collection[int]) -> Segmentation:
    """With background in place of these labels."""
    layers = []
    for layer in segmentation.layers:
        held = labels_in(layer.array)
        if kept := {label: label for label in held if label not in labels}:
            layers.append(layer if len(kept) == len(held) else relabel(layer, kept).trimmed())
    structures = {label: own for label, own in segmentation.structures.items() if label not in labels}
    return replace(segmentation, layers=tuple(layers or [label_map(segmentation, ())]), structures=structures)


def _matches(entries: Sequence[str | int], structures: Mapping[int, Structure]) -> dict[str, set[int]]:
    """The labels that each entry stands for. A name may hold a comma, so an entry is first tried whole."""

    def meant(word: str) -> set[int]:
        return {
            label
            for label, each in structures.items()
            if word.lower() in ("all", str(label))
            or any(key(word) == key(each.name) for key in (name_key, structure_key))
            or fnmatch.fnmatchcase(_spaced(each.name), _spaced(word))
        }

    texts = [str(entry).strip() for entry in entries]
    words = [
        w.strip() for text in texts for w in ([text] if "," in text and meant(text) else text.split(","))
    ]
    return {word: meant(word) for word in words if word}


def _spaced(name: str) -> str:
    """For patterns, where `*_L` must not match `Spinal_Canal`."""
    return re.sub(r"[\s_.]+|-(?![^\[]*\])", "_", name.casefold())


def _listing(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f", and {len(names) - most} more" * (len(names) > most)
