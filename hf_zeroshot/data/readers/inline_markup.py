"""The tags inside a TMX or XLIFF segment, as text that a model can learn to carry through."""

from collections import Counter
from collections.abc import Mapping
from xml.etree.ElementTree import Element

from hf_zeroshot.formats.xliff import CLOSING_CODES, OPENING_CODES, is_deleted

_STANDALONE = ("ph", "x", "it", "ut")


def local_name(element: Element) -> str:
    """Returns the element's tag without its namespace."""
    return element.tag.rpartition("}")[2]


class UnitMarkup:
    """Writes one unit's segments, so that a tag has the same number in each language.

    A tag becomes the native code that the file gives for it, such as `<b>` or `%s`, or else `<g1>…</g1>` or `<x1/>`.

    Args:
        native: XLIFF 2's `originalData`, by id.
    """

    def __init__(self, native: Mapping[str, str] | None = None) -> None:
        self._native = native or {}
        self._numbers: dict[tuple[str, object], int] = {}
        self._unnamed: Counter[str] = Counter()
        self._open: dict[str | None, str] = {}

    def text(self, segment: Element) -> str:
        """Returns the segment's text with its tags, and without tracked deletions."""
        self._unnamed.clear()
        return self._inside(segment)

    def _inside(self, element: Element) -> str:
        return (element.text or "") + "".join(self._written(child) + (child.tail or "") for child in element)

    def _name(self, letter: str, element: Element) -> str:
        key: object = element.get("x") or element.get("id") or element.get("i")
        if key is None:
            self._unnamed[letter] += 1
            key = self._unnamed[letter]
        if (letter, key) not in self._numbers:
            self._numbers[letter, key] = self._numbers[letter, None] = self._numbers.get((letter, None), 0) + 1
        return f"{letter}{self._numbers[letter, key]}"

    def _written(self, element: Element) -> str:
        kind = local_name(element)
        if is_deleted(element):
            return ""
        if kind == "cp":
            return chr(int(element.get("hex", ""), 16))
        if kind in ("g", "pc"):
            start, end = (self._native.get(element.get(key, "")) for key in ("dataRefStart", "dataRefEnd"))
            if not (start and end):
                name = self._name("g", element)
                start, end = f"<{name}>", f"</{name}>"
            return start + self._inside(element) + end
        # Others, such as hi and mrk, only remark on the text that they hold.
        code = self._inside(element) or self._native.get(element.get("dataRef", ""), "")
        if code or kind not in (*OPENING_CODES, *CLOSING_CODES, *_STANDALONE):
            return code
        partner = next(filter(None, map(element.get, ("startRef", "rid", "i", "id"))), None)
        if kind in OPENING_CODES:
            self._open[partner] = self._name("g", element)
            return f"<{self._open[partner]}>"
        if kind in CLOSING_CODES and self._open:
            return f"</{self._open.pop(partner, None) or self._open.popitem()[1]}>"
        return f"<{self._name('x', element)}/>"
