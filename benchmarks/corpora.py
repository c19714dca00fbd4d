"""Writes a benchmark's split as the files that a user would bring, for `hf-zeroshot init` to find."""

import argparse
import gzip
import shutil
from itertools import combinations
from pathlib import Path

from hf_zeroshot.common.languages import base_language

HELD_OUT = {"dev": slice(0, None, 40), "test": slice(10, None, 20)}
_ITALIAN_SENTENCES = 12_000

Rows = list[tuple[str, ...]]


def lines_of(path: Path) -> list[str]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return data.decode().removesuffix("\n").split("\n")


def tatoeba_rows(corpus: Path, *pair: str) -> Rows:
    sides = [lines_of(corpus / "-".join(sorted(pair)) / f"tatoeba-test-v2021-08-07.{code}") for code in pair]
    return list(zip(*sides, strict=True))


def _write(folder: Path, split: str, languages: tuple[str, ...], rows: Rows) -> None:
    codes = [base_language(language) for language in languages]
    for code, side in zip(codes, zip(*rows, strict=True), strict=True):
        (folder / f"{split}.{'-'.join(codes)}.{code}").write_text("\n".join(side) + "\n", encoding="utf-8")


def new_to_training(data: Path, language: str) -> Rows:
    """Returns a language's pairs with German, less those whose German is in the training files."""
    trained = {german for german, _ in tatoeba_rows(data / "tatoeba", "deu", "eng")}
    return [row for row in tatoeba_rows(data / "tatoeba-more", "deu", language) if row[0] not in trained]


def write_tatoeba(data: Path, folder: Path) -> None:
    """Writes the Tatoeba split, and test data in three languages that no training row has.

    The training files are whole: the default `held_out` filter takes validation and test sentences out of them.
    """
    for pair in combinations(("deu", "eng", "fra", "rus", "spa"), 2):
        rows = tatoeba_rows(data / "tatoeba", *pair)
        if "eng" in pair:
            _write(folder, "train", pair, rows)
        for split, lines in HELD_OUT.items():
            _write(folder, split, pair, rows[lines])
    for language in ("ita", "nld", "ukr"):
        rows = new_to_training(data, language)
        for split, lines in HELD_OUT.items():
            _write(folder, split, ("deu", language), rows[lines])


def write_italian(data: Path, folder: Path) -> None:
    """Writes the Tatoeba split, and Italian text without its translations."""
    write_tatoeba(data, folder)
    rows = new_to_training(data, "ita")
    held_out = {german for lines in HELD_OUT.values() for german, _ in rows[lines]}
    with_german = tatoeba_rows(data / "tatoeba-more", "deu", "ita")
    # Another Italian translation of a test sentence would give the answer away too.
    answers = {italian for german, italian in with_german if german in held_out}
    pairs = with_german + tatoeba_rows(data / "tatoeba-more", "fra", "ita")
    text = list(dict.fromkeys(italian for _, italian in pairs if italian not in answers))
    (folder / "mono.it").write_text("\n".join(text[:_ITALIAN_SENTENCES]) + "\n", encoding="utf-8")


def write_multi30k(data: Path, folder: Path) -> None:
    """Writes the Multi30k split, in which each training line pairs English with only one language."""
    corpus = data / "multi30k"
    for number, code in enumerate(("de", "fr", "cs")):
        sides = [lines_of(corpus / f"train.{side}.gz")[number::3] for side in ("en", code)]
        _write(folder, "train", ("en", code), list(zip(*sides, strict=True)))
    for split, name in (("dev", "val"), ("test", "test_2016_flickr")):
        for code in ("en", "de", "fr", "cs"):
            shutil.copyfile(corpus / f"{name}.{code}.gz", folder / f"{split}.{code}.gz")


def main() -> None:
    writers = {"tatoeba": write_tatoeba, "italian": write_italian, "multi30k": write_multi30k}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=writers)
    parser.add_argument("data", type=Path, help="The folder that .ci/fetch-data fills.")
    parser.add_argument("folder", type=Path, help="A new folder for the files.")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    writers[options.corpus](options.data, options.folder)


if __name__ == "__main__":
    main()
