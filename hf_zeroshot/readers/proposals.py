"""Proposes, from their names and headers, how to read a user's files as corpora."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path, PurePosixPath

import babel
import langcodes
from fsspec.utils import infer_compression

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language, parse_code
from hf_zeroshot.readers import DELIMITED, TABLE_SUFFIXES, WORKBOOKS, open_entry
from hf_zeroshot.readers.catalogues import is_compiled, is_keyed, stated_language
from hf_zeroshot.readers.columns import (
    SPLIT_WORDS,
    code_without_variety,
    coded_language,
    holds_text,
    is_major,
    named_language,
)
from hf_zeroshot.readers.records import has_keys, text_column
from hf_zeroshot.readers.source import Location, SplitLabel, sentence_of
from hf_zeroshot.recipe.schema import Entry
from hf_zeroshot.text.checks import length_in_letters
from hf_zeroshot.text.identification import can_identify, identify_language, other_language

SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Proposal:
    """One corpus before its text is verified: a table, one file a language, or one file of monolingual text."""

    tags: dict[str, str]  # each side's file or column, with its language as the files spell it
    table: str | None = None
    sheet: str | None = None
    split: str | None = None  # the value of the table's split column
    needs_columns: bool = False  # whether the table can't be read as proposed without `columns`
    names_own_languages: bool = False  # in each row, so that `columns` can't rename them
    source: str | None = None  # the side that is the source, if only that direction is meant
    notes: list[str] = field(default_factory=list)  # guesses that the user should hear of

    @property
    def files(self) -> list[str]:
        return [self.table] if self.table else list(self.tags)

    @property
    def path(self) -> str:
        """The table or the first side, whose name tells the split. A sheet counts as a file in its workbook."""
        return "/".join(filter(None, (self.files[0], self.sheet)))


def reason_from(error: UsageError, root: str, file: str = "") -> str:
    """Words an error as the reason for skipping a file, with paths relative to the root."""
    message = str(error).replace(f"{root.rstrip('/')}/", "")
    return message.removeprefix(f"Can't read {file}: ").removeprefix(f"{file}: ").removeprefix(f"{file}, ")


# What a corpus file's path proposes: its language, its pair of languages and its split.

_WORD = re.compile(
    r"(?:b\+)?(?P<letters>[^\W\d_]+)"
    r"(?:[-_+](?:r?[A-Z]{2}|[A-Z][a-z]{3}|419|han[st]|latn|cyrl)(?![^\W_])){0,2}(?:@[a-z]+)?"
)
_PAIR = re.compile(
    r"(?<![^\W_])(?=([A-Za-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})?)[-_2]([A-Za-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})?)(?![^\W_]))"
)
# Valid codes that in a file's name mean something else.
_NOT_LANGUAGES = re.compile(
    "ids|bak|log|tmp|bpe|spm|tok|bin|out|xml|sgm|csv|tsv|tab|yml|ini|cfg|png|jpg|pdf|zip|tar|all|wmt|ted|tst|npy|pkl|sh"
)
# In `ENG_no_tag` and `de_at_home`, the second word is neither a language nor a region.
_PHRASE = re.compile(r"(no|in|at|to|is|as|be|by|my|so)[-_][^\W\d_]")
_SIDE_ROLE = re.compile(r"(?<![^\W_])(?:(?P<source>src|source)|ref|tgt|trg|target)(?![^\W_])")
_SPLIT = re.compile(
    rf"(?<![a-z])(?:news[a-z]*?)?(?:{'|'.join(f'(?P<{split}>{words})' for split, words in SPLIT_WORDS.items())})"
    r"(?:sets?|data)?(?![a-z])"
)
# These are also subjects, as in Sustainable_Development.
_ALSO_A_SUBJECT = ("development", "evaluation", "testing", "tuning", "tune")
_WORDS_FOR_DATA = re.compile(r"corpus|corpora|data|dataset|sets?|split|text|parallel|final|mt|\d+")


@dataclass(frozen=True)
class SideName:
    """One way to read a path as that of a file in one language."""

    tag: str
    pattern: str  # the path with * for the language, which the other sides share


def uncompressed(path: str) -> str:
    """Takes .gz or the like off a path."""
    return path.rpartition(".")[0] if infer_compression(path.lower()) else path


def suffix_of(path: str) -> str:
    """Returns the suffix that tells a file's format, in lower case."""
    return PurePosixPath(uncompressed(path)).suffix.lower()


