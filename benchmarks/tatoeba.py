"""The German and French parts of the Tatoeba split, as the files that a user would bring."""

from pathlib import Path

_PAIRS = {"deu-eng": ("de", "en"), "eng-fra": ("en", "fr"), "deu-fra": ("de", "fr")}
_ROWS = {"train": slice(None), "dev": slice(0, None, 40), "test": slice(10, None, 20)}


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
            for suffix, name in zip(pair.split("-"), files.values(), strict=True):
                lines = (tatoeba / pair / f"tatoeba-test-v2021-08-07.{suffix}").read_bytes().splitlines(keepends=True)
                if not (folder / name).exists():
                    (folder / name).write_bytes(b"".join(lines[rows]))
            entries.setdefault("validation" if split == "dev" else split, []).append({"files": files})
    return entries
