import pytest

from atlasfuse.core.sides import split_side


@pytest.mark.parametrize(
    "spelling",
    [
        "Lt Parotid",
        "L_Parotid",
        "Parotid (L)",
        "Left-Parotid",
        "ParotidLeft",
        "lh.Parotid",
        "Parotid_L",
        "LParotid",
        "ParotidL",
        "Parotid, left",
        "Parotid [LT]",
        "Parotid li",
        "Parotidleft",
        "LEFT Parotid",
        "Parotid Lt.",
        "LtParotid",
    ],
)
def test_spellings_of_one_side(spelling):
    assert split_side(spelling) == ("left", "Parotid")


@pytest.mark.parametrize(
    ("name", "side", "rest"),
    [
        ("ctx-rh-insula", "right", "ctx-insula"),
        ("OpticNrv_R_PRV03", "right", "OpticNrv_PRV03"),
        ("LN_Ax_L1_R", "right", "LN_Ax_L1"),
        ("rightkidney", "right", "kidney"),
        ("CA1R", "right", "CA1"),
        ("Hüftkopf rechts", "right", "Hüftkopf"),
    ],
)
def test_the_rest_is_kept(name, side, rest):
    assert split_side(name) == (side, rest)


@pytest.mark.parametrize(
    "name",
    [
        "Vertebra_L1",
        "L5",
        "L-spine",
        "VB_L",
        "Lung L+R",
        "Liver",
        "LNs",
        "Lung_RUL",
        "A_LAD",
        "Palatal cleft",
        "PTV re-plan",
        "Left",
        "RECTUM",
        "SPINAL",
        "Leftover",
        "Rückenmark",
        "Lèvres",
        "",
    ],
)
def test_names_without_a_side(name):
    assert split_side(name) == ("", name)
