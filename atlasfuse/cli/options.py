"""The options that `fuse`, `refine`, `segment` and `batch` share, most of them made from the method table."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import click

from atlasfuse.catalog import DEFAULT_METHOD, METHODS, MRF_MODES, OPTIONS, REFINEMENTS, STAGES, Recipe
from atlasfuse.catalog.base import Option, Stage
from atlasfuse.cli.common import PATH, Decorator, combined
from atlasfuse.core.radius import Radius
from atlasfuse.runtime.workers import Workers

T = TypeVar("T")


def stage_option(
    flag: str, stages: Iterable[Stage], default: str | None, name: str | None = None, text: str = ""
) -> Decorator:
    """An option that chooses among entries of the method table."""
    summaries = {stage.name: stage.summary for stage in stages}
    words = ["none", *summaries] if default == "none" else [*summaries]
    return click.option(
        *(flag, name) if name else (flag,),
        type=click.Choice(words, case_sensitive=False),
        default=default,
        show_default=True,
        metavar="NAME",
        help=text or "; ".join(f"{word}: {summary}" for word, summary in summaries.items()) + ".",
    )


def _setting(option: Option) -> Decorator:
    users: dict[Any, list[str]] = {}
    for stage in STAGES.values():
        if option in stage.defaults:
            users.setdefault(stage.defaults[option], []).append(stage.name)
    defaults = "; ".join(", ".join(names) + ("" if v is None else f": {v}") for v, names in users.items())
    text = f"{option.help}  [{defaults}]"
    if option.kind is bool:
        return click.option(f"{option.flag}/--no-{option.flag[2:]}", default=None, help=text)
    words = "|".join(option.kind) if isinstance(option.kind, tuple) else None
    return click.option(
        option.flag, metavar=words or {Radius: "R", int: "N"}.get(option.kind, "X"), help=text
    )


def _labels(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    label: Any = click.IntRange(0, (1 << 32) - 1)
    return None if text is None else [label(word, param, ctx) for word in text.split(",")]


target_option = click.option(
    "--target", type=PATH, multiple=True, metavar="IMAGE", help="The scan to label; repeat for more channels."
)
atlas_options = combined(
    click.option(
        "--atlases", type=PATH, metavar="SET", help="A folder with images/ and labels/, a CSV, or a library."
    ),
    click.option(
        "--atlas", type=PATH, nargs=2, multiple=True, metavar="IMAGE LABELS", help="One atlas; repeat."
    ),
)
naming_options = combined(
    click.option("--label-table", type=PATH, metavar="FILE", help="Names and colours of the labels."),
    click.option("--aliases", type=PATH, metavar="CSV", help="Other names that atlases give a structure."),
)
selection_options = combined(
    click.option(
        "--structures",
        multiple=True,
        metavar="A,B",
        help="Only these names, values or patterns such as 'LN_*'; or all.",
    ),
    click.option("--skip", multiple=True, metavar="A,B", help="Leave these structures out."),
)
constraint_options = combined(
    click.option("--mask", type=PATH, metavar="MASK", help="Label only here; the rest is background."),
    click.option(
        "--exclude",
        type=(str, PATH),
        multiple=True,
        metavar="LABEL MASK",
        help="Keep a label, by value or name, out of a mask; repeat.",
    ),
)
input_options = combined(target_option, atlas_options, naming_options, selection_options, constraint_options)

channel_labels_option = click.option(
    "--channel-labels",
    callback=_labels,
    metavar="0,1,...",
    help="The label of each volume in P; 0 is background.  [default: the label table's, or 1, 2, ...]",
)
opinion_options = combined(
    click.option(
        "--opinion",
        type=PATH,
        metavar="P",
        help="Your own network's probabilities: nnU-Net's .npz, or volumes.",
    ),
    channel_labels_option,
)

roi_option = click.option(
    "--roi",
    metavar="bone|MASK",
    help="For nlm and rf with unregistered atlases: find the region by matching bone, or in this mask.",
)

mrf_option = stage_option("--mrf", MRF_MODES.values(), "none")
setting_options = combined(
    click.option(
        "--select", type=click.IntRange(1), metavar="N", help="Use only the N most similar atlases."
    ),
    click.option(
        "--preset",
        type=click.Choice(["default", "paper"], case_sensitive=False),
        default="default",
        help="paper: the published settings of the MRF, nlm, rf and gp.",
    ),
    *map(_setting, OPTIONS.values()),
)
recipe_options = combined(
    stage_option("--method", METHODS.values(), DEFAULT_METHOD),
    mrf_option,
    stage_option("--refine", REFINEMENTS.values(), "none"),
    setting_options,
)

flatten_option = click.option(
    "--flatten", is_flag=True, help="Where structures overlap, let the smaller win."
)
force_option = click.option(
    "--force",
    is_flag=True,
    help="Write a result that does not fit, or replace labels that atlasfuse did not write or that were "
    "edited since.",
)
add_to_option = click.option(
    "--add-to", type=PATH, metavar="RS", help="The RTSTRUCT also holds this structure set's ROIs, untouched."
)
output_options = combined(
    click.option(
        "-o",
        "--output",
        type=PATH,
        required=True,
        metavar="LABELS",
        help="A label map, a .seg.nrrd, a folder for masks, a .dcm for an RTSTRUCT, or a .seg.dcm.",
    ),
    click.option("--save-probabilities", type=PATH, metavar="DIR", help="One file per label, summing to 1."),
    click.option(
        "--save-uncertainty",
        type=PATH,
        metavar="FILE",
        help="The chance that a voxel's label is wrong; after gp, the posterior variance.",
    ),
    click.option("--save-contours", type=PATH, metavar="FILE", help="The contours that refinement found."),
    click.option("--report", type=PATH, metavar="HTML", help="Pictures and quality of the result."),
    add_to_option,
    flatten_option,
    force_option,
)


def take(kind: type[T], options: dict[str, Any]) -> T:
    """Build a dataclass from the options that are named as its fields are, and remove them."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: options.pop(name) for name in names if name in options})


def take_recipe(options: dict[str, Any]) -> Recipe:
    options["options"] = {name: options.pop(name, None) for name in OPTIONS}
    return take(Recipe, options)


def run_fusion(workers: Workers, options: dict[str, Any], *, register: bool = False) -> None:
    """The body of `fuse`, `segment` and `refine`."""
    recipe = take_recipe(options)
    from atlasfuse.jobs.fuse import fuse_files
    from atlasfuse.jobs.request import Request
    from atlasfuse.jobs.save import OutputPaths
    from atlasfuse.register.settings import Alignment

    alignment = take(Alignment, options) if register else None
    fuse_files(take(Request, options), recipe, take(OutputPaths, options), workers, alignment)
