"""A recipe's entries, found among a user's files."""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from pathlib import Path, PurePosixPath

import langcodes

from hf_zeroshot.data.discovery.file_names import pair_in, side_names, split_of, uncompressed
from hf_zeroshot.data.readers import open_entry
from hf_zeroshot.data.readers.columns import holds_text
from hf_zeroshot.data.readers.language_names import coded_language, plain_tag
from hf_zeroshot.data.readers.location import Location
from hf_zeroshot.data.readers.source import Doubt, sentence_of
from hf_zeroshot.data.readers.tables import DELIMITED, TABLE_SUFFIXES, WORKBOOKS
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.recipe import Entry
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.text.identification import comparable, identify

_NOT_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|changelog|citation)(?![a-z]).*|.*\.(md|rst|ya?ml|py)", re.I)
_HIDDEN = (".", "__", "~$")
_NOT_CORPORA = ("trainer_state.json", "training_log.json", "tokenizer_config.json", "pyvenv.cfg")
# Where a table without a header may have its text: first, after a row's id, or after each side's id.
_USUAL_POSITIONS = ((1, 2), (2, 3), (2, 4), (3, 4))
_SAMPLE_ROWS = 100
_SHOWN_PROBLEMS = 10


@dataclass(frozen=True)
class Discovered:
    """The `data` section that some files suggest."""

    root: str  # absolute; the entries' paths are relative to it
    train: list[Entry]
    validation: list[Entry]
    test: list[Entry]
    notes: list[str]  # each file that was skipped and why, and each guess


@dataclass(frozen=True)
class _Corpus:
    path: str  # of a table, or of the first side
    tags: dict[str, str]  # each side's file or column, with its language as the files spell it
    is_table: bool
    needs_columns: bool = False


def discover(paths: Sequence[Path]) -> Discovered:
    """Finds corpora, their languages and their splits. It reads only the top of each file.

    Args:
        paths: Files, and folders to search at any depth.

    Raises:
        UsageError: If a file in `paths` can't be used, or nothing is found to train on.

    Example:
        >>> discover([Path("corpora")]).train[0].files
        {'de': 'train.de-en.de', 'en': 'train.de-en.en'}
    """
    paths = [Path(os.path.abspath(path.expanduser())) for path in paths]
    if missing := [path for path in paths if not path.exists()]:
        raise UsageError(f"{missing[0]} does not exist. Name a file or a folder of parallel text.")
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in paths])
    named = {Path(path).relative_to(root).as_posix() for path in paths if not path.is_dir()}
    search = _Search(root)
    search.read(list(dict.fromkeys(file for path in paths for file in search.files(path))))
    problems = list(search.problems.values())
    refused = [problem for file, problem in search.problems.items() if file in named]
    if refused or not search.corpora:
        listed = "".join(f"\n- {problem}" for problem in (refused or problems)[:_SHOWN_PROBLEMS])
        raise UsageError(
            ("Can't use every file that was named." if refused else f"Found no parallel text in {root}.")
            + f"{listed}\nName line-aligned files as in train.en and train.de, or head a table's columns en and de."
        )
    splits = [split_of(corpus.path) for corpus in search.corpora]
    if set(splits) == {"validation", "test"}:
        raise UsageError(f"{root} has only validation and test files, by their names. Add files to train on.")
    if "train" not in splits:
        search.notes.append(f"Every file is named as {splits[0]} data, so all are used for training.")
        splits = ["train"] * len(splits)
    codes = _plain_codes(search.corpora)
    train, validation, test = (
        _entries([corpus for corpus, its in zip(search.corpora, splits, strict=True) if its == split], codes, split)
        for split in ("train", "validation", "test")
    )
    return Discovered(root, train, validation, test, [*search.notes, *(f"Skipped {text}" for text in problems)])


