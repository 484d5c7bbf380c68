"""Coded terms, such as the FMA code by which a planning system knows a structure."""

from typing import Any

from atlasfuse.core.structures import Code
from atlasfuse.io.dicom.elements import Item

_DETAILS = (
    *("CodingSchemeVersion", "MappingResource", "ContextGroupVersion", "ContextIdentifier", "ContextUID"),
    *("MappingResourceUID", "MappingResourceName"),
)


def read_code(holder: Item, keyword: str) -> Code | None:
    for item in holder.items(keyword):
        if value := item.text("CodeValue") or item.text("LongCodeValue"):
            details = tuple((name, text) for name in _DETAILS if (text := item.text(name)))
            return Code(value, item.text("CodingSchemeDesignator"), item.text("CodeMeaning"), details)
    return None


def code_elements(code: Code) -> dict[str, Any]:
    return {
        "CodeValue" if len(code.value) <= 16 else "LongCodeValue": code.value,
        "CodingSchemeDesignator": code.scheme,
        "CodeMeaning": code.meaning[:64] or code.value,
        **{name: text for name, text in code.details if name in _DETAILS},
    }
