"""The table's entries for label fusion and the MRF."""

from atlasfuse.catalog.base import PATCH_RADIUS, SEARCH_RADIUS, Option, Stage

SIMILARITY = Option(
    "similarity", ("msd", "ncc", "mi"), "Mean squared difference, correlation or mutual information."
)
GAIN = Option("gain", float, "Power that sharpens the similarity weights; 0 makes them equal.", high=100)
WINDOW = Option("window", PATCH_RADIUS.kind, "Half-width of the window of the local weights.")
ALPHA = Option("alpha", float, "Joint fusion: ridge added to the error matrix.", high=1e6)
BETA = Option("beta", float, "Joint fusion: power of the error matrix.", high=10)

_GLOBAL = {SIMILARITY: "msd", GAIN: 3.0}
_LOCAL = {SIMILARITY: "msd", GAIN: 2.0, WINDOW: "2"}
_VOTE = "atlasfuse.fusion.voting:vote"

METHODS = [
    Stage("mv", "majority voting", _VOTE, "none", fixed={"weighting": "equal"}),
    Stage("gwv", "globally weighted voting", _VOTE, "all", _GLOBAL, fixed={"weighting": "global"}),
    Stage("lwv", "locally weighted voting", _VOTE, "all", _LOCAL, fixed={"weighting": "local"}),
    Stage(
        "jlf",
        "joint label fusion",
        "atlasfuse.fusion.joint:joint_fusion",
        "all",
        {PATCH_RADIUS: "2", SEARCH_RADIUS: "3", ALPHA: 0.1, BETA: 2.0},
    ),
]
MRF_MODES: list[Stage] = []
