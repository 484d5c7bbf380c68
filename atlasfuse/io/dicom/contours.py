"""Between a slice's pixels and the polygons around them. Pixel centres lie at whole coordinates."""

from collections.abc import Sequence

import numpy as np

from atlasfuse.core.volume import Array

# The directions of travel around a pixel, in order. The pixel lies to the left of each.
_HEADINGS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
_STARTS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])  # the corner that each of these edges leaves


def fill(polygons: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The pixels whose centres lie inside an odd number of the (N, 2) polygons."""
    start = np.concatenate(polygons)
    end = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    # The two sides of a keyhole's channel must round alike, so every edge runs the same way.
    upward = (start[:, 1] < end[:, 1])[:, None]
    low, high = np.where(upward, start, end), np.where(upward, end, start)
    first, stop = (np.ceil(side[:, 1].clip(0, shape[1])).astype(np.intp) for side in (low, high))
    counts = stop - first
    edges = np.repeat(np.arange(len(start)), counts)
    rows = np.arange(edges.size) - (np.cumsum(counts) - counts - first)[edges]
    low, rise = low[edges], (high - low)[edges]
    crossings = low[:, 0] + (rows - low[:, 1]) / rise[:, 1] * rise[:, 0]
    flips = np.zeros((shape[1], shape[0] + 1), np.uint8)
    np.bitwise_xor.at(flips, (rows, np.ceil(crossings.clip(0, shape[0])).astype(np.intp)), 1)
    return np.bitwise_xor.accumulate(flips, axis=1)[:, :-1].T.view(bool)


def trace(mask: Array) -> list[Array]:
    """One polygon along the pixels' edges for each island of a 2D mask.

    A hole is joined to its island's outline by a channel of no width (DICOM's keyhole). So no polygon
    overlaps another, and readers that unite a slice's polygons agree with those that take their XOR.
    """
    padded = np.pad(mask, 1)
    pixels, headings, following = _edges(padded)
    points = (pixels + _STARTS[headings] - 1.5).tolist()
    places = _keys(pixels, headings, padded.shape)
    successors = following.tolist()
    for loop in _loops(successors):
        # A loop's first edge lies furthest toward x = 0. If the mask goes on beyond it, this is a hole.
        edge = min(loop, key=lambda e: (headings[e] % 2 == 0, points[e][0]))
        if headings[edge] == 1:
            x, y = pixels[edge]
            shore = np.flatnonzero(~padded[:x, y])[-1] + 1
            # The edge there runs the other way, so it is its end that lies level with the hole's start.
            other = following[np.searchsorted(places, _keys(np.array([[shore, y]]), 3, padded.shape))[0]]
            points += [points[edge], points[other]]
            successors += [successors[edge], successors[other]]
            successors[edge], successors[other] = len(points) - 1, len(points) - 2
    corners = np.array(points)
    return [_without_straights(corners[loop]) for loop in _loops(successors)]


def _keys(pixels: Array, headings: Array | int, shape: tuple[int, ...]) -> Array:
    return (pixels[:, 0] * shape[1] + pixels[:, 1]) * 4 + headings


def _edges(padded: Array) -> tuple[Array, Array, Array]:
    """Each boundary edge's pixel and heading, in order of `_keys`, and the edge that follows it."""
    outward = np.roll(_HEADINGS, 1, axis=0)
    exposed = np.stack([padded & ~np.roll(padded, tuple(-side), (0, 1)) for side in outward], -1)
    x, y, headings = np.unravel_index(np.flatnonzero(exposed), exposed.shape)
    pixels = np.column_stack([x, y])
    ahead = pixels + _HEADINGS[headings]
    diagonal = ahead + outward[headings]
    # Turn left round this pixel, go straight on, or turn right; pixels that touch by a corner stay apart.
    turn = np.where(padded[tuple(ahead.T)], padded[tuple(diagonal.T)].astype(int), -1)
    owners = np.choose(turn[:, None] + 1, [pixels, ahead, diagonal])
    following = _keys(owners, (headings - turn) % 4, padded.shape)
    return pixels, headings, np.searchsorted(_keys(pixels, headings, padded.shape), following)


def _loops(successors: list[int]) -> list[list[int]]:
    loops, seen = [], bytearray(len(successors))
    for edge in range(len(successors)):
        loop = []
        while not seen[edge]:
            seen[edge] = True
            loop.append(edge)
            edge = successors[edge]
        if loop:
            loops.append(loop)
    return loops


def _without_straights(polygon: Array) -> Array:
    leaving = np.sign(np.roll(polygon, -1, axis=0) - polygon)
    return polygon[(leaving != np.roll(leaving, 1, axis=0)).any(1)]