def words_of(path: str) -> list[str]:
    """Splits a path into its words and numbers, in lower case: `corpusTest.de` has corpus, test and de."""
    return re.findall(r"[^\W\d_]+|\d+", _lower_case(path))


def _lower_case(path: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower()


def splits_of(paths: Sequence[str]) -> list[str]:
    """Gives each path `train`, `validation` or `test`: by its name, else by the nearest folder that tells."""
    paths = list(map(_lower_case, paths))
    around_train = {_around(path, match) for path in paths for match in _SPLIT.finditer(path) if match["train"]}

    def split_of(path: str) -> str:
        for match in reversed(list(_SPLIT.finditer(path))):
            before, after = re.split("[./]", path[: match.start()])[-1], re.split("[./]", path[match.end() :])[0]
            stands_alone = all(_WORDS_FOR_DATA.fullmatch(w) or _language(w) for w in words_of(f"{before} {after}"))
            if match[0] not in _ALSO_A_SUBJECT or stands_alone or _around(path, match) in around_train:
                return match.lastgroup or ""
        return "train"

    return list(map(split_of, paths))


def _around(path: str, match: re.Match[str]) -> tuple[str, str]:
    return path[: match.start()], path[match.end() :]


def _language(word: str) -> str | None:
    if _NOT_LANGUAGES.fullmatch(word.lower()):
        return None
    named = named_language(word) if len(word) > 3 else None
    return coded_language(word) or (named if named and is_major(named) else None)


def _pairs(text: str) -> list[re.Match[str]]:
    return [
        match
        for match in _PAIR.finditer(text)
        if _language(match[1]) and _language(match[2]) and not _is_qualified(f"{match[1]}-{match[2]}")
    ]


def _ends_in_phrase(pair: re.Match[str]) -> bool:
    return bool(_PHRASE.match(pair.string, pair.start(2)))


def _is_qualified(tag: str) -> bool:
    """Tells a language with its region or script, such as `pt-BR`, from a pair, such as `DE-EN` or `de-en`."""
    code = parse_code(tag)
    if code is None or not tag[:2].islower() or not langcodes.tag_is_valid(str(code)):
        return False
    return bool(code.script or (code.region and not tag.islower()))


def _is_locale(language: str, region: str) -> bool:
    try:
        return len(region) == 2 and babel.Locale.parse(f"{language}_{region}").territory == region.upper()
    except (ValueError, babel.UnknownLocaleError):
        return False


def pair_in(path: str) -> tuple[str, str] | None:
    """Finds the two languages of `train.de-en.tsv` or `deu-eng/x.txt`, in that order."""
    for part in reversed(PurePosixPath(path).parts):
        matches = [match for match in _pairs(part) if not _ends_in_phrase(match)] or _pairs(part)
        pairs = [(_language(match[1]) or "", _language(match[2]) or "") for match in matches]
        if pairs := [pair for pair in pairs if any(map(is_major, pair)) and len(set(map(base_language, pair))) == 2]:
            return max(reversed(pairs), key=lambda pair: sum(map(is_major, pair)))
    return None


def is_source(path: str) -> bool | None:
    """Tells whether the file is named as a source, or as a reference or target. It is None for neither."""
    roles = list(_SIDE_ROLE.finditer(PurePosixPath(path).name))
    return bool(roles[-1]["source"]) if roles else None


def side_names(path: str) -> list[SideName]:
    """Lists the ways to read the path, likeliest first. A major language that ends the name rules out other words."""
    path = uncompressed(path)
    pairs = [
        match for match in _pairs(path) if is_major(match[1]) and is_major(match[2]) and not _ends_in_phrase(match)
    ]
    places = list(_languages_in(path, [range(match.start(), match.end(2)) for match in pairs]))
    ends_in_language = bool(places) and places[0][0].stop == len(path) and is_major(places[0][1])
    names = []
    for place, tag in places[:1] if ends_in_language else places:
        names.append(SideName(tag, _pattern(path, [place])))
        # As in de/train.de.
        if len(repeats := [other for other, its in places if its == tag]) > 1:
            names.append(SideName(tag, _pattern(path, repeats)))
    if ends_in_language:
        return names
    if (role := is_source(path)) is not None and (pair := pair_in(path)):
        return [*names, SideName(pair[not role], _SIDE_ROLE.sub("*", path))]
    # What looks like a pair may be a locale in lower case, such as fr-ca.
    for match in _PAIR.finditer(path):
        if (match[1] + match[2]).islower() and not _ends_in_phrase(match) and _is_locale(match[1], match[2]):
            place = range(match.start(), match.end(2))
            names.insert(0, SideName(f"{match[1]}-{match[2].upper()}", _pattern(path, [place])))
    return names


def _languages_in(path: str, pairs: Sequence[range]) -> Iterator[tuple[range, str]]:
    """Yields each word that names a language, from the last. Neither half of a pair is the file's own language."""
    for word in reversed(list(_WORD.finditer(path))):
        start, end = word.span() if _is_qualified(word[0]) or "@" in word[0] else word.span("letters")
        is_free = not any(start in pair for pair in pairs) and not path[end : end + 1].isdigit()
        if is_free and (tag := _language(path[start:end])):
            yield range(start, end), tag


def _pattern(path: str, places: Sequence[range]) -> str:
    """Puts * in these places, which run from the last to the first."""
    for place in places:
        path = f"{path[: place.start]}*{path[place.stop :]}"
    return _SIDE_ROLE.sub("side", path)


# Lists the files that may be corpora, and says why each other one is not.

_HIDDEN = (".", "__", "~$")
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|copying|notice|changelog|citation)(\..*|[-_][a-z]{2}(\..*)?)?", re.I)
_OTHER_SUFFIXES = re.compile(
    r"\.(md|rst|ya?ml|toml|ini|cfg|log|py|ipynb|js|css|html?|pdf|docx?|odt|srt|vtt|pot|"
    r"png|jpe?g|gif|svg|webp|ico|mp[34]|wav|flac|ogg|ttf|bin|idx|npy|pkl|model|safetensors|arrow)"
)
_NOT_IN_CORPORA = ("trainer_state.json", "training_log.json", "tokenizer_config.json", "pyvenv.cfg")


