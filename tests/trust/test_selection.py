"""Which structures are carried from atlases to a target."""

import json

import numpy as np
import pytest
from cases import head, like, mean_dice

import atlasfuse as api
from atlasfuse import AtlasfuseError, Structure
from atlasfuse.core.selection import Selection, not_anatomy

ANATOMY = """
Parotid_L, OpticNrv_R, Opt Nerve L, Opt_Chiasm, Optic Chiasm, Zygoma, Zona incerta, SpinalCord, BODY,
External, LN_Neck_II_L, LNs_Ax_L1, Level IIb, CTV_LN_III, Accumbens shell, Inguinal ring, Temp_Lobe_L,
Testis_L, Sup_Temp_Gy, SeptVentricle, Duct_Vessel, Hottinger, Cavity_Oral, Left-Isocortex, 3rd Ventricle,
Area 4 gyrus, Embolus, Lung_R, V_Iliac, A_Carotid_L, Bone_Mandible, Eye_Post, Lesion
"""
TREATMENT = """
PTV70, ptv_high, GTVp, gtvn, CTV 54, IGTV, HR-CTV, optPTV, Parotid_L-PTV, Tumor, Tumour bed, CTV_LN_5400,
PTV_LN_II, CouchSurface, Couch Interior, Table, Bolus 5mm, zRing, z_opt1, ZZ old, _tmp, Ring1, ring_10mm,
Shell 2, Dose 95[%], 54Gy, Isodose_50, SpinalCord_PRV05, cord prv, Parotid_L_opt, opt_cord, Artifact, BB,
Avoid_post, Hot spot, Isocenter, NT, Scar wire
"""


def names(text):
    return [name.strip() for name in text.split(",")]


def test_names_tell_anatomy_from_treatment():
    assert [name for name in names(ANATOMY) if not_anatomy(Structure(name))] == []
    assert [name for name in names(TREATMENT) if not not_anatomy(Structure(name))] == []


def test_the_dicom_type_counts_whatever_the_name():
    kinds = "PTV", "SUPPORT", "DOSE_REGION", "ORGAN", "AVOIDANCE", "EXTERNAL", ""
    assert [bool(not_anatomy(Structure("High risk", kind=kind))) for kind in kinds] == [1, 1, 1, 0, 0, 0, 0]
    assert not not_anatomy(Structure("LN_Neck_II_L", kind="CTV"))


def test_values_names_and_patterns():
    known = dict(
        enumerate(map(Structure, ["Parotid_L", "Parotid R", "Spinal_Canal", "PTV", "Lobe, left"]), 1)
    )

    def kept(*choice):
        return sorted(known.keys() - Selection(*choice).left_out(known))

    assert kept() == [1, 2, 3, 5] and kept(["all"]) == [1, 2, 3, 4, 5]
    assert kept(["parotid_*"]) == [1, 2] and kept(["*_L"]) == [1]
    assert kept(["3, ptv"]) == kept([3, "PTV"]) == [3, 4]
    assert kept(["lobe, left"]) == [5]
    assert kept([], ["parotid-r"]) == [1, 3, 5] and kept(["all"], ["P*"]) == [3, 5]
    with pytest.raises(AtlasfuseError, match=r"nothing is called 'Parotis'.*Parotid_L"):
        Selection(["Parotis"]).check(known)
    with pytest.raises(AtlasfuseError, match="--structures"):
        Selection().check({1: Structure("GTV")})


@pytest.mark.parametrize("command", ["fuse", "segment"])
def test_another_patients_tumour_is_not_drawn(tmp_path, atlasfuse, command):
    target, _, atlases = head(3)
    api.write(tmp_path / "target.nii", target)
    for i, (image, labels) in enumerate(atlases):
        api.write(tmp_path / f"set/images/{i}.nii", image)
        for name, mask in ("Gland", labels.array == 1), (f"PTV{60 + i}", labels.array > 0):
            api.write(tmp_path / f"set/labels/{i}/{name}.nii", like(labels, mask.astype(np.uint8)))
    job = command, "--target", "target.nii", "--atlases", "set", "--method", "mv"
    assert "PTV60, PTV61, PTV62" in atlasfuse(*job, "-o", "out.nii", cwd=tmp_path).stderr
    provenance = json.loads((tmp_path / "out.atlasfuse.json").read_text())
    assert [row["name"] for row in provenance["structures"]] == ["Gland"]
    assert provenance["structures_left_out"]["PTV61"] == "target volume"
    atlasfuse(*job, "--structures", "PTV61", "-o", "masks", cwd=tmp_path)
    assert [path.name for path in (tmp_path / "masks").glob("*.nii*")] == ["PTV61.nii.gz"]


def test_choosing_among_the_labels_of_maps():
    target, _, atlases = head()
    everything = api.fuse(target, atlases, method="mv").labels.array
    for choice in {"structures": "1,3"}, {"skip": [2, 4, 5]}:
        chosen = api.fuse(target, atlases, method="mv", **choice).labels.array
        assert np.unique(chosen).tolist() == [0, 1, 3]
        assert np.mean(chosen[everything == 1] == 1) > 0.98


def test_a_clinics_untidy_set_raises_no_alarm(tmp_path):
    target, truth, atlases = head()
    for i, (image, labels) in enumerate(atlases):
        api.write(tmp_path / f"images/{i}.nii", image)
        masks = {
            "Parotid_L": labels.array == 1,
            "Parotid_R": labels.array == 2,
            "Mandible": labels.array == 3,
        }
        masks[f"zRing{i}"] = np.roll(labels.array > 0, 3 * i, 0)
        if i == 0:
            masks["Jaw"], masks["Cyst"] = masks.pop("Mandible"), np.roll(labels.array == 1, 9, 1)
        if i in (1, 2):
            del masks[("Parotid_L", "Parotid_R")[i - 1]]
        for name, mask in masks.items():
            api.write(tmp_path / f"labels/{i}/{name}.nii", like(labels, mask.astype(np.uint8)))
    result = api.fuse(target, tmp_path)
    (warning,) = result.warnings
    assert "Cyst, Jaw" in warning and "--aliases" in warning
    rows = {row["name"]: row["label"] for row in result.quality["structures"]}
    assert sorted(rows) == ["Mandible", "Parotid_L", "Parotid_R"]
    assert mean_dice(result.labels.array == rows["Parotid_L"], truth.array == 1) > 0.75
