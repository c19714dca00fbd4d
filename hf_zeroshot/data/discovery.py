"""Finds a recipe's entries among a user's files, and prints the plan: names propose a reading, and the text decides."""

import os
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, combinations, islice
from pathlib import Path, PurePosixPath

from tabulate import tabulate

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import base_language, parse_code
from hf_zeroshot.common.progress import printable
from hf_zeroshot.common.sources import Location, RowWarning, sentence_of
from hf_zeroshot.data.cleaning import EMPTY, Cleaner
from hf_zeroshot.data.entries import StoredEntry
from hf_zeroshot.data.pairs import cleaned_pairs, refuse_empty
from hf_zeroshot.data.verification import report
from hf_zeroshot.readers import DELIMITED, TABLE_SUFFIXES, WORKBOOKS, open_entry
from hf_zeroshot.readers.catalogues import is_compiled, is_keyed, stated_language
from hf_zeroshot.readers.columns import holds_text
from hf_zeroshot.readers.names import (
    SPLIT_WORDS,
    SideName,
    code_without_variety,
    coded_language,
    is_major,
    is_source,
    merged_varieties,
    pair_in,
    side_names,
    splits_of,
    suffix_of,
    uncompressed,
    words_of,
)
from hf_zeroshot.readers.records import has_keys, text_column
from hf_zeroshot.readers.sheets import filled_sheets
from hf_zeroshot.recipe.schema import SPLITS, Entry
from hf_zeroshot.text.checks import length_in_letters
from hf_zeroshot.text.identification import can_identify, identify_language, other_language

_SAMPLE_ROWS = 100
_HIDDEN = (".", "__", "~$")
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|copying|notice|changelog|citation)(\..*|[-_][a-z]{2}(\..*)?)?", re.I)
_OTHER_SUFFIXES = re.compile(
    r"\.(md|rst|ya?ml|toml|ini|cfg|log|py|sh|ipynb|js|css|html?|pdf|docx?|odt|srt|vtt|pot|"
    r"strings(dict)?|xcstrings|resx|ftl|php|"
    r"png|jpe?g|gif|svg|webp|ico|mp[34]|wav|flac|ogg|ttf|bin|idx|npy|pkl|model|safetensors|arrow)"
)
_NOT_IN_CORPORA = ("trainer_state.json", "training_log.json", "tokenizer_config.json", "pyvenv.cfg")


@dataclass
class Proposal:
    """One corpus: a table, one file a language, or one file of monolingual text."""

    tags: dict[str, str]  # each side's file or column, with its language as the files spell it
    table: str | None = None
    sheet: str | None = None
    own_split: str | None = None  # the value of the table's split column
    needs_columns: bool = False  # whether the table can't be read as proposed without `columns`
    names_own_languages: bool = False  # in each row, so that `columns` can't rename them
    source: str | None = None  # the side that is the source, if only that direction is meant
    notes: list[str] = field(default_factory=list)  # guesses that the user should hear of
    split: str = "train"  # the list of the recipe's `data` that it goes into
    rows: int = 0  # once it is read

    @property
    def files(self) -> list[str]:
        """The names that the plan shows it under."""
        return [f"{self.table} (sheet {self.sheet})" if self.sheet else self.table] if self.table else list(self.tags)

    @property
    def path(self) -> str:
        """The table or the first side, whose name tells the split. A sheet counts as a file in its workbook."""
        return "/".join(filter(None, (self.table or self.files[0], self.sheet)))


