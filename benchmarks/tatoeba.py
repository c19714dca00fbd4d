"""The German and French parts of the Tatoeba split, as the files that a user would bring."""

from pathlib import Path

from benchmarks.corpora import HELD_OUT, tatoeba_rows

_PAIRS = {("deu", "eng"): ("de", "en"), ("eng", "fra"): ("en", "fr"), ("deu", "fra"): ("de", "fr")}
_ROWS = {"train": slice(None), **HELD_OUT}


def write_split(tatoeba: Path, folder: Path) -> dict[str, list[dict[str, dict[str, str]]]]:
    """Writes `train.de-en.de` and the like, and returns a recipe's entries for them.

    The training files are whole: the default `held_out` filter takes validation and test sentences out of them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    entries: dict[str, list[dict[str, dict[str, str]]]] = {}
    for split, rows in _ROWS.items():
        for pair, codes in _PAIRS.items():
            if split == "train" and "en" not in codes:
                continue
            files = {code: f"{split}.{'-'.join(codes)}.{code}" for code in codes}
            sides = zip(*tatoeba_rows(tatoeba, *pair)[rows], strict=True)
            for name, side in zip(files.values(), sides, strict=True):
                if not (folder / name).exists():
                    (folder / name).write_text("\n".join(side) + "\n", encoding="utf-8")
            entries.setdefault("validation" if split == "dev" else split, []).append({"files": files})
    return entries
