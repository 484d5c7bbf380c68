"""The table's entries for patch labelling and contour refinement."""

from atlasfuse.catalog.base import PATCH_RADIUS, SEARCH_RADIUS, Option, Stage


def _length(name: str, text: str, low: float = 1e-6) -> Option:
    """In mm, for a mouse or a whale; the stages refuse what takes in too many voxels."""
    return Option(name, float, text, low, 1e4, length=True)


SEARCH = Option(
    "search", ("window", "region"), "Seek matches within the search radius, or in the whole region."
)
MATCHES = Option("matches", int, "How many of the nearest patches, over all atlases, vote.", low=1, high=100)
BANDWIDTH = Option(
    "bandwidth", ("squared", "paper"), "Scale patch distances by the smallest one squared, or as eq. 1 does."
)
MARGIN = _length("margin", "Label all within this many mm of the atlases' structures; 0: disputed voxels.", 0)
TREES = Option("trees", int, "Trees in each forest.", low=1, high=10_000)
FEATURES = Option("features", int, "Features tried at each split; 0: the square root of their number.")
CONTEXT = Option("context", bool, "Let the forest see position, smoothed intensities and the atlases' votes.")
SEED = Option("seed", int, "Seed of the forest's random choices.")
RHO = Option("rho", float, "The contour strength (0 to 1) that cuts a link to 1/e.", low=1e-3, high=1e6)
NOISE_VARIANCE = Option(
    "noise_variance", float, "Of the initial probabilities; more smooths more.", low=0.01, high=100
)
REACH = _length("reach", "How far, in mm, voxels are linked; by default 2.5 contour scales.")
CONTOUR_SCALE = _length("contour_scale", "The smallest half-disc's radius in mm; by default about a voxel.")
ACROSS_SLICES = Option(
    "across_slices", bool, "Link voxels of different axial slices, where they are in reach."
)
BALANCE = Option("balance", float, "Favour small structures, which smoothing shrinks; 0 does not.", high=1)
REGION_SIZE = _length("region_size", "The least width of a voting region in mm; by default 2 contour scales.")
BLUR_SIGMA = _length("blur_sigma", "The blur's width in mm; by default 0.6 contour scales.")

_AFFINITIES = {RHO: 0.15, REACH: None, CONTOUR_SCALE: None}

METHODS = [
    Stage(
        "nlm",
        "non-local means of patches",
        "atlasfuse.fusion.patches.nlm:non_local_means",
        "all",
        {
            PATCH_RADIUS: None,
            SEARCH_RADIUS: "3mm",
            SEARCH: "window",
            MATCHES: 10,
            BANDWIDTH: "squared",
            MARGIN: 0,
        },
        paper={SEARCH: "region", BANDWIDTH: "paper", MARGIN: 4},
    ),
    Stage(
        "rf",
        "random forests on patches",
        "atlasfuse.fusion.patches.forest:random_forest",
        "all",
        {PATCH_RADIUS: None, TREES: 40, FEATURES: 0, CONTEXT: True, MARGIN: 0, SEED: 0},
        paper={TREES: 500, FEATURES: 12, CONTEXT: False, MARGIN: 4},
    ),
]
REFINEMENTS = [
    Stage(
        "gp",
        "contour-driven Gaussian process",
        "atlasfuse.refine.gp:gaussian_process",
        "target",
        {**_AFFINITIES, NOISE_VARIANCE: 6, ACROSS_SLICES: True, BALANCE: 0.1},
        paper={RHO: 0.1, REACH: 18, NOISE_VARIANCE: 1, ACROSS_SLICES: False, BALANCE: 0},
        bytes_per_voxel=450,
    ),
    Stage(
        "spectral",
        "a vote in each of the regions that contours enclose",
        "atlasfuse.refine.spectral:spectral_vote",
        "target",
        {**_AFFINITIES, REGION_SIZE: None},
        paper={RHO: 0.1},
    ),
    Stage(
        "blur",
        "Gaussian blur, a control that ignores the image",
        "atlasfuse.refine.blur:blur",
        "none",
        {BLUR_SIGMA: None, BALANCE: 0.1},
    ),
]
