"""The table's entries for label fusion and the MRF."""

from atlasfuse.catalog.base import PATCH_RADIUS, SEARCH_RADIUS, Option, Stage

SIMILARITY = Option(
    "similarity", ("msd", "ncc", "mi"), "Mean squared difference, correlation or mutual information."
)
GAIN = Option("gain", float, "Power that sharpens the similarity weights; 0 makes them equal.", high=100)
WINDOW = Option("window", PATCH_RADIUS.kind, "Half-width of the window of the local weights.")
ALPHA = Option("alpha", float, "Joint fusion: ridge added to the error matrix.", high=1e6)
BETA = Option("beta", float, "Joint fusion: power of the error matrix.", high=10)
STAPLE_REGION = Option(
    "staple_region", ("disputed", "all"), "The voxels from which STAPLE rates the atlases."
)
ITERATIONS = Option("iterations", int, "The most rounds of STAPLE's expectation maximisation.", high=10_000)
SMOOTH_WEIGHT = Option("smooth_weight", float, "MRF: weight of smoothness, the paper's lambda.", high=1e6)
PRIOR_WEIGHT = Option("prior_weight", float, "MRF: weight of the neighbourhood prior, its beta.", high=1e6)
NEIGHBORS = Option("neighbors", ("6", "18", "26"), "MRF: neighbours of a voxel.")
SCALING = Option(
    "scaling",
    ("scores", "paper"),
    "MRF: costs from scores and neighbours by distance, or the equations as printed.",
)
EDGE_SENSITIVITY = Option(
    "edge_sensitivity", float, "MRF: how much smoothing relaxes at the target's edges; 0: not at all."
)

# The measures have different ranges, so each has its own gain.
DEFAULT_GAINS = {
    ("global", "msd"): 2.0,
    ("global", "ncc"): 2.0,
    ("global", "mi"): 3.0,
    ("local", "msd"): 1.0,
    ("local", "ncc"): 2.0,
    ("local", "mi"): 3.0,
}
DEFAULT_WINDOW = "2"

_GLOBAL = {SIMILARITY: "msd", GAIN: None}
_LOCAL = {**_GLOBAL, WINDOW: DEFAULT_WINDOW}
_VOTE = "atlasfuse.fusion.voting:vote"
_SHAPE = "atlasfuse.fusion.shape:average_shapes"
_MRF = "atlasfuse.fusion.mrf:regularise"
# Plain smoothing shrinks structures about as much as it tidies them; at edges it must let go to gain.
_SMOOTH = {SMOOTH_WEIGHT: 0.4, NEIGHBORS: "6", SCALING: "scores", EDGE_SENSITIVITY: 4.0}
_FULL = {**_SMOOTH, SMOOTH_WEIGHT: 0.3, PRIOR_WEIGHT: 0.15}
_PAIRWISE = {**_SMOOTH, SMOOTH_WEIGHT: 0.1, PRIOR_WEIGHT: 0.5, EDGE_SENSITIVITY: 0.0}
_PAPER_SMOOTH = {SMOOTH_WEIGHT: None, SCALING: "paper", EDGE_SENSITIVITY: 0.0}  # the method sets the weights
_PAPER_FULL = {**_PAPER_SMOOTH, PRIOR_WEIGHT: None}

METHODS = [
    Stage(
        "auto",
        "learns from the atlases how other methods err",
        "atlasfuse.learn.auto:apply",
        "optional",
        fit="atlasfuse.learn.auto.training:fit",
        bytes_per_voxel=120,
        most_fixed_bytes=320e6,
    ),
    Stage("mv", "majority voting", _VOTE, "none", fixed={"weighting": "equal"}),
    Stage("gwv", "globally weighted voting", _VOTE, "all", _GLOBAL, fixed={"weighting": "global"}),
    Stage("lwv", "locally weighted voting", _VOTE, "all", _LOCAL, fixed={"weighting": "local"}),
    Stage("sba", "shape-based averaging", _SHAPE, "none", fixed={"weighting": "equal"}),
    Stage("gwsba", "globally weighted sba", _SHAPE, "all", _GLOBAL, fixed={"weighting": "global"}),
    Stage("lwsba", "locally weighted sba", _SHAPE, "all", _LOCAL, fixed={"weighting": "local"}),
    Stage(
        "prior",
        "the MRF's pairwise terms alone",
        "atlasfuse.fusion.mrf:pairwise_only",
        "optional",
        _PAIRWISE,
        _PAPER_FULL,
    ),
    Stage(
        "staple",
        "multi-label STAPLE",
        "atlasfuse.fusion.staple:staple",
        "none",
        {STAPLE_REGION: "disputed", ITERATIONS: 30},
    ),
    Stage(
        "jlf",
        "joint label fusion",
        "atlasfuse.fusion.joint:joint_fusion",
        "all",
        {PATCH_RADIUS: "2", SEARCH_RADIUS: "3", ALPHA: 0.1, BETA: 2.0},
        bytes_per_voxel=220,
    ),
]
MRF_MODES = [
    Stage(
        "smooth",
        "penalise label changes between neighbours",
        _MRF,
        "none",
        _SMOOTH,
        _PAPER_SMOOTH,
        bytes_per_voxel=200,
    ),
    Stage(
        "full",
        "and pairs of labels that the atlases lack",
        _MRF,
        "optional",
        _FULL,
        _PAPER_FULL,
        bytes_per_voxel=350,
    ),
]
