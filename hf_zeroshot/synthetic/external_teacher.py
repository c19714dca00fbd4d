"""`training.teacher`: another checkpoint writes the synthetic pairs, as text, and what it writes is kept."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import torch
from accelerate.utils import gather_object

from hf_zeroshot.data.cache import cache_path, fingerprint
from hf_zeroshot.decoding.engines.model import Engine, resolved_config
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import AnchoredSentence, Family, Sentence
from hf_zeroshot.models.loading import load_config, load_tokenizer
from hf_zeroshot.runtime.errors import RunError, UsageError
from hf_zeroshot.synthetic.routes import written_directions
from hf_zeroshot.training_args import ZeroShotTrainingArguments

# The target's language; the language and text of a source; and those of a real translation of it, if it is shown.
Request = tuple[str, ...]

# A stopped run loses at most this much of each process's writing.
_KEPT_AT_ONCE = 1024


class ExternalTeacher:
    """A `Generator` with any vocabulary. Its weights are loaded only once it meets a sentence that is new to it."""

    def __init__(self, student: Family, args: ZeroShotTrainingArguments) -> None:
        self._student, self._args, self._name = student, args, str(args.teacher)
        with _naming_the_setting():
            config = load_config(self._name)
            self._family = detect_family(config, load_tokenizer(self._name, config))
        key = fingerprint("teacher", _version(self._name, getattr(config, "_commit_hash", None)), args.synthetic_beams)
        self._store = _Store(cache_path(f"{key}.sqlite"))

    def check_languages(self, trained: Sequence[Direction]) -> None:
        with _naming_the_setting():
            for direction in written_directions(trained, self._student, self._args):
                self._family.check(*direction)

    def check_weights(self) -> None:
        """Unless it has written before. Its first round may come hours into a run."""
        if not self._store.path.exists():
            with _naming_the_setting():
                _ = self._engine

    def write(self, sentences: Sequence[Sentence], target: str, companions: Sequence[Sentence] = ()) -> list[Sentence]:
        args, student = self._args, self._student
        shown = [companions, sentences] if companions and self._family.reads_anchors else [sentences]
        requests = [
            (target, *(part for side in sides for part in (side.language, student.detokenize(side.as_target))))
            for sides in zip(*shown, strict=True)
        ]
        # Other nodes may not see the same disk, so only the main process uses the store.
        is_main = args.process_index == 0
        known = dict(gather_object(self._store.find(requests) if is_main else []))
        missing = sorted(set(requests) - known.keys(), key=lambda request: (len(request[2]), request))
        for start in range(0, len(missing), _KEPT_AT_ONCE * args.world_size):
            share = missing[start : start + _KEPT_AT_ONCE * args.world_size][args.process_index :: args.world_size]
            written = dict(gather_object(list(zip(share, self._translate(share), strict=True))))
            if is_main:
                self._store.add(written)
            known |= written
        return student.sentences([known[request] for request in requests], target)

    @cached_property
    def _engine(self) -> Engine:
        # Loading may draw random numbers, and whether it happens must not change the run.
        with torch.random.fork_rng(devices=[]):
            return open_engine(self._name, self._args.device)

    def _translate(self, requests: Sequence[Request]) -> list[str]:
        """All in one direction. A faulty translation is empty."""
        if not requests:
            return []
        target, source, _, *anchor = requests[0]
        texts = [request[2] for request in requests]
        with _naming_the_setting(), torch.autocast(self._args.device.type, enabled=False):
            if anchor:
                return self._with_anchors(texts, source, [request[4] for request in requests], anchor[0], target)
            translator = TextTranslator(self._engine)
            translations = translator.translate_checked(texts, source, target, beams=self._args.synthetic_beams)
        return ["" if translation.faults else translation.text for translation in translations]

    def _with_anchors(
        self, texts: Sequence[str], source: str, anchors: Sequence[str], pivot: str, target: str
    ) -> list[str]:
        engine, family = self._engine, self._engine.family
        config = resolved_config(engine.generation_config, family, {"num_beams": self._args.synthetic_beams})
        sources = [
            AnchoredSentence(source, x.as_source, x.as_target, anchor)
            for x, anchor in zip(family.sentences(texts, source), family.sentences(anchors, pivot), strict=True)
        ]
        lengths, longest = [len(x.as_source) + len(x.anchor.as_source) for x in sources], config.max_length
        written = [""] * len(sources)
        for batch in engine.batches(lengths, config, None):
            config.max_length = min(longest, 2 * lengths[batch[0]] + 10)
            for position, ids in zip(batch, engine.generate([sources[n] for n in batch], target, config), strict=True):
                written[position] = family.detokenize(ids) if ids[-1:] == [family.eos_id] else ""
        return written


@contextmanager
def _naming_the_setting() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"training.teacher: {error}") from None


def _version(name: str, commit: str | None) -> object:
    """Changes whenever the teacher's files do."""
    if not Path(name).is_dir():
        return name, commit
    files = sorted(path for path in Path(name).iterdir() if path.is_file() and path.suffix not in (".md", ".html"))
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


class _Store:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS written (request TEXT PRIMARY KEY, translation TEXT)")
                yield database
        except sqlite3.DatabaseError as error:
            raise RunError(
                f"Can't keep the teacher's translations in {self.path}: {error}. Free some space, or delete that file."
            ) from None

    def find(self, requests: Iterable[Request]) -> list[tuple[Request, str]]:
        query = "SELECT translation FROM written WHERE request = ?"
        with self._opened() as database:
            return [(each, row[0]) for each in set(requests) for row in database.execute(query, [json.dumps(each)])]

    def add(self, written: Mapping[Request, str]) -> None:
        rows = [(json.dumps(request), translation) for request, translation in written.items()]
        with self._opened() as database:
            database.executemany("INSERT OR REPLACE INTO written VALUES (?, ?)", rows)
