"""Label fusion: weights, voting, shape averaging, STAPLE, joint fusion and the MRF."""
