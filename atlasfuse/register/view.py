"""What the discrete steps compare: a template from the atlas, and a scene from the target."""

from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.register.descriptors import describe
from atlasfuse.register.guide import Guide
from atlasfuse.register.scan import Lattice, Scan
from atlasfuse.register.transform import Transform
from atlasfuse.register.zone import Zone


@dataclass(frozen=True, eq=False)
class View:
    target: Scan
    atlas: Scan
    zone: Zone
    guide: Guide | None = None
    detail: float = 1  # a factor on the number of voxels across the structures, in block matching
    guidance: float = 0.35  # the weight of the guide, beside 1 for the images

    def described(self, transform: Transform | None, lattice: Lattice, *, slopes: bool = False) -> Array:
        """Descriptors on a lattice of the target: the atlas's through `transform`, or else the target's."""
        scan = self.atlas if transform else self.target
        return describe(scan.sample(transform or Transform(np.eye(4)), lattice), lattice, slopes=slopes)

    def scene(self, lattice: Lattice, *, slopes: bool = False) -> Array:
        scene = self.described(None, lattice, slopes=slopes)
        return (
            np.concatenate([self.guide.scene(lattice) * self.guidance**0.5, scene]) if self.guide else scene
        )

    def template(self, transform: Transform, lattice: Lattice, *, slopes: bool = False) -> Array:
        template = self.described(transform, lattice, slopes=slopes)
        if not self.guide:
            return template
        labels = self.guide.template(self.zone.sketch, transform.after(lattice.matrix), lattice.shape)
        return np.concatenate([labels * self.guidance**0.5, template])