class Listing:
    """Searches folders and .zip archives at any depth for files that may be corpora.

    Args:
        paths: Files and folders, which are absolute and exist.

    Attributes:
        root: The folder that every name is relative to.
        named: The files that were given one by one, so that their names rule none of them out.
        skipped: Each file or folder that is not used, and why. Every later step adds to it.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.root = os.path.commonpath([path if path.is_dir() else path.parent for path in paths])
        self.named = {path.relative_to(self.root).as_posix() for path in paths}
        self.files: list[str] = []
        self.skipped: dict[str, str] = {}
        self._searched: set[Path] = set()
        for path in paths:
            self._search(path)
        # A compiled catalogue comes after its .po file, of which it is then a copy.
        originals: dict[str, str] = {}
        for name in sorted(self.files, key=lambda name: name.endswith(".mo")):
            if (original := originals.setdefault(re.sub(r"\.mo$", ".po", uncompressed(name)), name)) != name:
                self.skipped[name] = f"it is taken for a copy of {original}."
        self.files = list(originals.values())

    def skip(self, names: Iterable[str], reason: str | UsageError) -> None:
        """Notes why some files are not used. An error's message loses the root, and the name that it starts with."""
        names = list(names)
        text, shown = str(reason).replace(f"{self.root.rstrip('/')}/", ""), " and ".join(names)
        text = text.removeprefix(f"Can't read {shown}: ").removeprefix(f"{shown}: ").removeprefix(f"{shown}, ")
        self.skipped |= dict.fromkeys(names, text)

    def _search(self, path: Path) -> None:
        name = path.relative_to(self.root).as_posix()
        is_named, needed = name in self.named, os.X_OK if os.path.isdir(path) else 0
        if path.name.startswith(_HIDDEN) and not is_named:
            self.skipped[name] = "it is hidden."
        elif not (os.path.isdir(path) or os.path.isfile(path)) or not os.access(path, os.R_OK | needed):
            self.skipped[name] = "it is a broken link, or not a file that you may read."
        elif path.is_file() and path.suffix.lower() == ".zip":
            self._search_archive(path, name)
        elif path.is_file():
            self._add(name)
        elif path.resolve() in self._searched or (not is_named and path.resolve() in Path(self.root).resolve().parents):
            self.skipped[name] = "it leads back to a folder that is searched, or that holds those."
        elif _is_run(path) and not is_named:
            self.skipped[name] = "it holds a run, a model or a virtual environment."
        else:
            self._searched.add(path.resolve())
            # Links come last, so that a folder is found under its own name.
            for child in sorted(path.iterdir(), key=lambda child: (child.is_symlink(), child)):
                self._search(child)

    def _search_archive(self, path: Path, name: str) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                for member in sorted(info.filename for info in archive.infolist() if not info.is_dir()):
                    if any(part.startswith(_HIDDEN) for part in member.split("/")):
                        self.skipped[f"{name}/{member}"] = "it is hidden."
                    else:
                        self._add(f"{name}/{member}")
        except (zipfile.BadZipFile, OSError):
            self.skipped[name] = "it is not a whole .zip archive."

    def _add(self, name: str) -> None:
        suffix = suffix_of(name)
        is_table = suffix in TABLE_SUFFIXES and suffix != ".txt"
        if suffix in (".tar", ".tgz", ".zip", ".7z", ".rar"):
            self.skipped[name] = "only .zip archives are searched. Unpack it."
        elif _OTHER_SUFFIXES.fullmatch(suffix):
            self.skipped[name] = "it is not of a format for parallel text."
        elif _DOCUMENTATION.fullmatch(PurePosixPath(name).name) and not (is_table or name in self.named):
            self.skipped[name] = "by its name it is documentation."
        else:
            self.files.append(name)


def _is_run(folder: Path) -> bool:
    """Tells whether the folder is a run, an evaluation, a model or a virtual environment."""
    has_run = (folder / "recipe.yaml").exists() and any(folder.glob("checkpoint-*"))
    has_scores = (folder / "results.json").exists() and (folder / "translations").exists()
    return has_run or has_scores or any((folder / name).exists() for name in _NOT_IN_CORPORA)