class _Search:
    def __init__(self, root: str) -> None:
        self.root = root
        self.corpora: list[_Corpus] = []
        self.problems: dict[str, str] = {}
        self.notes: list[str] = []

    def files(self, path: Path) -> Iterator[str]:
        """Under the path, relative to the root, those inside a .zip too."""
        name = path.relative_to(self.root).as_posix()
        if path.is_dir():
            for child in sorted(path.iterdir()):
                is_loop = child.is_symlink() and child.resolve() in (folder.resolve() for folder in child.parents)
                if not (child.name.startswith(_HIDDEN) or _NOT_DATA.fullmatch(child.name) or is_loop or _is_run(child)):
                    yield from self.files(child) if os.access(child, os.R_OK) else self._skip(child, "can't be read.")
        elif path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                members = [PurePosixPath(info.filename) for info in archive.infolist() if not info.is_dir()]
            for member in sorted(members):
                if not (any(part.startswith(_HIDDEN) for part in member.parts) or _NOT_DATA.fullmatch(member.name)):
                    yield f"{name}/{member}"
        elif uncompressed(name).lower().endswith((".tar", ".tgz", ".zip")) or path.suffix.lower() == ".zip":
            self._skip(path, "only .zip archives are searched. Unpack it.")
        elif not _NOT_DATA.fullmatch(path.name):
            yield name

    def _skip(self, path: Path, reason: str) -> tuple[()]:
        name = path.relative_to(self.root).as_posix()
        self.problems[name] = f"{name}: {reason}"
        return ()

    def read(self, files: list[str]) -> None:
        """Tables first. What is not one may be a side."""
        by_content: dict[str, str] = {}
        sides = []
        for file in files:
            if (twin := by_content.setdefault(uncompressed(file), file)) != file:
                self.notes.append(f"Skipped {file}: it is taken for a copy of {twin}.")
                continue
            suffix = PurePosixPath(uncompressed(file)).suffix.lower()
            try:
                if suffix in TABLE_SUFFIXES and self._is_table(file, suffix):
                    self.corpora.append(self._table(file, suffix))
                else:
                    sides.append(file)
            except UsageError as error:
                self.problems[file] = str(error).replace(f"{self.root}/", "").removeprefix("Can't read ")
        self._group(sides)
        self.corpora.sort(key=lambda corpus: corpus.path)

    def _is_table(self, file: str, suffix: str) -> bool:
        if suffix == ".txt":
            lines = [line for line in islice(Location(file, self.root).lines(), _SAMPLE_ROWS) if line.strip()]
            return 2 * sum("\t" in line.strip() for line in lines) > len(lines) or not side_names(file)
        if suffix == ".xml":
            with Location(file, self.root).open() as opened:
                return bool(re.search(rb"<(tmx|xliff|ref)\s", opened.read(1_000_000))) or not side_names(file)
        return True

    def _table(self, file: str, suffix: str) -> _Corpus:
        try:
            source = open_entry(Entry(table=file), self.root, "train")
        except UsageError:
            if suffix in (*DELIMITED, *WORKBOOKS) and (corpus := self._headerless_table(file)):
                return corpus
            raise
        self.notes += [guess.replace(f"{self.root}/", "") for guess in source.guesses]
        tags = {header: coded_language(header) or language for language, header in source.headers.items()}
        return _Corpus(file, tags, True, list(map(plain_tag, tags.values())) != source.languages)

    def _headerless_table(self, file: str) -> _Corpus | None:
        """Its name gives the languages, or one of them beside English. Its text may show them the other way round."""
        pair = pair_in(f"{Path(self.root).name}/{file}")
        languages = pair or next((("en", name.tag) for name in side_names(file)), None)
        if languages is None:
            return None
        for positions in _USUAL_POSITIONS:
            try:
                columns = dict(zip(("en", "de"), map(str, positions), strict=True))
                rows = islice(open_entry(Entry(table=file, columns=columns), self.root, "train").cells(), _SAMPLE_ROWS)
                sides = list(zip(*(map(sentence_of, row) for row in rows if not isinstance(row, Doubt)), strict=True))
            except UsageError:
                return None
            if sides and all(map(holds_text, sides)):
                break
        else:
            return None
        found, expected = [identify(" ".join(side)) for side in sides], list(map(comparable, languages))
        straight, swapped = (sum(a == b for a, b in zip(found, way, strict=True)) for way in (expected, expected[::-1]))
        if pair is None and (max(straight, swapped) == 0 or "en" not in found or expected[1] == "en"):
            return None
        tags = dict(zip(map(str, positions), languages[::-1] if swapped > straight else languages, strict=True))
        order = " and ".join(f"column {position} as {tag}" for position, tag in tags.items())
        self.notes.append(f"{file} names no languages in a header. By its name and text, read {order}.")
        return _Corpus(file, tags, True, needs_columns=True)

    def _group(self, files: list[str]) -> None:
        """Sides whose paths differ only in the language."""
        # The root's own name may hold the pair, as in deu-eng/train.src.
        prefix = Path(self.root).name if pair_in(Path(self.root).name) else ""
        names = {file: side_names(f"{prefix}/{file}") for file in files}
        sharing = Counter(name.pattern for readings in names.values() for name in readings)
        groups: dict[str, dict[str, str]] = {}
        for file, readings in names.items():
            if readings:
                name = next((name for name in readings if sharing[name.pattern] > 1), readings[0])
                groups.setdefault(name.pattern, {})[file] = name.tag
            else:
                self.problems[file] = f"{file}: it is not a table, and its name gives no language."
        for tags in groups.values():
            if len(set(tags.values())) == len(tags) > 1:
                self.corpora.append(_Corpus(next(iter(tags)), tags, False))
                continue
            for file, tag in tags.items():
                reason = "no file of the same name holds another language" if len(tags) == 1 else "so is another side"
                self.problems[file] = f"{file}: by its name it is in '{tag}', but {reason}."


