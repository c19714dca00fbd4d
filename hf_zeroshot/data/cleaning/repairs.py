"""Repairs of text that was damaged on its way into a corpus."""

import html.entities
import re
from collections.abc import Sequence
from typing import ClassVar, Protocol, runtime_checkable

import ftfy

_ENTITY = re.compile(r"&(#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,30});")
_TAG = re.compile(r"</?[A-Za-z][\w:.-]{0,40}(?:\s[^<>]{0,500})?/?>")
_MOST_ESCAPINGS = 4
# ftfy registers the sloppy codecs, which decode every byte.
_MISTAKEN_FOR = ("latin-1", "sloppy-windows-1252", "sloppy-windows-1251", "sloppy-windows-1250", "macroman", "cp437")


@runtime_checkable
class Repair(Protocol):
    """Rewrites the translations of one sentence together, so that they stay alike."""

    name: ClassVar[str]
    # A pattern, valid in both `re` and Arrow, that any text to be repaired has. It spares most rows the call.
    trigger: ClassVar[str]

    def repaired(self, texts: Sequence[str]) -> list[str]: ...


def _two_bytes_misread(encoding: str) -> str:
    """Returns a pattern for the first two bytes of a UTF-8 character, as this encoding shows them."""
    first, second = (bytes(values).decode(encoding) for values in (range(0xC2, 0xF5), range(0x80, 0xC0)))
    return f"[{first}][{second}]"


class Mojibake:
    """Decodes UTF-8 that was read in another encoding, as in `TÃ¼r`."""

    name: ClassVar[str] = "mojibake"
    # The second byte of `à` is a no-break space, which often became a plain one or was stripped.
    trigger: ClassVar[str] = "|".join([*map(_two_bytes_misread, _MISTAKEN_FOR), "[ÂÃ] "])

    def repaired(self, texts: Sequence[str]) -> list[str]:
        return [ftfy.fix_encoding(text) for text in texts]


class Entities:
    """Undoes entities that only escape the text, as in `L&apos;eau`. In a row with tags they are markup, and stay."""

    name: ClassVar[str] = "entities"
    trigger: ClassVar[str] = "&#?[0-9A-Za-z]{1,31};"

    def repaired(self, texts: Sequence[str]) -> list[str]:
        for _ in range(_MOST_ESCAPINGS):
            if any(map(_TAG.search, texts)):
                break
            texts = [_ENTITY.sub(_character, text) for text in texts]
        return list(texts)


def _character(entity: re.Match[str]) -> str:
    # `html.unescape` alone would also find `&copy` in `&copyright;`.
    is_known = entity[1].startswith("#") or f"{entity[1]};" in html.entities.html5
    return html.unescape(entity[0]) if is_known else entity[0]


class ByteOrderMarks:
    """Removes the byte order marks that joining or pasting files leaves inside text."""

    name: ClassVar[str] = "byte_order_mark"
    trigger: ClassVar[str] = "\ufeff"

    def repaired(self, texts: Sequence[str]) -> list[str]:
        return [text.replace("\ufeff", "") for text in texts]