def _propose(listing: Listing) -> list[Proposal]:
    """Proposes a reading of each listed file, or notes in the listing why it has none."""
    proposals, tops = [], {}
    for file in listing.files:
        try:
            if _is_table(file, listing.root):
                proposals += _table_proposals(file, listing)
            else:
                tops[file] = _first_texts(file, listing)
        except UsageError as error:
            listing.skip([file], error)
    for pattern, tags in _grouped(tops, listing).items():
        if len(tags) > 1 and not all(map(_is_named_monolingual, tags)):
            proposals += _parallel_proposals(pattern, tags, tops, listing)
            continue
        for file, tag in tags.items():
            if reason := _why_not_monolingual(file, tag, pattern, tops[file], listing):
                listing.skipped[file] = reason
            else:
                proposals.append(Proposal({file: tag}))
    return sorted(proposals, key=lambda proposal: proposal.path)


# Files of one language each.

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
_NO_LANGUAGE = "it is not a table, and its name gives no language."


def _is_named_monolingual(path: str) -> bool:
    """Tells whether a file or one of its folders is called so, as in `mono.de` and `monolingual/news.de`."""
    return any(word in _MONOLINGUAL_WORDS for word in words_of(path))


@cache
def _readings(file: str, root: str) -> list[SideName]:
    """Lists a file's `side_names`. The root's own name may hold the pair, as in deu-eng/train.src."""
    return side_names(_with_pair(file, root))


def _with_pair(file: str, root: str) -> str:
    return f"{Path(root).name}/{file}" if pair_in(Path(root).name) else file


def _first_texts(file: str, listing: Listing) -> list[str]:
    """Reads the top of a file, unless its name rules it out."""
    if file not in listing.named and any(word in _VOCABULARY_WORDS for word in words_of(file)):
        raise UsageError("by its name it is a model's vocabulary.")
    if not _readings(file, listing.root) and not has_keys(Location(file, listing.root)):
        raise UsageError(_NO_LANGUAGE)
    code = next((name.tag for name in side_names(file)), "en")
    rows = open_entry(Entry(files={code: file}), listing.root, "monolingual").rows()
    if not (top := list(islice((text for (text,) in rows if text), _SAMPLE_ROWS))):
        raise UsageError("it is empty.")
    return top


def _grouped(tops: dict[str, list[str]], listing: Listing) -> dict[str, dict[str, str]]:
    """Returns, for each pattern of paths that differ only in the language, its files with their languages."""
    readings = {file: _readings(file, listing.root) for file in tops}
    sharing = defaultdict(list)
    for tag, pattern in chain.from_iterable(readings.values()):
        sharing[pattern].append(tag)
    # A program's file of default messages has no language in its name: messages.properties, values/strings.xml.
    defaults = {re.sub(r"[-_.]\*", "", pattern): pattern for pattern in sharing}
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for file, names in readings.items():
        location, text = Location(file, listing.root), " ".join(tops[file])
        stated = coded_language(stated_language(location))
        if (default := defaults.get(uncompressed(_with_pair(file, listing.root)))) and has_keys(location):
            groups[default][file] = stated or other_language(text, "en") or "en"
        elif names := [name for name in names if len(sharing[name.pattern]) > 1] or names[:1]:
            # In de/art.txt, `art` is a code too, so the text decides.
            tags = sorted({name.tag for name in names})
            by_text = identify_language(text, tags) if len(tags) > 1 else None
            tag, pattern = max(names, key=lambda name: (name.tag == by_text, any(map(is_major, sharing[name.pattern]))))
            groups[pattern][file] = stated or tag
        else:
            listing.skipped[file] = _NO_LANGUAGE
    return groups