def _is_run(path: Path) -> bool:
    """Or a model, an evaluation or a virtual environment."""
    if not path.is_dir() or not os.access(path, os.R_OK):
        return False
    has_run = (path / "recipe.yaml").exists() and any(path.glob("checkpoint-*"))
    has_scores = (path / "results.json").exists() and (path / "translations").exists()
    return has_run or has_scores or any((path / name).exists() for name in _NOT_CORPORA)


def _plain_codes(corpora: Sequence[_Corpus]) -> dict[str, str]:
    """`deu` and `de-AT` become `de`. Two scripts of one language, or two forms of it in one corpus, stay apart."""
    plain = {
        tag: plain_tag(tag) if len(plain_tag(tag)) == 2 else base_language(plain_tag(tag))
        for corpus in corpora
        for tag in corpus.tags.values()
    }
    valid = [tag for tag in plain if langcodes.tag_is_valid(tag)]
    scripts = {tag: langcodes.Language.get(tag).maximize().script for tag in valid}
    codes = dict(plain)
    for first, second in combinations(valid, 2):
        if plain[first] == plain[second] and scripts[first] != scripts[second] and scripts[first] and scripts[second]:
            codes |= {tag: f"{plain[tag]}_{scripts[tag]}" for tag in (first, second)}
    for corpus in corpora:
        for first, second in combinations(corpus.tags.values(), 2):
            if codes[first] == codes[second]:
                codes |= {tag: tag.replace("-", "_") for tag in (first, second)}
    return codes


def _entries(corpora: Sequence[_Corpus], codes: dict[str, str], split: str) -> list[Entry]:
    """Scored sets of the same languages get names, so that each has a score of its own."""
    pairs = Counter(pair for c in corpora for pair in combinations(sorted(codes[tag] for tag in c.tags.values()), 2))
    entries = []
    for corpus in corpora:
        places = {codes[tag]: place for place, tag in corpus.tags.items()}
        if any(codes[tag] != plain_tag(tag) for tag in corpus.tags.values()):
            corpus = replace(corpus, needs_columns=True)
        name = _set_name(corpus) if split != "train" and max(pairs.values()) > 1 else None
        if corpus.is_table:
            entries.append(Entry(table=corpus.path, columns=places if corpus.needs_columns else None, name=name))
        else:
            entries.append(Entry(files=places, name=name))
    return entries


def _set_name(corpus: _Corpus) -> str:
    """The path's words, but for languages and the suffix."""
    languages = set(map(base_language, corpus.tags.values()))
    words = re.findall(r"[^\W_]+", uncompressed(corpus.path))
    suffixes = {"sgm", "src", "ref", *(suffix[1:] for suffix in TABLE_SUFFIXES)}
    return "_".join(word for word in words if base_language(word) not in languages and word not in suffixes)[
        -100:
    ].strip("_")
