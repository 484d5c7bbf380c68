"""Atlas-to-target registration: a search, block matching and gradient ascent. `pair` has the steps in order.

Everything here is indexed on canonical grids and uses rounded geometry, so that no result depends on how a
file was stored. Lengths are shares of the structures' size, so that none depends on the anatomy's scale.
"""