def _parallel_proposals(
    pattern: str, tags: dict[str, str], tops: dict[str, list[str]], listing: Listing
) -> list[Proposal]:
    sides = {file: tag for file, tag in tags.items() if _holds_sentences(file, tag, tops[file], pair_in(pattern))}
    if len(sides) < 2:
        sides = tags
    for file in tags.keys() - sides.keys():
        listing.skipped[file] = f"it does not hold '{tags[file]}' sentences, but ids, labels or the like."
    if len(set(sides.values())) == len(sides):
        return [Proposal(sides)]
    # WMT gives each language both as a source and as a reference.
    proposals = []
    for source in filter(is_source, sides):
        references = {file: tag for file, tag in sides.items() if is_source(file) is False and tag != sides[source]}
        if references and len(set(references.values())) == len(references):
            proposals.append(Proposal({source: sides[source]} | references, source=source))
    for file in sides.keys() - {file for proposal in proposals for file in proposal.files}:
        listing.skipped[file] = f"by its name it is in '{tags[file]}', but so is another side."
    return proposals


def _holds_sentences(file: str, tag: str, top: list[str], pair: tuple[str, str] | None) -> bool:
    """Tells a side from a file such as deu-eng/train.id, which names the corpus that each row came from."""
    if pair and base_language(tag) not in map(base_language, pair) and PurePosixPath(file).suffix == ".id":
        return False
    return holds_text(top) and (len(top) < _FEWEST_ROWS_OF_LABELS or len(set(top)) > 2)


def _why_not_monolingual(file: str, tag: str, pattern: str, top: list[str], listing: Listing) -> str | None:
    """Judges a file that has no other side. A suffix such as .pl proves no language, so the text must show it."""
    alone = f"by its name it is in '{tag}', but no file of the same name holds another language"
    location, is_named = Location(file, listing.root), _is_named_monolingual(file)
    if any(map(_OTHER_TEXT.fullmatch, words_of(PurePosixPath(file).name))):
        return "by its name it is documentation, or a program's output."
    if has_keys(location) and not text_column(location):
        return f"{alone}."
    unusable = chain.from_iterable(_readings(other, listing.root) for other in listing.skipped)
    has_lost_side = any(name.pattern == pattern and name.tag != tag for name in unusable)
    if not is_named and (has_lost_side or pair_in(pattern) or is_source(file) is not None):
        return f"{alone} that can be read. It is taken for half of a pair."
    sentences = [text for text in top if length_in_letters(text) >= _SHORTEST_SENTENCE]
    if not holds_text(top) or len(sentences) < max(1 if is_named else _FEWEST_MONOLINGUAL_ROWS, len(top) / 2):
        return f"{alone}, and it has too few sentences to be monolingual text."
    if can_identify(tag):
        is_in_language = 2 * sum(bool(identify_language(text, [tag])) for text in sentences) >= len(sentences)
    else:
        is_in_language = not identify_language(" ".join(sentences), ["en"])
    return None if is_in_language or is_named else f"{alone}, and its text does not look like that language."


# Files of several languages.

# Where a table without a header may have its text: first, after a row's id, or after each side's id.
_USUAL_POSITIONS = ((1, 2), (2, 3), (2, 4), (3, 4))


def _is_table(file: str, root: str) -> bool:
    """Tells whether the file holds several languages. One whose suffix allows both is judged by its first lines."""
    suffix = suffix_of(file)
    if suffix not in TABLE_SUFFIXES:
        return False
    location = Location(file, root)
    if suffix == ".mo":
        return is_compiled(location)
    if suffix == ".txt":
        lines = [line for line in islice(location.lines(), _SAMPLE_ROWS) if line.strip()]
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


def _table_proposals(file: str, listing: Listing) -> list[Proposal]:
    sheets = filled_sheets(Location(file, listing.root)) if suffix_of(file) in WORKBOOKS else []
    if len(sheets) < 2:
        return _sheet_proposals(file, None, listing.root)
    proposals = []
    for sheet in sheets:
        try:
            proposals += _sheet_proposals(file, sheet, listing.root)
        except UsageError as error:
            listing.skip([f"{file} (sheet {sheet})"], error)
    return proposals