@dataclass
class Listing:
    """The files under some paths, named relative to `root`."""

    root: str
    files: list[str] = field(default_factory=list)
    named: set[str] = field(default_factory=set)  # given one by one, so that their names rule none of them out
    skipped: dict[str, str] = field(default_factory=dict)  # a file or folder, and why


def list_files(paths: Sequence[Path]) -> Listing:
    """Searches folders and .zip archives at any depth. The paths must be absolute, and exist."""
    listing = Listing(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    listing.named.update(path.relative_to(listing.root).as_posix() for path in paths)
    searched: set[Path] = set()
    copies: dict[str, str] = {}
    found = dict(item for path in paths for item in _walk(path, listing, searched))
    # A compiled catalogue comes after its .po file, of which it is then a copy.
    for name, reason in sorted(found.items(), key=lambda item: item[0].endswith(".mo")):
        if reason is None and (twin := copies.setdefault(re.sub(r"\.mo$", ".po", uncompressed(name)), name)) != name:
            reason = f"it is taken for a copy of {twin}."
        if reason is None:
            listing.files.append(name)
        else:
            listing.skipped[name] = reason
    return listing


def _walk(path: Path, listing: Listing, searched: set[Path]) -> Iterator[tuple[str, str | None]]:
    """Yields each file's name with the reason to skip it, if there is one."""
    name = path.relative_to(listing.root).as_posix()
    is_named = name in listing.named
    if path.name.startswith(_HIDDEN) and not is_named:
        yield name, "it is hidden."
    elif not (os.path.isdir(path) or os.path.isfile(path)):
        yield name, "it is a broken link, or not a file."
    elif not os.access(path, os.R_OK | (os.X_OK if path.is_dir() else 0)):
        yield name, "you may not read it."
    elif not path.is_dir():
        yield from _members(path, name) if path.suffix.lower() == ".zip" else [(name, _why_not_text(name, is_named))]
    elif path.resolve() in searched or (not is_named and path.resolve() in Path(listing.root).resolve().parents):
        yield name, "it leads back to a folder that is searched, or that holds those."
    elif _is_run(path) and not is_named:
        yield name, "it holds a run, a model or a virtual environment."
    else:
        searched.add(path.resolve())
        # Links come last, so that a folder is found under its own name.
        for child in sorted(path.iterdir(), key=lambda child: (child.is_symlink(), child)):
            yield from _walk(child, listing, searched)


def _members(path: Path, name: str) -> list[tuple[str, str | None]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = sorted(info.filename for info in archive.infolist() if not info.is_dir())
    except (zipfile.BadZipFile, OSError):
        return [(name, "it is not a whole .zip archive.")]
    is_hidden = {member: any(part.startswith(_HIDDEN) for part in member.split("/")) for member in members}
    return [(f"{name}/{m}", "it is hidden." if is_hidden[m] else _why_not_text(m, is_named=False)) for m in members]


def _why_not_text(name: str, is_named: bool) -> str | None:
    suffix = suffix_of(name)
    if suffix in (".tar", ".tgz", ".zip", ".7z", ".rar"):
        return "only .zip archives are searched. Unpack it."
    if _OTHER_SUFFIXES.fullmatch(suffix):
        return "it is not of a format for parallel text."
    is_table = suffix in TABLE_SUFFIXES and suffix != ".txt"
    if _DOCUMENTATION.fullmatch(PurePosixPath(name).name) and not (is_table or is_named):
        return "by its name it is documentation."
    return None


def _is_run(folder: Path) -> bool:
    """Tells whether the folder is a run, an evaluation, a model or a virtual environment."""
    has_run = (folder / "recipe.yaml").exists() and any(folder.glob("checkpoint-*"))
    has_scores = (folder / "results.json").exists() and (folder / "translations").exists()
    return has_run or has_scores or any((folder / name).exists() for name in _NOT_IN_CORPORA)


# Proposes which files of one language each belong together.

_VOCABULARY_WORDS = ("dict", "vocab")
_MONOLINGUAL_WORDS = ("mono", "monolingual")
# Text in one language that is no corpus.
_OTHER_TEXT = re.compile(
    "readme|liesmich|lisezmoi|leeme|leggimi|licen[cszç][ei]?[asz]?|copying|copyright|notices?|authors|credits|"
    "changelog|citation|contributing|install|hyps?|hypothes[ei]s|preds?|predictions?|outputs?|stopwords?"
)
_FEWEST_MONOLINGUAL_ROWS = 10
_SHORTEST_SENTENCE = 12
_FEWEST_ROWS_OF_LABELS = 20


def is_named_monolingual(path: str) -> bool:
    """Tells whether a file or one of its folders is called so, as in `mono.de` and `monolingual/news.de`."""
    return any(word in _MONOLINGUAL_WORDS for word in words_of(path))


class SideGrouping:
    """Groups the files whose paths differ only in the language. Where a path can be read two ways, its text decides.

    Attributes:
        proposals: The parallel corpora.
        monolingual: The files that stand alone, and hold sentences in the language of their name.
        skipped: Each file that is in none, and why.
    """

    def __init__(self, files: Sequence[str], listing: Listing) -> None:
        self.skipped: dict[str, str] = {}
        self.monolingual: list[Proposal] = []
        self._listing = listing
        self._tops: dict[str, list[str]] = {}
        # The root's own name may hold the pair, as in deu-eng/train.src.
        self._prefix = f"{Path(listing.root).name}/" if pair_in(Path(listing.root).name) else ""
        groups = self._groups([file for file in files if self._is_usable(file)])
        unusable = (*listing.skipped, *self.skipped)
        self._broken = {(name.pattern, name.tag) for file in unusable for name in side_names(self._prefix + file)}
        self.proposals = [proposal for pattern, tags in groups.items() for proposal in self._proposals(pattern, tags)]

    def _is_usable(self, file: str) -> bool:
        """Reads the top of the file, unless its name rules it out."""
        if file not in self._listing.named and any(word in _VOCABULARY_WORDS for word in words_of(file)):
            self.skipped[file] = "by its name it is a model's vocabulary."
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
        if len(tags) == 1 or all(map(is_named_monolingual, tags)):
            for file, tag in tags.items():
                if reason := self._why_not_monolingual(file, tag, pattern):
                    self.skipped[file] = reason
                else:
                    self.monolingual.append(Proposal({file: tag}))
            return []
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
            self.skipped[file] = f"by its name it is in '{tags[file]}', but so is another side."
        return proposals

    def _why_not_monolingual(self, file: str, tag: str, pattern: str) -> str | None:
        """Judges a file that has no other side. A suffix such as .pl proves no language, so the text must show it."""
        alone = f"by its name it is in '{tag}', but no file of the same name holds another language"
        top, location, is_named = self._tops[file], Location(file, self._listing.root), is_named_monolingual(file)
        if any(map(_OTHER_TEXT.fullmatch, words_of(PurePosixPath(file).name))):
            return "by its name it is documentation, or a program's output."
        has_lost_side = any(other == pattern and its != tag for other, its in self._broken)
        if not is_named and (has_lost_side or pair_in(pattern) or is_source(file) is not None):
            return f"{alone} that can be read. It is taken for half of a pair."
        if has_keys(location) and not text_column(location):
            return f"{alone}."
        sentences = [text for text in top if length_in_letters(text) >= _SHORTEST_SENTENCE]
        fewest = 1 if is_named else _FEWEST_MONOLINGUAL_ROWS
        if not holds_text(top) or len(sentences) < max(fewest, len(top) / 2):
            return f"{alone}, and it has too few sentences to be monolingual text."
        if can_identify(tag):
            is_in_language = 2 * sum(bool(identify_language(text, [tag])) for text in sentences) >= len(sentences)
        else:
            is_in_language = not identify_language(" ".join(sentences), ["en"])
        return None if is_in_language or is_named else f"{alone}, and its text does not look like that language."

    def _holds_sentences(self, file: str, tag: str, pair: tuple[str, str] | None) -> bool:
        """Tells a side from a file such as deu-eng/train.id, which names the corpus that each row came from."""
        top = self._tops[file]
        if pair and base_language(tag) not in map(base_language, pair) and PurePosixPath(file).suffix == ".id":
            return False
        return holds_text(top) and (len(top) < _FEWEST_ROWS_OF_LABELS or len(set(top)) > 2)


# Proposes how to read the files that hold several languages.

# Where a table without a header may have its text: first, after a row's id, or after each side's id.
_USUAL_POSITIONS = ((1, 2), (2, 3), (2, 4), (3, 4))


def is_table(file: str, root: str) -> bool:
    """Tells whether the file holds several languages. One whose suffix allows both is judged by its first lines."""
    suffix = suffix_of(file)
    if suffix not in TABLE_SUFFIXES:
        return False
    location = Location(file, root)
    if suffix == ".mo":
        return is_compiled(location)
    if suffix == ".txt":
        lines = [line for line in islice(location.lines(), SAMPLE_ROWS) if line.strip()]
        return 2 * sum("\t" in line.strip() for line in lines) > len(lines) or not side_names(file)
    if suffix == ".xml":
        with location.open() as opened:
            has_languages = re.search(rb"<(tmx|xliff|ref)\s", opened.read(1_000_000))
        return bool(has_languages) or not (side_names(file) or is_keyed(location))
    if text_column(location):
        return not side_names(file) or _opens_as_table(file, root)
    return not is_keyed(location) or (suffix == ".json" and not side_names(file) and _opens_as_table(file, root))


def _opens_as_table(file: str, root: str) -> bool:
    try:
        return bool(open_entry(Entry(table=file), root, "train"))
    except UsageError:
        return False


def table_proposals(file: str, sheet: str | None, root: str) -> list[Proposal]:
    """Proposes one corpus, or one for each split if the table has a split column."""
    try:
        source = open_entry(Entry(table=file, sheet=sheet, split="all"), root, "train")
    except UsageError:
        if suffix_of(file) in (*DELIMITED, *WORKBOOKS) and (proposal := _without_header(file, sheet, root)):
            return [proposal]
        raise
    headers = source.headers or {language: language for language in source.languages}
    tags = {header: coded_language(header) or language for language, header in headers.items()}
    # With `columns` in the recipe, a guess is settled, and training does not warn of it again.
    needs_columns = bool(source.guesses) or list(map(code_without_variety, tags.values())) != source.languages
    proposal = Proposal(tags, file, sheet, None, needs_columns, not source.headers, notes=list(source.guesses))
    for column in source.unknown_columns:
        proposal.notes.append(
            f"{file}: the column '{column}' is not read, since it names no language that we know. If it holds one, "
            "give it a code in the entry's `columns`."
        )
    if not source.has_splits:
        return [proposal]
    labels = dict.fromkeys(item.name for item in source.cells() if isinstance(item, SplitLabel))
    if unknown := [label for label in labels if label not in SPLIT_WORDS]:
        proposal.notes.append(f"{file}: the rows whose split is {', '.join(unknown[:5])} are left out.")
    return [replace(proposal, split=split) for split in SPLIT_WORDS if split in labels]


def _without_header(file: str, sheet: str | None, root: str) -> Proposal | None:
    """Takes the languages from the file's name: both, or one beside English. The text may show them the other way."""
    pair = pair_in(f"{Path(root).name}/{file}/{sheet or ''}")
    languages = pair or next((("en", name.tag) for name in side_names(file)), None)
    if languages is None or not (sides := _text_columns(file, sheet, root)):
        return None
    found = [identify_language(text, languages) for text in sides.values()]
    straight, swapped = (sum(a == b for a, b in zip(found, way, strict=True)) for way in (languages, languages[::-1]))
    if pair is None and (found.count("en") != 1 or base_language(languages[1]) == "en"):
        return None
    tags = dict(zip(sides, languages[::-1] if swapped > straight else languages, strict=True))
    order = " and ".join(f"column {position} as {tag}" for position, tag in tags.items())
    note = f"{file} names no languages in a header. By its name and text, read {order}."
    return Proposal(tags, file, sheet, needs_columns=True, notes=[note])


def _text_columns(file: str, sheet: str | None, root: str) -> dict[str, str]:
    """Finds the first two columns that hold text, and returns the top of each by its position."""
    for positions in _USUAL_POSITIONS:
        columns = dict(zip(("en", "de"), map(str, positions), strict=True))
        try:
            cells = islice(
                open_entry(Entry(table=file, sheet=sheet, columns=columns), root, "train").cells(), SAMPLE_ROWS
            )
            sides = list(zip(*(map(sentence_of, row) for row in cells if isinstance(row, list)), strict=True))
        except UsageError:
            break
        if sides and all(map(holds_text, sides)):
            return dict(zip(columns.values(), map(" ".join, sides), strict=True))
    return {}
