"""Proposes which files of one language each belong together."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath

from hf_zeroshot.data.discovery.file_names import SideName, is_source, pair_in, side_names, uncompressed, words_of
from hf_zeroshot.data.discovery.proposals import SAMPLE_ROWS, Proposal, reason_from
from hf_zeroshot.data.discovery.walking import Listing
from hf_zeroshot.data.readers import open_entry
from hf_zeroshot.data.readers.catalogues import stated_language
from hf_zeroshot.data.readers.columns import holds_text
from hf_zeroshot.data.readers.keyed import has_keys
from hf_zeroshot.data.readers.language_names import coded_language, is_major
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.recipe.schema import Entry
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.identification import identify_language, other_language

_NOT_PARALLEL = {
    **dict.fromkeys(("dict", "vocab"), "by its name it is a model's vocabulary."),
    **dict.fromkeys(("mono", "monolingual"), "by its name it is monolingual text, which data.monolingual takes."),
}
_FEWEST_ROWS_OF_LABELS = 20


class SideGrouping:
    """Groups the files whose paths differ only in the language. Where a path can be read two ways, its text decides.

    Attributes:
        proposals: The corpora.
        skipped: Each file that is in none, and why.
    """

    def __init__(self, files: Sequence[str], listing: Listing) -> None:
        self.skipped: dict[str, str] = {}
        self._listing = listing
        self._tops: dict[str, list[str]] = {}
        # The root's own name may hold the pair, as in deu-eng/train.src.
        self._prefix = f"{Path(listing.root).name}/" if pair_in(Path(listing.root).name) else ""
        groups = self._groups([file for file in files if self._is_usable(file)])
        self.proposals = [proposal for pattern, tags in groups.items() for proposal in self._proposals(pattern, tags)]

    def _is_usable(self, file: str) -> bool:
        """Reads the top of the file, unless its name rules it out."""
        by_name = [_NOT_PARALLEL[word] for word in words_of(file) if word in _NOT_PARALLEL]
        if by_name and file not in self._listing.named:
            self.skipped[file] = by_name[0]
        elif not side_names(self._prefix + file) and not has_keys(Location(file, self._listing.root)):
            self.skipped[file] = "it is not a table, and its name gives no language."
        else:
            try:
                self._tops[file] = list(islice(filter(None, self._texts(file)), SAMPLE_ROWS))
                if not self._tops[file]:
                    self.skipped[file] = "it is empty."
            except UsageError as error:
                self.skipped[file] = reason_from(error, self._listing.root, file)
        return file not in self.skipped

    def _texts(self, file: str) -> Iterator[str]:
        code = next((name.tag for name in side_names(file)), "en")
        return (row[0] for row in open_entry(Entry(files={code: file}), self._listing.root, "monolingual").rows())

    def _groups(self, files: Sequence[str]) -> dict[str, dict[str, str]]:
        """Returns, for each pattern, its files with their languages."""
        readings = {file: side_names(self._prefix + file) for file in files}
        sharing = defaultdict(list)
        for name in (name for names in readings.values() for name in names):
            sharing[name.pattern].append(name.tag)
        # A program's file of default messages has no language in its name: messages.properties, values/strings.xml.
        defaults = {re.sub(r"[-_.]\*", "", pattern): pattern for pattern in sharing}
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for file, names in readings.items():
            location = Location(file, self._listing.root)
            stated = coded_language(stated_language(location))
            if (pattern := defaults.get(uncompressed(self._prefix + file))) and has_keys(location):
                groups[pattern][file] = stated or other_language(" ".join(self._tops[file]), "en") or "en"
            elif names:
                name = self._likeliest(
                    file, [name for name in names if len(sharing[name.pattern]) > 1] or names[:1], sharing
                )
                groups[name.pattern][file] = stated or name.tag
            else:
                self.skipped[file] = "it is not a table, and its name gives no language."
        return groups

    def _likeliest(self, file: str, names: Sequence[SideName], sharing: dict[str, list[str]]) -> SideName:
        """Chooses among readings: in de/art.txt, `art` is a code too."""
        tags = {name.tag for name in names}
        by_text = identify_language(" ".join(self._tops[file]), sorted(tags)) if len(tags) > 1 else None
        return max(names, key=lambda name: (name.tag == by_text, any(map(is_major, sharing[name.pattern]))))

    def _proposals(self, pattern: str, tags: dict[str, str]) -> list[Proposal]:
        holding_text = [file for file in tags if self._holds_sentences(file, tags[file], pair_in(pattern))]
        if len(holding_text) > 1:
            for file in tags.keys() - holding_text:
                self.skipped[file] = f"it does not hold '{tags[file]}' sentences, but ids, labels or the like."
            tags = {file: tags[file] for file in holding_text}
        if len(set(tags.values())) == len(tags) > 1:
            return [Proposal(tags)]
        # WMT gives each language both as a source and as a reference.
        proposals = [
            Proposal({source: tags[source]} | others, source=source)
            for source in filter(is_source, tags)
            if (others := {file: tag for file, tag in tags.items() if is_source(file) is False and tag != tags[source]})
            and len(set(others.values())) == len(others)
        ]
        for file in tags.keys() - {file for proposal in proposals for file in proposal.files}:
            cause = "no file of the same name holds another language" if len(tags) == 1 else "so is another side"
            self.skipped[file] = f"by its name it is in '{tags[file]}', but {cause}."
        return proposals

    def _holds_sentences(self, file: str, tag: str, pair: tuple[str, str] | None) -> bool:
        """Tells a side from a file such as deu-eng/train.id, which names the corpus that each row came from."""
        top = self._tops[file]
        if pair and base_language(tag) not in map(base_language, pair) and PurePosixPath(file).suffix == ".id":
            return False
        return holds_text(top) and (len(top) < _FEWEST_ROWS_OF_LABELS or len(set(top)) > 2)