def _sheet_proposals(file: str, sheet: str | None, root: str) -> list[Proposal]:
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
    labels = source.splits()
    if unknown := sorted(labels - SPLIT_WORDS.keys()):
        proposal.notes.append(f"{file}: the rows whose split is {', '.join(unknown[:5])} are left out.")
    return [replace(proposal, own_split=split) for split in SPLIT_WORDS if split in labels] if labels else [proposal]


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
            rows = islice(
                open_entry(Entry(table=file, sheet=sheet, columns=columns), root, "train").cells(), _SAMPLE_ROWS
            )
            sides = list(zip(*(map(sentence_of, row) for row in rows if not isinstance(row, RowWarning)), strict=True))
        except UsageError:
            break
        if sides and all(map(holds_text, sides)):
            return dict(zip(columns.values(), map(" ".join, sides), strict=True))
    return {}


# From proposals to entries, by their text.

# Words that mark a copy of a corpus that was prepared for another toolkit, and those that mark the original.
_PREPARED = re.compile(r"bpe|spm|sp|tok|tokeni[sz]ed|lc|lower|lowercased?|tc|truecased?|norm|clean")
_ORIGINAL = ("raw", "orig", "original", "detok", "txt")
_SHOWN_PROBLEMS = 10
_NAMED_FOR_ONE_REASON = 30


