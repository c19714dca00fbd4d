"""Translates real sentences for the synthetic pairs, with the model itself or with `training.teacher`."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from hf_zeroshot.common.cache import cache_path, content_hash, fingerprint
from hf_zeroshot.common.devices import release_memory
from hf_zeroshot.common.directions import Direction
from hf_zeroshot.common.errors import RunError, UsageError
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.decoding.batching import Engine
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.text_translator import TextTranslator, Translation
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.folders import optional_file
from hf_zeroshot.models.loading import load_config, load_tokenizer
from hf_zeroshot.synthetic.kinds import kinds_of
from hf_zeroshot.text.address import Formality
from hf_zeroshot.training_args import ZeroShotTrainingArguments

# A stopped run loses at most this many of each process's translations by an external teacher.
_KEPT_AT_ONCE = 1024


def own_part(numbers: range) -> range:
    """Cuts a range into one stretch for each process, in order, and returns this process's."""
    index, count = PartialState().process_index, PartialState().num_processes
    return numbers[len(numbers) * index // count : len(numbers) * (index + 1) // count]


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
        name: A folder, a Hub id or a CTranslate2 export.
        tags: The recipe's `model.languages`. A tag that only the student has is passed over.
        beams: For its search.
        device: Where it generates.
    """

    def __init__(self, name: str, tags: Mapping[str, str], beams: int, device: torch.device) -> None:
        self._name, self._beams, self._device = name, beams, device
        with _naming_the_setting():
            config = load_config(name)
            tokenizer = load_tokenizer(name, config)
            own = detect_family(config, tokenizer).languages
            self._tags = {code: tag for code, tag in tags.items() if own.can_write(tag) or tag in own.tags}
            self._family = detect_family(config, tokenizer, self._tags)
        key = fingerprint("teacher", _revision(name), sorted(self._tags.items()), beams)
        self._path, self.formality = cache_path(f"{key}.sqlite"), self._family.metadata.formality
        self._engine: Engine | None = None

    @classmethod
    def of_run(cls, args: ZeroShotTrainingArguments, corpus: Corpus) -> "ExternalTeacher":
        """Opens `args.teacher`, and stops unless it has the languages of every route that it is to generate on."""
        teacher = cls(str(args.teacher), args.teacher_languages or {}, args.synthetic_beams, args.device)
        routes = (route for kind in kinds_of(args) if not kind.uses_starting_model for route in kind.routes(corpus))
        teacher.check_languages([hop for route in routes for hop in route.hops])
        return teacher

    def check_languages(self, directions: Iterable[Direction]) -> None:
        with _naming_the_setting():
            for direction in directions:
                self._family.template.check(*direction)

    def check_weights(self) -> None:
        """Loads the weights now, unless they have generated before, since the first round may come hours into a run."""
        if not self._path.exists():
            with _naming_the_setting():
                self._on_device()
            self.leave_device()

    def generate(self, texts: Sequence[str], direction: Direction, formality: Formality | None) -> list[Translation]:
        """Translates this process's texts. Every process must call it, even with none."""
        processes = PartialState()
        keys = {text: json.dumps([*direction, formality, text]) for text in gather_object(list(texts))}
        # Other nodes may not see the same disk, so only the main process uses the store.
        known = dict(gather_object(self._find(keys.values()) if processes.is_main_process else []))
        missing = sorted((text for text, key in keys.items() if key not in known), key=len)
        at_once = _KEPT_AT_ONCE * processes.num_processes
        for start in range(0, len(missing), at_once):
            part = missing[start : start + at_once]
            own = [part[index] for index in own_part(range(len(part)))]
            with _naming_the_setting():
                generator = EngineGenerator(self._on_device(), self._beams)
                translations = gather_object(generator.generate(own, direction, formality))
            found = dict(zip(map(keys.__getitem__, part), translations, strict=True))
            if processes.is_main_process:
                rows = [(key, one.text, " ".join(one.faults), one.confidence) for key, one in found.items()]
                with self._store() as database:
                    database.executemany("INSERT OR REPLACE INTO candidates VALUES (?, ?, ?, ?)", rows)
            known |= found
        return [known[keys[text]] for text in texts]

    def _find(self, keys: Iterable[str]) -> list[tuple[str, Translation]]:
        query = "SELECT text, faults, confidence FROM candidates WHERE key = ?"
        with self._store() as database:
            return [
                (key, Translation(text, frozenset(faults.split()), confidence))
                for key in keys
                for text, faults, confidence in database.execute(query, [key])
            ]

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
