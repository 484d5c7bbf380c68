"""Atlas sets, manifests and label tables, as people and spreadsheets make them."""

import csv
import unicodedata

import pytest
from format_samples import blocks, ramp, refused, save

from atlasfuse.core.structures import Structure
from atlasfuse.errors import collected_warnings
from atlasfuse.io.atlas_sets import list_targets, open_atlases
from atlasfuse.io.cases import list_cases
from atlasfuse.io.label_tables import read_aliases, read_label_table
from atlasfuse.io.tables import read_table, write_table

TABLE = {1: Structure("Parotid_L", (255, 0, 16)), 70000: Structure("Rückenmark", (1, 2, 3))}


def make(folder, *names):
    return [save(folder / name, ramp() if "image" in name.lower() else blocks()) for name in names]


def text_file(path, text):
    path.write_bytes(text.encode())
    return path


def summary(atlases):
    return {a.name: [source.files[0].name for source in (*a.images, a.labels)] for a in atlases}


@pytest.mark.parametrize(
    "images, labels", [("images", "labels"), ("imagesTr", "labelsTr"), ("Images", "LABELS")]
)
def test_a_folder_pairs_by_name_across_formats_and_skips_strays(tmp_path, images, labels):
    apart = unicodedata.normalize("NFD", "é 1.2")
    make(tmp_path, f"{images}/a.mhd", f"{labels}/a.nii.gz", f"{images}/{apart}.nii", f"{labels}/é 1.2.nrrd")
    make(tmp_path, f"{images}/b.hdr", f"{labels}/b/Cord.nii", "target.nii.gz", "coverage/b.nii")
    (tmp_path / labels / "empty").mkdir()
    for stray in (".DS_Store", "._a.nii.gz", "Thumbs.db", "a.atlasfuse.json", "notes.txt"):
        text_file(tmp_path / labels / stray, "stray")
    atlases = open_atlases(tmp_path)
    assert summary(atlases) == {
        "a": ["a.mhd", "a.nii.gz"],
        "b": ["b.hdr", "b"],
        "é 1.2": [f"{apart}.nii", "é 1.2.nrrd"],
    }
    assert [atlas.coverage is not None for atlas in atlases] == [False, True, False]
    assert summary(open_atlases(tmp_path / labels))["a"] == ["a.nii.gz"]


def test_channel_suffixes_are_told_from_patient_numbers(tmp_path):
    make(tmp_path / "two", "images/a_0001.nii", "images/a_0000.nii", "labels/a.nii")
    assert summary(open_atlases(tmp_path / "two")) == {"a": ["a_0000.nii", "a_0001.nii", "a.nii"]}
    assert list(map(len, list_targets(tmp_path / "two").values())) == [2]
    make(tmp_path / "one", *(f"{kind}/p_{n:04}.nii" for kind in ("images", "labels") for n in range(2)))
    assert list(summary(open_atlases(tmp_path / "one"))) == ["p_0000", "p_0001"]
    for folder, numbers in (("from_1", [1, 2]), ("many", range(9))):
        make(tmp_path / folder, *(f"p_{number:04}.nii" for number in numbers))
        assert len(list_targets(tmp_path / folder)) == len(numbers)


@pytest.mark.parametrize(
    "extra, named, cause",
    [
        (["images/b.nii"], "b.nii", "has no labels"),
        (["labels/b.nii"], "b.nii", "has no image"),
        (["labels/a.nrrd"], "a.nrrd", "two files"),
        (["images/a_0000.nii"], "a_0000.nii", "two images"),
        (["labels/b.nii", "images/b_0001.nii"], "b_0001.nii", "no channel b_0000"),
        (["labels/b.nii", "images/b_0000.nii", "images/b_0001.nii"], "a.nii", "same channels"),
        (["labelsTr/a.nii"], "labelsTr", "both"),
    ],
)
def test_a_muddled_folder_is_refused(tmp_path, extra, named, cause):
    make(tmp_path, "images/a.nii", "labels/a.nii", *extra)
    with refused(named, cause):
        open_atlases(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "image,labels,subject\n../p1/image.nii,../p1/seg.nii,x\n../p 2/image.nii,../p 2/seg.nii,\n",
        "\ufeffImage;LABELS;Subject\r\n\r\n..\\p1\\image.nii;..\\p1\\seg.nii;x\r\n;;\r\n"
        "../p 2/image.nii;../p 2/seg.nii",
        "Our atlases, 2019\n\nnote\tlabel\timage\tsubject\t\n"
        'a, b\t../p1/seg.nii\t../p1/image.nii\tx\n\t"../p 2/seg.nii"\t../p 2/image.nii',
        'sep=,\r image , labels, subject\r../p1/image.nii , "../p1/seg.nii", x\r'
        "../p 2/image.nii,../p 2/seg.nii,,,\r",
    ],
)
def test_manifests_as_spreadsheets_save_them(tmp_path, text):
    files = make(tmp_path, "p1/image.nii", "p1/seg.nii", "p 2/image.nii", "p 2/seg.nii")
    (tmp_path / "lists").mkdir()
    atlases = open_atlases(text_file(tmp_path / "lists/set.csv", text))
    assert [source.files[0].resolve() for a in atlases for source in (*a.images, a.labels)] == files
    assert [(atlas.name, atlas.subject) for atlas in atlases] == [("p1", "x"), ("p 2", None)]


