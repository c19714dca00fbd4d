"""Translates real sentences for the synthetic pairs, with the model itself or with `training.teacher`."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from hf_zeroshot.common.cache import cache_path, content_hash, fingerprint
from hf_zeroshot.common.devices import release_memory
from hf_zeroshot.common.directions import Direction
from hf_zeroshot.common.errors import RunError, UsageError
from hf_zeroshot.decoding.batching import Engine
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator, Translation
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.folders import optional_file
from hf_zeroshot.models.loading import load_config, load_tokenizer
from hf_zeroshot.text.address import Formality
from hf_zeroshot.training_args import ZeroShotTrainingArguments

# A stopped run loses at most this many of each process's translations by an external teacher.
_KEPT_AT_ONCE = 1024


@dataclass(frozen=True)
class EngineGenerator:
    """Translates as `translate` does, but directly and with one attempt, since a faulty sentence can be dropped."""

    engine: Engine
    beams: int

    @property
    def formality(self) -> Collection[str]:
        """The languages in which it obeys a mark for the form of address."""
        return self.engine.family.metadata.formality

    def generate(self, texts: Sequence[str], direction: Direction, formality: Formality | None) -> list[Translation]:
        if not texts:
            return []
        return TextTranslator(self.engine).translate_checked(
            texts,
            *direction,
            via=(),
            formality=formality,
            retries=False,
            beams=self.beams,
            language_contrast=0.0,
            do_sample=False,
        )


class ExternalTeacher:
    """Generates with a model of any vocabulary, and keeps its translations on disk. It loads only for a new sentence.

    Args:
        args: They name it in `teacher`. A tag in `teacher_languages` that only the student has is passed over.
        directions: Those that it will be asked for. It is refused unless it has them all.
    """

    def __init__(self, args: ZeroShotTrainingArguments, directions: Iterable[Direction]) -> None:
        self._name, self._beams, self._device = str(args.teacher), args.synthetic_beams, args.device
        with _naming_the_setting():
            config = load_config(self._name)
            tokenizer = load_tokenizer(self._name, config)
            own, tags = detect_family(config, tokenizer).languages, args.teacher_languages or {}
            self._tags = {code: tag for code, tag in tags.items() if own.can_write(tag) or tag in own.tags}
            family = detect_family(config, tokenizer, self._tags)
            for direction in directions:
                family.template.check(*direction)
        key = fingerprint("teacher", _revision(self._name), sorted(self._tags.items()), self._beams)
        # Each process has a file of its own, since SQLite's locks are not safe on a shared file system.
        self._path = cache_path(f"{key}-{args.process_index}.sqlite")
        self.formality = family.metadata.formality
        self._engine: Engine | None = None

    def check_weights(self) -> None:
        """Loads the weights now, unless they have generated before, since the first round may come hours into a run."""
        if not self._path.exists():
            with _naming_the_setting():
                self._on_device()
            self.leave_device()

    def generate(self, texts: Sequence[str], direction: Direction, formality: Formality | None) -> list[Translation]:
        keys = {text: json.dumps([*direction, formality, text]) for text in texts}
        query = "SELECT text, faults, confidence FROM candidates WHERE key = ?"
        with self._store() as database:
            known = {
                text: Translation(output, frozenset(faults.split()), confidence)
                for text, key in keys.items()
                for output, faults, confidence in database.execute(query, [key])
            }
        missing = sorted((text for text in keys if text not in known), key=len)
        for start in range(0, len(missing), _KEPT_AT_ONCE):
            part = missing[start : start + _KEPT_AT_ONCE]
            with _naming_the_setting():
                translations = EngineGenerator(self._on_device(), self._beams).generate(part, direction, formality)
            known.update(zip(part, translations, strict=True))
            rows = [(keys[x], known[x].text, " ".join(known[x].faults), known[x].confidence) for x in part]
            with self._store() as database:
                database.executemany("INSERT OR REPLACE INTO candidates VALUES (?, ?, ?, ?)", rows)
        return [known[text] for text in texts]

    @contextmanager
    def _store(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=600)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS candidates (key PRIMARY KEY, text, faults, confidence)")
                yield database
        except sqlite3.DatabaseError as error:
            raise RunError(
                f"Can't keep the teacher's translations in {self._path}: {error}. Free some space, or delete that file."
            ) from None

    def leave_device(self) -> None:
        """Gives an accelerator's memory back to training until the next round."""
        if self._engine is None or self._device.type == "cpu":
            return
        if isinstance(self._engine, ModelEngine):
            self._engine.model.to("cpu")
        else:
            self._engine = None
        release_memory(self._device)

    def _on_device(self) -> Engine:
        if self._engine is None:
            # Loading may draw random numbers, and whether it happens must not change the run.
            with torch.random.fork_rng(devices=[]):
                self._engine = open_engine(self._name, self._device, self._tags)
        elif isinstance(self._engine, ModelEngine):
            self._engine.model.to(self._device)
        return self._engine


Generator = EngineGenerator | ExternalTeacher


@contextmanager
def _naming_the_setting() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"training.teacher: {error}") from None


def _revision(name: str) -> object:
    """Returns something that changes whenever the teacher's files do."""
    if not Path(name).is_dir():
        # The Hub's cache keeps a commit's files in a folder that is named after it.
        config = optional_file(name, "config.json") or optional_file(name, "adapter_config.json")
        return name, config and config.parent.name
    files = sorted(path for path in Path(name).iterdir() if path.is_file() and path.suffix not in (".md", ".html"))
    return [(path.name, content_hash(str(path))) for path in files if not path.name.startswith(".")]
