"""The training loop: its schedule, its time budget and its checkpoints."""

import importlib.util
import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError
from atlasfuse.learn.network.model import Model, Plan
from atlasfuse.learn.network.patches import Teacher, batch
from atlasfuse.learn.network.prior import Prior
from atlasfuse.learn.network.scans import Scan
from atlasfuse.runtime.workers import Workers

CHECKPOINT_SECONDS = 60.0
_WARM = 0.03  # of the run, in which the learning rate rises
_SETTLED = 0.75  # from here on, normalisation uses its running averages, as it does on a target


def can_train() -> bool:
    """Is PyTorch installed?"""
    return importlib.util.find_spec("torch") is not None


def train(
    scans: Sequence[Scan],
    plan: Plan,
    *,
    priors: Sequence[Prior] = (),
    steps: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    start: Model | None = None,
    resume: Mapping[str, Array] | None = None,
    checkpoint: Callable[[dict[str, Array]], None] | None = None,
    workers: Workers | None = None,
) -> Model:
    """Train for `steps` (the plan's by default), from the weights of `start` or else from random ones.

    A guided plan needs `priors`: for each scan, one that has not seen its labels.
    If the steps would take more than `seconds`, the schedule is run through in that time instead.
    `checkpoint` is given arrays now and then. The same call with those as `resume` carries on from there
    and, unless time cuts it short, ends with the same weights.
    """
    if not can_train():
        raise AtlasfuseError("training a network needs PyTorch: pip install 'atlasfuse[train]'.")
    from atlasfuse.learn.network.learner import Learner, running_on

    workers, steps = workers or Workers(), max(plan.steps if steps is None else steps, 1)
    limit = math.inf if seconds is None else max(seconds, 1e-9)
    teachers = workers.map(
        lambda i: Teacher(scans[i], plan, priors[i] if plan.guided else None), range(len(scans))
    )
    state = dict(resume or (start.weights if start else initial_weights(plan, seed)))
    step, spent = int(state.pop("step", 0)), float(state.pop("seconds", 0))
    with running_on(workers.threads):
        learner = Learner(plan, state)
        saved = time.monotonic()
        began = saved - spent
        while (done := max(step / steps, spent / limit)) < 1:
            examples = batch(teachers, np.random.default_rng([seed, step]))
            rate = min((done + 1 / steps) / _WARM, 1, (1 - done) / 0.8)
            if not math.isfinite(learner.learn(examples, step, rate, done >= _SETTLED)):
                raise AtlasfuseError("the network's training diverged. Train again with another seed.")
            step, spent = step + 1, time.monotonic() - began
            if workers.progress:
                workers.progress("training", min(max(step, int(done * steps)), steps - 1), steps)
            if checkpoint and time.monotonic() - saved >= CHECKPOINT_SECONDS:
                checkpoint(learner.arrays() | {"step": np.array(step), "seconds": np.array(spent)})
                saved = time.monotonic()
    if workers.progress:
        workers.progress("training", steps, steps)
    arrays = learner.arrays()
    return Model(plan, {name: arrays[name] for name, _ in plan.shapes()})


def initial_weights(plan: Plan, seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    weights = {}
    for name, shape in plan.shapes():
        if len(shape) > 1:
            weights[name] = random.normal(size=shape) / math.sqrt(math.prod(shape[1:]))
        else:
            weights[name] = np.full(shape, float(name.endswith((".gain", ".variance"))))
    for group in range(len(plan.classes)):
        if plan.guided:  # it starts by saying what the prior says
            weights[f"head{group}.matrix"] *= 0.1
            weights[f"hint{group}.matrix"] *= 0.5 * math.sqrt(plan.widths[1])
        else:  # most voxels are background
            weights[f"head{group}.bias"][0] = 3
    return {name: array.astype(np.float32) for name, array in weights.items()}
