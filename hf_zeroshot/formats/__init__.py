"""Files as units of text and back, one module a format."""

from hf_zeroshot.formats.document import Document
from hf_zeroshot.formats.markdown import Markdown
from hf_zeroshot.formats.po import Catalogue
from hf_zeroshot.formats.resources import AndroidStrings, Arb, JsonMessages, Properties
from hf_zeroshot.formats.subtitles import SubRip, WebVtt
from hf_zeroshot.formats.xliff import Xliff

_KINDS = (Catalogue, Xliff, JsonMessages, Arb, Properties, AndroidStrings, SubRip, WebVtt, Markdown)
FORMATS: dict[str, type[Document]] = {kind.format: kind for kind in _KINDS}


def format_of(file_name: str) -> type[Document] | None:
    """Returns the format that a file's suffix stands for, if any."""
    return next((kind for kind in _KINDS if file_name.lower().endswith(kind.suffixes)), None)
