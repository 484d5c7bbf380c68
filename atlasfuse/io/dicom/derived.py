"""What a structure set and a SEG share: the series that they refer to, their text and their UIDs."""

import hashlib
import io
import struct
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array, Volume
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.dicom.elements import IMPLICIT
from atlasfuse.io.dicom.library import pydicom
from atlasfuse.io.dicom.series import open_series
from atlasfuse.io.dicom.stacks import Series
from atlasfuse.io.outputs import write_chunks
from atlasfuse.io.paths import is_dicom

MAX_NAME = 64  # bytes
DESCRIPTION = "atlasfuse: automatic, not reviewed"
# A planning system files the structures under the patient and study that these give.
FROM_SERIES = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyID"),
    *("StudyDate", "StudyTime", "ReferringPhysicianName", "AccessionNumber"),
    *("FrameOfReferenceUID", "PositionReferenceIndicator"),
)
_IF_PRESENT = (
    *("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod"),
    *("DeidentificationMethodCodeSequence", "LongitudinalTemporalInformationModified"),
)
_NUMBERS = {pydicom.tag.Tag("ContourSequence"), pydicom.tag.Tag("PerFrameFunctionalGroupsSequence")}


def referenced_series(path: Path, reference: Path | None) -> Series:
    """The series that the structure set or SEG `path` is to be drawn on."""
    if reference is None or not (reference.is_dir() or is_dicom(reference)):
        raise AtlasfuseError(
            f"{path} would be DICOM, which must refer to a DICOM series. Give the series' folder as "
            "the target (for convert, as --reference), or write .seg.nrrd or .nii.gz."
        )
    series = open_series(reference)
    if not series.grid.stack.first.frame or not series.grid.stack.first.study:
        raise AtlasfuseError(
            f"{reference} lacks the frame of reference or study UID that {path} must refer to. "
            "Export the series again, or write .seg.nrrd or .nii.gz."
        )
    return series


def patient_and_study(scan: Any) -> dict[str, Any]:
    scan.decode()
    elements = {keyword: str(scan.get(keyword) or "") for keyword in FROM_SERIES}
    elements |= {keyword: scan.get(keyword) for keyword in _IF_PRESENT if scan.get(keyword)}
    if elements["PatientSex"] not in ("M", "F", "O"):
        elements["PatientSex"] = ""
    methods = {"DeidentificationMethod", "DeidentificationMethodCodeSequence"}
    if elements.get("PatientIdentityRemoved") == "YES" and not methods & elements.keys():
        elements["DeidentificationMethod"] = "As in the referenced series"
    return elements


def image_reference(series: Series, index: int) -> dict[str, str]:
    file, each = series.slices[index]
    frame = {"ReferencedFrameNumber": str(each.frame + 1)} if file.multiframe else {}
    return {"ReferencedSOPClassUID": file.sop_class, "ReferencedSOPInstanceUID": file.uid, **frame}


def make_item(**elements: Any) -> Any:
    item: Any = pydicom.Dataset()
    item.update(elements)
    item.set_original_encoding(True, True, pydicom.charset.default_encoding)  # see `attach`
    return item


def encode_item(**elements: str | bytes) -> bytes:
    """Elements in the order of their tags. pydicom would take seconds over the thousands that a file has."""
    body = b""
    for keyword, value in elements.items():
        content = value if isinstance(value, bytes) else value.encode("latin-1")
        content += (b"\0" if keyword.endswith("UID") else b" ") * (len(content) % 2)
        tag = pydicom.datadict.keyword_dict[keyword]
        body += struct.pack("<HHI", tag >> 16, tag & 0xFFFF, len(content)) + content
    return struct.pack("<HHI", 0xFFFE, 0xE000, len(body)) + body


def attach(holder: Any, keyword: str, items: bytes) -> None:
    """Add a sequence of encoded items. pydicom leaves it unparsed while no encoding above it has changed."""
    tag = pydicom.tag.Tag(keyword)
    holder[tag] = pydicom.dataelem.RawDataElement(tag, "SQ", len(items), items, 0, True, True)


def on_slices(volume: Volume, series: Series, window: tuple[slice, ...]) -> tuple[list[int], Array]:
    """The series' slices that a window of its grid reaches, and the volume's voxels on them."""
    nearest = series.grid.planes.round().astype(int)
    indices = np.flatnonzero((nearest >= window[2].start) & (nearest < window[2].stop))
    array = volume.on(series.grid.crop(window)).array
    return indices.tolist(), array[..., nearest[indices] - window[2].start]


def fitting_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Planning systems refuse names that are too long, or that repeat in any letter case."""
    others = {name.casefold() for name in taken}
    used, written = set(others), []
    for name in names:
        new = plain = " ".join(name.replace("\\", "/").splitlines()).replace("\t", " ").strip()
        clashes, copy = plain.casefold() in others, 1
        while new.casefold() in used or len(new.encode()) > MAX_NAME:
            end = "_auto" * clashes + f"_{copy}" * (copy > 1)
            new, copy = plain.encode()[: MAX_NAME - len(end)].decode(errors="ignore") + end, copy + 1
        used.add(new.casefold())
        written.append(new)
        if new != plain:
            cause = "is taken" if clashes else "is too long or used twice"
            log.warning(f"The name '{name}' {cause}, so ours is written as '{new}'.")
    return written


def _character_set(own: Any, texts: Iterable[str]) -> Any:
    """`own` if it can hold the texts, for older systems refuse UTF-8."""
    charset = pydicom.charset
    # pydicom reads DICOM's default, ASCII, as Latin-1.
    encodings = [each for each in charset.convert_encodings(own) if each != charset.default_encoding]

    def holds(letter: str, encoding: str) -> bool:
        try:
            return bool(charset.custom_encoders.get(encoding, lambda text: text.encode(encoding))(letter))
        except UnicodeError:
            return False

    letters = {letter for text in texts for letter in text if not letter.isascii()}
    return own if all(any(holds(letter, each) for each in encodings) for letter in letters) else "ISO_IR 192"


def texts_in(dataset: Any) -> list[str]:
    """All the text that a character set governs."""
    texts = []
    for tag in dataset.keys() - _NUMBERS:
        if (element := dataset[tag]).VR == "SQ":
            texts += [text for item in element.value for text in texts_in(item)]
        elif element.VR in pydicom.valuerep.CUSTOMIZABLE_CHARSET_VR:
            texts.append(str(element.value))
    return texts


def save(path: Path, dataset: Any, own_charset: Any) -> None:
    """Write with UIDs that derive from all the content, so that only equal files share them."""
    texts = texts_in(dataset)
    dataset.pop("SpecificCharacterSet", None)
    if charset := _character_set(own_charset, texts):
        dataset.SpecificCharacterSet = charset
    encodings = pydicom.charset.convert_encodings(charset) if charset else pydicom.charset.default_encoding
    dataset.set_original_encoding(True, True, encodings)  # all its own text has been decoded

    def encoded(digest: str) -> bytes:
        def uid(role: str) -> str:
            return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, role + digest).int}"

        dataset.SOPInstanceUID, dataset.SeriesInstanceUID = uid("instance"), uid("series")
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = IMPLICIT  # the explicit form holds no contour over 64 kB
        dataset.preamble = None
        content = io.BytesIO()
        pydicom.dcmwrite(content, dataset, enforce_file_format=True)
        return content.getvalue()

    write_chunks(path, [encoded(hashlib.sha256(encoded("")).hexdigest())])
