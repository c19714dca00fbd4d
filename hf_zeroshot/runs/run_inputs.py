"""Records what a run's weights depend on, so that a resumed run can be held to the same."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import try_to_load_from_cache
from pydantic import BaseModel

from hf_zeroshot.data.entries import Entries
from hf_zeroshot.data.readers.location import resolve
from hf_zeroshot.data.stored_entry import StoredEntry
from hf_zeroshot.recipe.schema import SPLITS, Entry, Recipe
from hf_zeroshot.storage.model_files import MODEL_FILES, PICKLED_WEIGHT_FILES, WEIGHT_FILES
from hf_zeroshot.storage.written_files import digest, files_in

_ROWS_AT_ONCE = 10_000
_STREAMED_ROWS = 10_000


class Content(BaseModel):
    """One input: where it was read from, for messages, and a hash of what it held."""

    origin: str
    digest: str


class RunInputs(BaseModel):
    """What a run began with. It is stored in the run's folder."""

    format: int = 1
    recipe: str  # resolved, as YAML
    chosen: dict[str, Any] = {}  # the values in it that the user's recipe left open
    recipe_format: int = 1  # the one whose defaults the user's recipe had when the run began
    processes: int
    contents: dict[str, Content]  # of each piece of data and each file of a model, by its role

    def changes_since(self, before: "RunInputs") -> list[str]:
        """Lists in words what differs, apart from the recipe's settings."""
        changes = []
        if before.processes != self.processes:
            changes.append(f"the number of processes (was {before.processes}, is {self.processes})")
        for role, content in before.contents.items():
            now = self.contents.get(role)
            # A run no longer needs the checkpoint that it continued from, which its own run may have dropped.
            if now.digest != content.digest if now else not role.startswith("training.continue_from"):
                changes.append(f"{role} ({(now or content).origin})")
        return changes


def input_contents(recipe: Recipe, entries: Entries) -> dict[str, Content]:
    """Hashes the data and the models that a recipe reads. The models must have been downloaded."""
    contents = dict(_data_contents(entries))
    for role, name in starting_points(recipe).items():
        contents |= _model_contents(role, name)
    return contents


def starting_points(recipe: Recipe) -> dict[str, str]:
    """Returns the models that the recipe reads, by the setting that names each."""
    named = {f"training.{key}": recipe.training.get(key) for key in ("continue_from", "teacher")}
    return {
        role: str(name) for role, name in {"model.name_or_path": recipe.model.name_or_path, **named}.items() if name
    }


def entry_paths(entry: Entry, root: str) -> list[Path]:
    """Returns the entry's local files."""
    names = [*(entry.files or {}).values(), *([entry.table] if entry.table else [])]
    return [path for name in names if (path := Path(resolve(name, root))).is_file()]


def _data_contents(entries: Entries) -> Iterator[tuple[str, Content]]:
    for split in SPLITS:
        for index, source in enumerate(entries.sources(split)):
            entry = getattr(entries.data, split)[index]
            paths = entry_paths(entry, entries.data.root)
            if split == "train" and entries.data.streaming:
                # A stream is never read whole.
                start = [*islice(source.rows(), _STREAMED_ROWS)], [path.stat().st_size for path in paths]
                text = xxhash.xxh3_128_hexdigest(repr(start).encode())
            else:
                text = _text_digest(entries.stored(split)[index])
            yield f"data.{split}.{index}", Content(origin=", ".join(map(str, paths)) or source.name, digest=text)


def _text_digest(stored: StoredEntry) -> str:
    """Hashes the sentences that the entry gives, so that other line ends, or rows outside `lines`, are no change."""
    hasher, rows = xxhash.xxh3_128(), stored.rows()
    for language in stored.languages:
        hasher.update(f"{language} {len(rows)}\n".encode())
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            hasher.update("\n".join([*stored.original(language, rows[start : start + _ROWS_AT_ONCE]), ""]).encode())
    return hasher.hexdigest()


def _model_contents(role: str, name: str) -> dict[str, Content]:
    folder = Path(name)
    patterns: tuple[str, ...] = (*MODEL_FILES, *PICKLED_WEIGHT_FILES)
    if not folder.is_dir():
        config = None if role == "training.continue_from" else try_to_load_from_cache(name, "config.json")
        if not isinstance(config, str):
            return {}
        # Which other files the cache holds depends on what else has used it.
        folder, patterns = Path(config).parent, ("config.json", *WEIGHT_FILES)
    return {
        f"{role}'s {file}": Content(origin=name, digest=digest(folder / file)) for file in files_in(folder, *patterns)
    }
