"""`inspect` on small sets whose faults were put there on purpose."""

import csv

import numpy as np
import pytest
from format_samples import UPRIGHT, box, cli, named, save

from atlasfuse.core.nomenclature import standard_name
from atlasfuse.io.segmentations import write_segmentation

SHAPE = (48, 24, 14)  # the first axis runs to the patient's left
PLACES = {
    "Parotid_L": (36, 8, 4),
    "Parotid_R": (6, 8, 4),
    "Brainstem": (21, 14, 6),
    "Bone_Mandible": (21, 2, 1),
}


def organs(number, **renamed):
    """Each patient lies elsewhere, and their organs differ a little."""
    return {
        renamed.get(name, name): box(
            (x + number, x + number + 5), (y, y + 4 + number % 2), (z, z + 4), shape=SHAPE
        )
        for name, (x, y, z) in PLACES.items()
    }


def write(folder, patients):
    for number, masks in enumerate(patients):
        write_segmentation(folder / f"labels/p{number}.seg.nrrd", named(masks))
        save(folder / f"images/p{number}.nii", np.random.default_rng(number).integers(0, 99, SHAPE, np.int16))
    return folder


def inspect(folder, *options):
    return cli("inspect", "--atlases", folder, *options)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_sound_set_has_nothing_odd(tmp_path):
    printed = inspect(write(tmp_path, map(organs, range(6))), "-o", tmp_path / "set.csv")
    assert "No structure is odd" in printed and "aliases" not in printed
    first = rows(tmp_path / "set.csv")[0]
    assert float(first["Parotid_L"]) == pytest.approx(80 * abs(np.linalg.det(UPRIGHT)) / 1000)
    assert (first["patient"], first["voxels"], first["spacing_mm"]) == (
        "p0",
        "48 x 24 x 14",
        "0.75 x 1.25 x 2.5",
    )


def test_each_fault_is_told_once(tmp_path):
    patients = [organs(number) for number in range(7)]
    for number in (1, 2):
        patients[number] = organs(number, Parotid_L="Parotid_R", Parotid_R="Parotid_L")
    patients[3]["Brainstem"][..., 7:] = False
    patients[3]["<b>Copy"] = patients[3]["Bone_Mandible"]
    patients[4]["Bone_Mandible"][...] = False
    patients[4]["Parotid_R"][..., 5] = False
    patients[5]["Parotid_L"] = patients[5].pop("Parotid_R")
    patients[6]["PTV70"] = box((1, 9), shape=SHAPE)
    write(tmp_path, [*patients, organs(0), organs(0)])
    (tmp_path / "labels/p8.seg.nrrd").write_text("NRRD0004\n")
    printed = inspect(tmp_path, "-o", tmp_path / "set.html")
    assert [line[2:] for line in printed.splitlines() if line.startswith("- ")] == [
        "The same labels twice: p7 (as p0).",
        "Left and right are swapped, or the header is mirrored: Parotid_L and Parotid_R in p1, p2.",
        "On the other side than its name says: Parotid_L in p5.",
        "Unusual volume: Brainstem in p3 (0.31 times the median).",
        "Not drawn on some slices between its ends: Parotid_R in p4 (1).",
        "The same voxels under two names: <b>Copy and Bone_Mandible in p3.",
        "Empty: Bone_Mandible in p4.",
    ]
    assert "p8.seg.nrrd" in printed and "target volume" in printed
    page = (tmp_path / "set.html").read_text()
    assert "&lt;b&gt;Copy" in page and "<b>Copy" not in page and "p8.seg.nrrd" in page
    assert "Parotid" not in inspect(tmp_path, "--skip", "Parotid*")


def test_label_maps_with_two_labels_exchanged(tmp_path):
    for number in range(5):
        values = [2, 1, 3, 4] if number == 3 else [1, 2, 3, 4]
        save(
            tmp_path / f"labels/p{number}.nii",
            np.tensordot(values, list(organs(number).values()), 1).astype("u1"),
        )
    assert "- Each lies in the other's usual place: label 1 and label 2 in p3.\n" in inspect(tmp_path)


def test_the_drafted_aliases_join_the_set(tmp_path):
    patients = [
        organs(0, Parotid_L="Lt Parotid", Brainstem="Hirnstamm"),
        organs(1, Parotid_L="L_Parotid", Bone_Mandible="Mandibel") | {"PTV": box((1, 3), shape=SHAPE)},
        organs(2, Parotid_L="Parotid (L)", Parotid_R="parotid gland"),
        organs(3, Parotid_L="Speicheldruese 2") | {"Hirnstamm old": organs(4)["Brainstem"]},
        organs(4),
    ]
    aliases = tmp_path / "aliases.csv"
    inspect(write(tmp_path, patients), "--save-aliases", aliases)
    assert {row["alias"]: row["name"] for row in rows(aliases)} == {
        **dict.fromkeys(("Lt Parotid", "L_Parotid", "Parotid (L)", "Speicheldruese 2"), "Parotid_L"),
        **{"parotid gland": "Parotid_R", "Hirnstamm": "Brainstem", "Mandibel": "Bone_Mandible"},
    }
    assert inspect(tmp_path, "--aliases", aliases).count("5 of 5") == 4
    aliases.write_text(corrected := "alias,name\nHirnstamm,Stem\n")
    assert (
        "kept as it is" in inspect(tmp_path, "--save-aliases", aliases) and aliases.read_text() == corrected
    )


@pytest.mark.parametrize(
    "name, standard",
    [
        *[("Rt Optic Nerve", "OpticNrv_R"), ("oral cavity", "Cavity_Oral"), ("Hüftkopf li", "Femur_Head_L")],
        *[
            ("SMG_L", "Glnd_Submand_L"),
            ("Thyroid", "Glnd_Thyroid"),
            ("Oesophagos", "Esophagus"),
            ("Lungs", "Lungs"),
        ],
        *[(name, None) for name in ("Brainstem_03", "Lung-GTV", "Bladder wall", "Liver_L", "Hippocampi", "")],
    ],
)
def test_standard_names(name, standard):
    assert standard_name(name) == standard
