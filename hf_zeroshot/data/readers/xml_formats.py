"""TMX, XLIFF 1.2 and 2, and WMT's XML, each read a unit at a time."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element, ParseError, iterparse

from hf_zeroshot.data.readers.inline_markup import UnitMarkup, local_name
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import Doubt
from hf_zeroshot.data.readers.units import Side
from hf_zeroshot.runtime.errors import UsageError

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_UNFINISHED = ("new", "initial", "needs-")

Units = Iterator[list[Side] | Doubt]


def xml_units(location: Location) -> Units:
    """The file's root element tells the format."""
    kind = location.file_name.rpartition(".")[2].upper().replace("XLF", "XLIFF")
    with location.open() as file:
        try:
            ancestors: list[Element] = []
            for event, element in iterparse(file, ("start", "end")):
                if event == "start":
                    if not ancestors:
                        if local_name(element) not in _FORMATS:
                            raise UsageError(
                                f"{location.name} starts with <{local_name(element)}>, so it is not TMX, XLIFF or "
                                "WMT's XML. List a file of one language under `files`."
                            )
                        readers = _FORMATS[local_name(element)]
                    ancestors.append(element)
                    continue
                ancestors.pop()
                if read := readers.get(local_name(element)):
                    yield from read(element, ancestors)
                    ancestors[-1].remove(element)
        except UsageError:
            raise
        except (ParseError, RecursionError) as error:
            raise UsageError(f"{location.name} is not valid {kind}: {error}. Correct it there.") from None
        except (ValueError, LookupError) as error:
            raise UsageError(
                f'Can\'t read {location.name}: {error}. Save it as UTF-8, with encoding="UTF-8" in its first line.'
            ) from None


def _tmx_unit(unit: Element, ancestors: list[Element]) -> Units:
    markup = UnitMarkup()
    yield [
        Side("", tuv.get(_XML_LANG) or tuv.get("lang") or "", "".join(map(markup.text, tuv.iterfind("{*}seg"))))
        for tuv in unit.iterfind("{*}tuv")
    ]


def _xliff_unit(unit: Element, ancestors: list[Element]) -> Units:
    """A `trans-unit` of 1.2 holds its own source and target. A `unit` of 2 holds segments that do."""
    # Inner elements override outer ones.
    stated = {key: value for element in (*ancestors, unit) for key, value in element.attrib.items()}
    if stated.get("translate") == "no" or stated.get("restype") == "x-gettext-domain-header":
        return
    native = {data.get("id", ""): UnitMarkup().text(data) for data in unit.iterfind("{*}originalData/{*}data")}
    for segment in unit.findall("{*}segment") or [unit]:
        source, target = segment.find("{*}source"), segment.find("{*}target")
        if source is None or target is None:
            continue
        markup = UnitMarkup(native)
        sides = [
            Side(role, stated.get(old) or stated.get(new) or element.get(_XML_LANG) or "", markup.text(element))
            for role, old, new, element in (
                ("source", "source-language", "srcLang", source),
                ("target", "target-language", "trgLang", target),
            )
        ]
        if not sides[1].text.strip():
            continue
        if (target.get("state") or segment.get("state") or "").startswith(_UNFINISHED):
            yield Doubt(f"unit {unit.get('id')}", "a translation whose state is unfinished is left out.")
        else:
            yield sides


def _wmt_document(document: Element, ancestors: list[Element]) -> Units:
    """Segments meet by their ids. Of several references, the first counts. Systems' outputs are left out."""
    segments: dict[str, list[Side]] = {}
    for role in ("src", "ref"):
        for side in document.iterfind(f"{{*}}{role}"):
            for number, segment in enumerate(side.iterfind(".//{*}seg"), 1):
                if text := "".join(segment.itertext()).strip():
                    segments.setdefault(segment.get("id", str(number)), []).append(
                        Side(role, side.get("lang", ""), text)
                    )
    yield from segments.values()


_FORMATS: dict[str, dict[str, Callable[[Element, list[Element]], Units]]] = {
    "tmx": {"tu": _tmx_unit},
    "xliff": {"trans-unit": _xliff_unit, "unit": _xliff_unit},
    "dataset": {"doc": _wmt_document},
}
