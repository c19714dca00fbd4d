"""Lists the files that may be corpora, and says why each other one is not."""

import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from hf_zeroshot.data.discovery.file_names import suffix_of, uncompressed
from hf_zeroshot.data.readers.tables import TABLE_SUFFIXES

_HIDDEN = (".", "__", "~$")
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|copying|notice|changelog|citation)(\..*|[-_][a-z]{2}(\..*)?)?", re.I)
_OTHER_SUFFIXES = re.compile(
    r"\.(md|rst|ya?ml|toml|ini|cfg|log|py|ipynb|js|css|html?|pdf|docx?|odt|srt|vtt|pot|mo|"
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
    for name, reason in dict(item for path in paths for item in _walk(path, listing, searched)).items():
        if reason is None and (twin := copies.setdefault(uncompressed(name), name)) != name:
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