def _skipped_lines(skipped: Mapping[str, str]) -> list[str]:
    """Words one line for each reason, with the files that it applies to."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in sorted(skipped.items()):
        by_reason.setdefault(reason, []).append(name)
    lines = []
    for reason, names in by_reason.items():
        more = f" and {len(names) - _NAMED_FOR_ONE_REASON:,} more" if len(names) > _NAMED_FOR_ONE_REASON else ""
        lines.append(f"Skipped {', '.join(names[:_NAMED_FOR_ONE_REASON])}{more}: {reason}")
    return lines


@dataclass(frozen=True)
class Discovered:
    """The `data` section that some files suggest."""

    root: str  # absolute; the entries' paths are relative to it
    train: list[Entry]
    validation: list[Entry]
    test: list[Entry]
    monolingual: list[Entry]
    skipped: dict[str, str]  # each other file, and why
    plan: str  # what to show the user: every file with its language, split and rows, or why it is skipped


def discover(paths: Sequence[Path]) -> Discovered:
    """Finds corpora with their languages and splits, reads them into the cache, and verifies them.

    Args:
        paths: Files, and folders to search at any depth.

    Raises:
        UsageError: If nothing is left to train on. A file that can't be used is only skipped.
    """
    paths = [Path(os.path.abspath(path.expanduser())) for path in paths]
    if missing := [path for path in paths if not os.path.lexists(path)]:
        raise UsageError(f"{missing[0]} does not exist. Name a file or a folder of parallel text.")
    listing = Listing(paths)
    proposals = _without_prepared_copies(_propose(listing), listing)
    codes, notes = _plain_codes(proposals), _choose_splits(proposals, listing)
    kept = [each for each in proposals if each.files[0] not in listing.skipped]
    kept = [each for each in kept if _verify(each, codes, listing)]
    by_split = {split: [each for each in kept if each.split == split] for split in SPLITS}
    if not by_split["train"]:
        alone = [each.path for each in by_split["monolingual"]]
        listing.skip(alone, "monolingual text is used only beside parallel text.")
        problems = [f"- {line}" for line in _skipped_lines(listing.skipped)[:_SHOWN_PROBLEMS]]
        fix = "Name line-aligned files as in train.en and train.de, or head a table's columns en and de."
        lines = [f"Found no parallel text to train on in {listing.root}.", *problems, fix]
        raise UsageError("\n".join(map(printable, lines)))
    kept = list(chain.from_iterable(by_split.values()))
    notes += [note.replace(f"{listing.root}/", "") for each in kept for note in each.notes] + _merges(kept, codes)
    lines = [f"Found in {listing.root}:", *_table(kept, codes), *dict.fromkeys(notes), *_skipped_lines(listing.skipped)]
    entries = {split: _entries(its, codes, split) for split, its in by_split.items()}
    return Discovered(listing.root, **entries, skipped=listing.skipped, plan="\n".join(map(printable, lines)))


def _choose_splits(proposals: Sequence[Proposal], listing: Listing) -> list[str]:
    """Gives each corpus its split, and returns any note. It skips a lone test.it, which is meant to be scored on."""
    parallel, alone = [p for p in proposals if len(p.tags) > 1], [p for p in proposals if len(p.tags) == 1]
    named = [p.own_split or split for p, split in zip(parallel, splits_of([p.path for p in parallel]), strict=True)]
    has_skipped_training = any("train" in word for file in listing.skipped for word in words_of(file))
    are_all_scored = len(set(named)) == 1 and "train" not in named and not has_skipped_training
    for proposal, split in zip(parallel, named, strict=True):
        proposal.split = "train" if are_all_scored else split
    for proposal, split in zip(alone, splits_of([p.path for p in alone]), strict=True):
        proposal.split = "monolingual"
        if split != "train":
            listing.skip(proposal.files, f"by its name it is {split} data, but it has no other side.")
    return [f"Every file is named as {named[0]} data, so all are used for training."] if are_all_scored else []


def _verify(proposal: Proposal, codes: Mapping[str, str], listing: Listing) -> bool:
    """Reads and verifies a corpus, and tells whether it can be used, or else notes why not.

    A corpus of several files that fails is tried again without each of them, so that one bad side costs no other.
    """
    try:
        proposal.rows = _checked_rows(proposal, codes, listing.root)
        return True
    except UsageError as error:
        reason = error
    files = proposal.files
    if len(files) > 2 and not proposal.source:
        for odd in reversed(files):
            rest = {file: tag for file, tag in proposal.tags.items() if file != odd}
            with suppress(UsageError):
                proposal.rows, proposal.tags = _checked_rows(replace(proposal, tags=rest), codes, listing.root), rest
                listing.skip([odd], reason)
                return True
    listing.skip(files, reason)
    return False


def _checked_rows(proposal: Proposal, codes: Mapping[str, str], root: str) -> int:
    entry = _entry(proposal, codes)
    stored = StoredEntry(entry, open_entry(entry, root, proposal.split), Cleaner())
    # Close calls are warned of when the recipe's data is read.
    report(stored.name, [problem for problem in stored.findings.problems if problem.is_certain])
    parts = cleaned_pairs([stored], Cleaner())
    if proposal.split == "train" or all(part.dropped.keys() == {EMPTY} for part in parts):
        refuse_empty(parts)
    return len(stored.text)


def _without_prepared_copies(proposals: Sequence[Proposal], listing: Listing) -> list[Proposal]:
    """Keeps, of train.de and train.bpe.de, the one that the fewest steps have changed."""
    copies = defaultdict(list)
    for proposal in proposals:
        copies[_unprepared(proposal)].append(proposal)
    for proposal in proposals:
        whole = [
            other for other in copies[_unprepared(proposal)] if {*proposal.tags.values()} <= {*other.tags.values()}
        ]
        if _preparations(original := min(whole, key=_preparations)) < _preparations(proposal):
            listing.skip(proposal.files, f"by its name it is a prepared copy of {original.path}.")
    return [proposal for proposal in proposals if proposal.files[0] not in listing.skipped]


def _preparations(proposal: Proposal) -> int:
    return sum(bool(_PREPARED.fullmatch(word)) for word in words_of(proposal.path))


def _unprepared(proposal: Proposal) -> tuple[str, ...]:
    """Returns the words of a corpus's name that a prepared copy of it shares."""
    path = re.sub(r"(?i)(bpe|spm)[-_.]?\d+k?", r"\1", uncompressed(proposal.path))
    left_out = {*_ORIGINAL, *words_of(" ".join(proposal.tags.values()))}
    return tuple(word for word in words_of(path) if not _PREPARED.fullmatch(word) and word not in left_out)


