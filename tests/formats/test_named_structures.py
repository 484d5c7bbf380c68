"""Masks and .seg.nrrd files, matching by name, and the layers that overlap calls for."""

import itertools
from dataclasses import replace

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from format_samples import OBLIQUE, SHAPE, UPRIGHT, blocks, box, load, masks_of, named, refused, save
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_equal

from atlasfuse.core.layers import Group, label_map, overlaps, plan_groups, relabel
from atlasfuse.core.naming import name_key, unify
from atlasfuse.core.structures import Code, Segmentation, Structure
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.segmentations import holds_overlap, open_segmentation, write_segmentation

BODY, LEFT, RIGHT = box((1, 11), (1, 9), (1, 6)), box((2, 4), (2, 5), (2, 4)), box((7, 9), (2, 6), (2, 4))
NOTHING = np.zeros(SHAPE, bool)


def plain(array):
    grid = Grid(array.shape, UPRIGHT)
    return Segmentation(grid, (Volume(array, grid),))


def values(segmentation):
    return {structure.name: label for label, structure in segmentation.structures.items()}


@pytest.mark.parametrize("name", ["a.seg.nrrd", "masks", "masks.v2.final-set"])
def test_overlapping_structures_and_odd_names_survive(tmp_path, name):
    masks = {"Körper": BODY, "../L: 50%\\n": LEFT, "R/1.5 <b>": RIGHT, "95%50Gy %2F": NOTHING}
    assert holds_overlap(tmp_path / name) and not holds_overlap(tmp_path / "a.nrrd")
    write_segmentation(tmp_path / name, named(masks, OBLIQUE))
    read = open_segmentation(tmp_path / name).read()
    assert_equal(masks_of(read), masks)
    assert read.named and np.allclose(read.grid.affine, OBLIQUE, atol=1e-5)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["a.seg.nrrd", "masks"])
def test_labels_without_names_come_back_as_values(tmp_path, name):
    labels = blocks((3, 70000, 12), np.uint32)
    write_segmentation(tmp_path / name, plain(labels))
    read = open_segmentation(tmp_path / name).read()
    assert not read.named and np.array_equal(label_map(read).on(read.grid).array, labels)


def test_other_libraries_read_our_layers(tmp_path):
    source = named({"Body": BODY, "L": LEFT, "R": RIGHT}, labels=[5, 300, 2])
    source.structures[300] = Structure("L", (255, 0, 51))
    write_segmentation(tmp_path / "a.seg.nrrd", source)
    array, header = nrrd.read(str(tmp_path / "a.seg.nrrd"))
    assert array.shape == (2, *SHAPE) and header["Segment2_Color"] == "1 0 0.2"
    for number, mask in enumerate([RIGHT, BODY, LEFT]):
        layer, value = (int(header[f"Segment{number}_{key}"]) for key in ("Layer", "LabelValue"))
        assert np.array_equal(array[layer] == value, mask)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(str(tmp_path / "a.seg.nrrd"))).T, array)
    assert open_segmentation(tmp_path / "a.seg.nrrd").read().structures[300].color == (255, 0, 51)


@pytest.mark.parametrize("names, is_named", [(("Body", "L"), True), (("Segment_4", "Segment_2"), False)])
def test_old_slicer_files_have_a_layer_for_each_segment(tmp_path, names, is_named):
    header = {"space": "LPS", "space directions": [[np.nan] * 3, *np.eye(3)]}
    header |= {f"Segment{number}_Name": name for number, name in enumerate(names)}
    nrrd.write(str(tmp_path / "a.seg.nrrd"), np.stack([BODY, LEFT]).astype(np.uint8), header)
    read = open_segmentation(tmp_path / "a.seg.nrrd").read()
    assert_equal(masks_of(read), dict(zip(names, (BODY, LEFT), strict=True)))
    assert read.named == is_named and list(read.structures) == ([1, 2] if is_named else [2, 4])