def test_manifests_of_channels_of_labels_alone_and_of_targets(tmp_path):
    first, second, labels = make(tmp_path, "image1.nii", "image2.nii", "a.nii")
    both = text_file(tmp_path / "both.csv", "Image 2,image,labels,name\nimage2.nii,image1.nii,a.nii,Z")
    assert summary(open_atlases(both)) == {"Z": ["image1.nii", "image2.nii", "a.nii"]}
    assert list_targets(both) == {"Z": (first, second)}
    assert summary(open_atlases(text_file(tmp_path / "only.csv", "labels\na.nii"))) == {"a": ["a.nii"]}
    assert list(summary(open_atlases(None, [(first, labels), (second, labels)]))) == ["a", "a_2"]
    with collected_warnings() as warnings:
        open_atlases(text_file(tmp_path / "t2.csv", "image,T2,labels\nimage1.nii,image2.nii,a.nii"))
    assert "'t2' is not read" in warnings[0]
    assert list(list_cases(tmp_path)) == ["a", "image1", "image2"]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("a.nii,a.nii", "no header row"),
        ("image,labels", "no atlases"),
        ("image,labels\na.nii,", "line 2 has nothing under 'labels'"),
        ("image,labels\n\na.nii,a.nii\na.nii,a.nii", "line 4 lists"),
        ("image,labels\na,b.nii,a.nii", "line 2 has 3 cells"),
        ("labels,Label\na.nii,a.nii", "two columns"),
        ("labels,name\na.nii,../up", "cannot name a file"),
    ],
)
def test_a_muddled_manifest_is_refused(tmp_path, text, cause):
    make(tmp_path, "a.nii")
    with refused("set.csv", cause):
        open_atlases(text_file(tmp_path / "set.csv", text))


@pytest.mark.parametrize(
    "name, text",
    [
        (
            "snap.label",
            '# IDX\n 0 0 0 0 0 0 0 "Clear"\n 1 255 0 16 1.00 1 1 "Parotid_L"\n70000 1 2 3 1 1 1 "Rückenmark"',
        ),
        (
            "lut.txt",
            "\ufeff#No.\r\n\r\n0 Unknown 0 0 0 0\r\n70000\tRückenmark 1 2 3 0\r\n1 Parotid_L 255 0 16 0\r\n",
        ),
        ("a.csv", "label,name,color\n1,Parotid_L,#FF0010\n7e+04,Rückenmark,010203"),
        (
            "a.txt",
            "My labels\n\nValue;Structure;Red;Green;Blue\n1,0;Parotid_L;255;0;16\n;;\n70000;Rückenmark;1;2;3",
        ),
        (
            "slicer.csv",
            "LabelValue,Name,Color_R,Color_G,Color_B\n1,Parotid_L,255,0,16\n70000,Rückenmark,1,2,3",
        ),
        ("bids.tsv", "index\tlabel\tcolour\n1\tParotid_L\t255 0 16\n70000\tRückenmark\t(1, 2, 3)"),
        ("rows.csv", "id,label,name,color\n8,1,Parotid_L,#ff0010\n9,70000,Rückenmark,#010203"),
    ],
)
def test_label_tables(tmp_path, name, text):
    assert read_label_table(text_file(tmp_path / name, text)) == TABLE


def test_real_label_tables(shared_data):
    assert read_label_table(shared_data / "brain/label_names.csv")[4] == Structure("3rd Ventricle")
    formats = shared_data / "formats"
    freesurfer = read_label_table(formats / "freesurfer-lut/FreeSurferColorLUT.txt")
    assert len(freesurfer) == 1291 and freesurfer[17] == Structure("Left-Hippocampus", (220, 216, 20))
    assert read_label_table(formats / "itksnap/MRIcrop-seg.label")[4] == Structure("hippo-R", (255, 255, 0))
    assert read_label_table(next(formats.glob("spl-*/*.ctbl")))[3] == Structure("skin", (175, 120, 100))


@pytest.mark.parametrize(
    "text, cause",
    [
        ("label,name\n1.5,a", "line 2.*'1.5'"),
        ("label,name\n1.000,a", "line 2.*'1.000'"),
        ("label,name\n1,a\n1,b", "line 3.*second time"),
        ("label,name,color\n1,a,reddish", "line 2.*not a colour"),
        ("label,name\n", "no labels"),
        ("1 a 1 2 3 0\nwhat is this", "line 2 is not a label"),
    ],
)
def test_a_muddled_label_table_is_refused(tmp_path, text, cause):
    with refused("a.txt", cause):
        read_label_table(text_file(tmp_path / "a.txt", text))


def test_aliases(tmp_path):
    path = text_file(tmp_path / "a.csv", "Name;Alias\nParotid_L;Lt Parotid\nParotid_L;lt_parotid\n")
    assert read_aliases(path) == {"Lt Parotid": "Parotid_L", "lt_parotid": "Parotid_L"}
    with refused(path, "line 3.*already stands for 'a'"):
        read_aliases(text_file(path, "alias,name\nx,a\nX,b"))
    path.write_bytes("alias,name\nKörper,Body".encode("cp1252"))
    with refused(path, "CSV UTF-8"):
        read_aliases(path)


def test_text_stays_text_and_numbers_numbers(tmp_path):
    names = ["=1+1", "-x", "@a", 'a,"b"\nc', "plain"]
    write_table(tmp_path / "a.csv", ["name", "value"], [{"name": name, "value": -1.5} for name in names])
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file))[1:] == [[n, "-1.5"] for n in ("'=1+1", "'-x", "'@a", *names[3:])]
    assert [row["name"] for row in read_table(tmp_path / "a.csv", ["name"])] == names


def test_n_a_is_a_missing_value(tmp_path):
    write_table(tmp_path / "t.tsv", ["labels", "subject"], [["a", None], ["b", "N/A"], [0, ""]])
    assert (tmp_path / "t.tsv").read_text("utf-8") == "labels\tsubject\na\tn/a\nb\tN/A\n0\tn/a\n"
    assert [row["subject"] for row in read_table(tmp_path / "t.tsv", ["labels"])] == ["", "", ""]