def _plain_codes(proposals: Sequence[Proposal]) -> dict[str, str]:
    """Chooses a code for each tag: `deu` and `de-AT` become `de`. Scripts stay apart, as do varieties in one corpus."""
    parsed = {tag: parse_code(tag) for proposal in proposals for tag in proposal.tags.values()}
    plain = {tag: code.plain if code else tag for tag, code in parsed.items()}
    # A two-letter code stays as the user knows it, even if it has been replaced, as `tl` has by `fil`.
    typed = {plain[tag]: code for tag in plain if len((code := code_without_variety(tag)).split("_")[0]) == 2}
    codes = {tag: typed.get(code, code) for tag, code in plain.items()}
    pairs = (pair for proposal in proposals for pair in combinations(proposal.tags.values(), 2))
    apart = {parsed[tag] for first, second in pairs if codes[first] == codes[second] for tag in (first, second)}
    return codes | {tag: code.full if code.variety else tag for tag, code in parsed.items() if code and code in apart}


def _merges(proposals: Sequence[Proposal], codes: Mapping[str, str]) -> list[str]:
    tags = defaultdict(list)
    for tag in (tag for proposal in proposals for tag in proposal.tags.values()):
        tags[codes[tag]].append(tag)
    return [note for code, merged in tags.items() if (note := merged_varieties(code, merged))]


def _entry(proposal: Proposal, codes: Mapping[str, str], name: str | None = None) -> Entry:
    places = {codes[tag]: place for place, tag in proposal.tags.items()}
    if proposal.table is None:
        source = codes[proposal.tags[proposal.source]] if proposal.source else None
        directions = [(source, code) for code in places if code != source] if source else None
        return Entry(files=places, directions=directions, name=name)
    is_renamed = any(codes[tag] != code_without_variety(tag) for tag in proposal.tags.values())
    columns = places if (proposal.needs_columns or is_renamed) and not proposal.names_own_languages else None
    return Entry(table=proposal.table, sheet=proposal.sheet, split=proposal.own_split, columns=columns, name=name)


def _entries(proposals: Sequence[Proposal], codes: Mapping[str, str], split: str) -> list[Entry]:
    """Makes one split's entries. Scored sets of the same languages get names, so that each has a score of its own."""
    pairs = Counter(pair for p in proposals for pair in combinations(sorted(codes[tag] for tag in p.tags.values()), 2))
    are_named = split != "train" and max(pairs.values(), default=0) > 1
    return [_entry(proposal, codes, _set_name(proposal) if are_named else None) for proposal in proposals]


def _set_name(proposal: Proposal) -> str | None:
    """Joins the path's words, but for languages and the suffix."""
    languages = set(map(base_language, proposal.tags.values()))
    suffixes = {"sgm", "src", "ref", *(suffix[1:] for suffix in TABLE_SUFFIXES)}
    words = re.findall(r"[^\W_]+", uncompressed(proposal.path))
    name = "_".join(word for word in words if base_language(word) not in languages and word not in suffixes)
    return name[-100:].strip("_") or None


def _table(proposals: Sequence[Proposal], codes: Mapping[str, str]) -> list[str]:
    """Lays out the plan's line for each table and each side."""
    rows = []
    for each in proposals:
        for file in each.files:
            tags = each.tags.values() if each.table else [each.tags[file]]
            rows.append([printable(file), ", ".join(codes[tag] for tag in tags), each.split, f"{each.rows:,}"])
    headers, alignment = ["file", "language", "split", "rows"], ["left", "left", "left", "right"]
    table = tabulate(rows, headers, "plain", colalign=alignment, disable_numparse=True)
    return [f"  {line}" for line in table.splitlines()]