def test_a_label_that_the_header_does_not_list_is_kept(tmp_path):
    header = {"Segment0_Name": "L", "Segment0_LabelValue": "2", "Segment0_Layer": "0"}
    nrrd.write(str(tmp_path / "a.seg.nrrd"), (2 * LEFT + 5 * RIGHT).astype(np.uint8), header)
    assert_equal(masks_of(open_segmentation(tmp_path / "a.seg.nrrd").read()), {"L": LEFT, "Label_5": RIGHT})


def test_real_slicer_layers(shared_data):
    file = shared_data / "formats/slicer/SegmentationOverlapping.seg.nrrd"
    masks, array = masks_of(open_segmentation(file).read()), nrrd.read(str(file))[0]
    assert len(masks) == 8
    assert np.array_equal(masks["ribs"], array[0] == 1)
    assert np.array_equal(masks["overlapping sphere"], array[1] == 1)


def test_masks_in_mixed_formats_values_and_crops(tmp_path):
    grid = Grid(SHAPE, UPRIGHT)
    for name, mask in (("Left.nrrd", LEFT * np.uint8(255)), ("Right.mha", RIGHT.astype(np.float32))):
        cropped = Volume(mask, grid).trimmed()
        save(tmp_path / name, cropped.array, cropped.grid.affine)
    for stray in (".DS_Store", "._Left.nrrd", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    assert_equal(masks_of(open_segmentation(tmp_path).read(), grid), {"Left": LEFT, "Right": RIGHT})


def test_a_mask_far_down_a_large_file(tmp_path):
    mask = box((3, 9), (100, 140), (31, 37), shape=(150, 150, 60))
    save(tmp_path / "a.nii.gz", mask.astype(np.int16))
    read = open_segmentation(tmp_path).read()
    assert read.layers[0].array.shape == (6, 40, 6) and np.array_equal(masks_of(read)["a"], mask)


@pytest.mark.parametrize(
    "name, array, affine, cause",
    [
        ("parotid-l.nrrd", LEFT, UPRIGHT, "one structure"),
        ("all.nii", blocks(), UPRIGHT, "3 values"),
        ("moved.nii", LEFT, UPRIGHT + np.outer([0.3, 0, 0, 0], [0, 0, 0, 1]), "0.3 mm"),
    ],
)
def test_a_stranger_among_masks_is_refused(tmp_path, name, array, affine, cause):
    save(tmp_path / "Parotid_L.nii", LEFT)
    with refused(save(tmp_path / name, array, affine), cause):
        open_segmentation(tmp_path).read()


def test_which_names_match():
    assert len(set(map(name_key, ["Parotid_L", "parotid-l", "Parotid L", "PAROTIDL", " parotid.l "]))) == 1
    assert name_key("Ko\u0308rper") == name_key("KÖRPER") and name_key("PTV 5.4") == name_key("ptv_5_4")
    assert len(set(map(name_key, ["PTV54", "PTV5.4", "PTV+54", "Parotid_L", "Parotid_R"]))) == 5


def test_values_by_table_by_agreement_or_by_name():
    first = named({"Parotid_L": LEFT, "Body": BODY}, labels=[9, 4])
    agreeing, other = named({"parotid-l": RIGHT}, labels=[9]), named({"Lt Parotid": RIGHT, "Cord": LEFT})
    assert values(unify([first, agreeing])[1]) == {"Parotid_L": 9}
    for order in itertools.permutations([first, agreeing, other]):
        unified = unify(order, aliases={"LT_PAROTID": "Parotid L"})
        assert values(unified[order.index(other)]) == {"Cord": 2, "Parotid L": 3}
        assert_equal(masks_of(unified[order.index(first)]), {"Body": BODY, "Parotid L": LEFT})
    table = {70000: Structure("PAROTID L", (1, 2, 3)), 4: Structure("Eye")}
    unified = unify([first, agreeing], table)[0]
    assert unified.structures == {70000: table[70000], 70001: Structure("Body")}
    assert_equal(masks_of(unified), {"PAROTID L": LEFT, "Body": BODY})


def test_aliases_merge_chain_and_may_not_circle():
    both = named({"L": LEFT, "R": RIGHT, "Body": BODY})
    [merged] = unify([both], aliases={"L": "Gland", "R": "L", "gland": "Gland"})
    assert_equal(masks_of(merged), {"Gland": LEFT | RIGHT, "Body": BODY})
    with pytest.raises(AtlasfuseError, match="circle"):
        unify([both], aliases={"L": "R", "R": "L"})


def test_label_maps_join_named_structures_through_a_table():
    mixed = [plain(LEFT * np.uint8(5)), named({"l": RIGHT, "Body": BODY})]
    with pytest.raises(AtlasfuseError, match=r"label 5.*--label-table"):
        unify(mixed)
    unified = unify(mixed, {5: Structure("L"), 6: Structure("Body")})
    assert_equal(masks_of(unified[1]), {"L": RIGHT, "Body": BODY})
    assert plan_groups(unified) == [Group((5,), (0, 1)), Group((6,), (1,))]


def test_masks_of_1_and_of_255_are_one_label_but_maps_keep_255():
    one, full = plain(LEFT * np.uint8(1)), plain(RIGHT * np.uint8(255))
    assert np.array_equal(unify([one, full])[1].layers[0].array, RIGHT)
    for others in ([full], [plain(blocks((1, 255)))], [one, plain(blocks((1, 255)))]):
        assert unify([full, *others])[0].layers[0].array.max() == 255


def test_the_plan_for_a_case_worked_by_hand():
    complete = named({"Body": BODY, "L": LEFT, "R": RIGHT})
    assert plan_groups([complete, complete]) == [Group((1,), (0, 1)), Group((2, 3), (0, 1))]
    lacking = named({"Body": BODY, "L": LEFT, "R": NOTHING})
    assert plan_groups([complete, lacking]) == [Group((1,), (0, 1)), Group((2,), (0, 1)), Group((3,), (0,))]
    assert plan_groups([named({"L": LEFT, "R": RIGHT})]) == [Group(None, (0,))]
    assert plan_groups([plain(blocks()), plain(blocks((1,)))]) == [Group(None, (0, 1))]


@given(st.sets(st.sampled_from(list(itertools.combinations(range(6), 2)))))
def test_the_plan_has_the_fewest_layers(clashes):
    masks = np.zeros((6, 6, 6, 1), bool)
    for a, b in [*clashes, *zip(range(6), range(6), strict=True)]:
        masks[[a, b], a, b] = True
    plan = plan_groups([named(dict(zip("abcdef", masks, strict=True)))])
    groups = [layer.labels or range(1, 7) for layer in plan]
    assert sorted(itertools.chain(*groups)) == [1, 2, 3, 4, 5, 6]
    assert not any(a + 1 in group and b + 1 in group for group in groups for a, b in clashes)
    fewer = itertools.product(range(len(plan) - 1), repeat=6)
    assert not any(all(colors[a] != colors[b] for a, b in clashes) for colors in fewer)


@given(arrays(bool, (4, 4, 3, 2)), st.permutations([3, 300, 70000, 2**32 - 1]), st.integers(1, 4))
def test_flattening_and_overlaps_equal_their_definitions(masks, labels, count):
    segmentation = named(dict(zip("abcd", masks, strict=True)), labels=labels)
    turned = tuple(layer.on(layer.grid.canonical()) for layer in segmentation.layers[:2])
    segmentation = replace(segmentation, layers=turned + segmentation.layers[2:])
    by_label, expected = dict(zip(labels, masks, strict=True)), np.zeros(masks.shape[1:], int)
    for label in sorted(labels[:count], key=lambda label: (by_label[label].sum(), label), reverse=True):
        expected[by_label[label]] = label
    flat = label_map(segmentation, labels[:count])
    assert np.array_equal(flat.on(segmentation.grid).array, expected)
    pairs = itertools.combinations(sorted(labels), 2)
    assert overlaps(segmentation) == [(a, b) for a, b in pairs if (by_label[a] & by_label[b]).any()]
    mapping = {labels[0]: 2, labels[1]: 1}
    assert np.array_equal(relabel(flat, mapping).array, np.vectorize(lambda v: mapping.get(v, 0))(flat.array))


def test_a_label_map_keeps_the_smaller_structure_whole(tmp_path):
    write_segmentation(tmp_path / "a.nii.gz", named({"L": LEFT, "Body": BODY}))
    assert np.array_equal(load(tmp_path / "a.nii.gz")[0], 2 * BODY - LEFT)


def test_sides_match_however_they_are_spelt():
    spellings = ["Parotid_L", "Parotid_L", "Lt Parotid", "L_Parotid", "Parotid (L)", "LParotid", "lparotid"]
    files = [named({name: LEFT, "Right parotid": RIGHT}) for name in spellings]
    assert all(values(each) == {"Parotid_L": 1, "Right parotid": 2} for each in unify(files))
    table = {4: Structure("Left-Parotid"), 9: Structure("Parotid_L"), 7: Structure("Parotid_R")}
    assert values(unify(files, table)[2]) == {"Parotid_L": 9, "Parotid_R": 7}


def test_similar_names_of_one_file_stay_two(tmp_path):
    masks = {"PTV-3mm": LEFT, "PTV_3mm": RIGHT}
    both, one = unify([named(masks), named({"PTV_3mm": BODY})])
    assert_equal(masks_of(both), masks)
    assert values(one) == {"PTV_3mm": values(both)["PTV_3mm"]}
    write_segmentation(tmp_path / "masks", both)
    assert_equal(masks_of(open_segmentation(tmp_path / "masks").read()), masks)
    [joined] = unify([named(masks)], aliases={"PTV-3mm": "PTV"})
    assert_equal(masks_of(joined), {"PTV": LEFT | RIGHT})


@pytest.mark.parametrize("stored, warned", [((1, 2), False), ((2, 1), False), ((1, 3), True)])
def test_default_names_outlast_slicers_renumbering(tmp_path, caplog, stored, warned):
    header = {"Segment0_Name": "Segment_1", "Segment1_Name": "Segment_2"}
    header |= {f"Segment{number}_LabelValue": str(value) for number, value in enumerate(stored)}
    nrrd.write(str(tmp_path / "a.seg.nrrd"), (stored[0] * LEFT + stored[1] * RIGHT).astype(np.uint8), header)
    read = open_segmentation(tmp_path / "a.seg.nrrd").read()
    assert np.array_equal(label_map(read).on(read.grid).array, LEFT + 2 * RIGHT)
    assert ("Segment_2 is stored as 3" in caplog.text) == warned


def test_slicers_tags_survive(tmp_path):
    entry = "TerminologyEntry:My list~SCT^123037004^Anatomical Structure~SCT^113197003^Rib~^^~Regions~^^~^^|"
    tags = f"Segmentation.Status:completed|{entry}"
    header = {"Segment0_Name": "ribs", "Segment0_Tags": tags}
    nrrd.write(str(tmp_path / "a.seg.nrrd"), LEFT.astype(np.uint8), header)
    read = open_segmentation(tmp_path / "a.seg.nrrd").read()
    assert read.structures[1].code == Code("113197003", "SCT", "Rib")
    for files, expected in (([read], tags), ([named({"Ribs": LEFT}), read], entry)):
        write_segmentation(tmp_path / "b.seg.nrrd", unify(files)[0])
        assert nrrd.read_header(str(tmp_path / "b.seg.nrrd"))["Segment0_Tags"] == expected
