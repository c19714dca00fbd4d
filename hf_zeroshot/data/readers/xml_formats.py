"""TMX, XLIFF 1.2 and 2, and WMT's XML, each read a unit at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import IO
from xml.etree.ElementTree import Element, ParseError, iterparse

from hf_zeroshot.data.readers.inline_markup import UnitMarkup, local_name
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import Doubt
from hf_zeroshot.data.readers.units import Side
from hf_zeroshot.formats.document import State
from hf_zeroshot.formats.xliff import read_segments
from hf_zeroshot.runtime.errors import UsageError

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_CHUNK_BYTES = 2**18

Units = Iterator[list[Side] | Doubt]


def xml_units(location: Location) -> Units:
    """Reads the file in the format that its root element tells."""
    kind = location.file_name.rpartition(".")[2].upper().replace("XLF", "XLIFF")
    try:
        root = root_tag(location)
        if root != "xliff" and root not in _FORMATS:
            raise UsageError(
                f"{location.name} starts with <{root}>, so it is not TMX, XLIFF or WMT's XML. List a file of one "
                "language under `files`."
            )
        with location.open() as file:
            yield from _xliff_units(file, location.name) if root == "xliff" else _units(file, *_FORMATS[root])
    except UsageError:
        raise
    except (ParseError, RecursionError) as error:
        raise UsageError(f"{location.name} is not valid {kind}: {error}. Correct it there.") from None
    except (ValueError, LookupError) as error:
        raise UsageError(
            f'Can\'t read {location.name}: {error}. Save it as UTF-8, with encoding="UTF-8" in its first line.'
        ) from None


def root_tag(location: Location) -> str:
    """Reads just the name of the file's first element."""
    with location.open() as file:
        return local_name(next(iterparse(file, ("start",)))[1])


def _units(file: IO[bytes], tag: str, read: Callable[[Element], Units]) -> Units:
    ancestors: list[Element] = []
    for event, element in iterparse(file, ("start", "end")):
        if event == "start":
            ancestors.append(element)
            continue
        ancestors.pop()
        if local_name(element) == tag:
            yield from read(element)
            # Frees it. Looking for it among the children would take ever longer.
            del ancestors[-1][:]


def _tmx_unit(unit: Element) -> Units:
    markup = UnitMarkup()
    yield [
        Side("", tuv.get(_XML_LANG) or tuv.get("lang") or "", "".join(map(markup.text, tuv.iterfind("{*}seg"))))
        for tuv in unit.iterfind("{*}tuv")
    ]


def _xliff_units(file: IO[bytes], name: str) -> Units:
    unit, native = None, {}
    for segment in read_segments(iter(partial(file.read, _CHUNK_BYTES), b""), name):
        if segment.unit is not unit:
            unit = segment.unit
            native = {data.get("id", ""): UnitMarkup().text(data) for data in unit.iterfind("originalData/data")}
        if segment.state is State.DRAFT:
            yield Doubt(f"line {segment.source.line}", "a translation whose state is unfinished is left out.")
        elif segment.state is State.FINISHED and segment.target is not None:
            markup = UnitMarkup(native)
            yield [
                Side("source", segment.source_language, markup.text(segment.source)),
                Side("target", segment.target_language, markup.text(segment.target)),
            ]


def _wmt_document(document: Element) -> Units:
    """Pairs segments by their ids. Of several references, the first counts. Systems' outputs are left out."""
    segments: dict[str, list[Side]] = {}
    for role in ("src", "ref"):
        for side in document.iterfind(f"{{*}}{role}"):
            for number, segment in enumerate(side.iterfind(".//{*}seg"), 1):
                if text := "".join(segment.itertext()).strip():
                    segments.setdefault(segment.get("id", str(number)), []).append(
                        Side(role, side.get("lang", ""), text)
                    )
    yield from segments.values()


# By root element: the tag of a unit, and what reads one.
_FORMATS = {"tmx": ("tu", _tmx_unit), "dataset": ("doc", _wmt_document)}
