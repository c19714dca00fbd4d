"""The pool of training pairs that are made during a run: back-translation, distillation, denoising and retention."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypedDict

import numpy as np

from hf_zeroshot.data.collation import collate
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.sampling import BatchSize
from hf_zeroshot.models.batch import Batch
from hf_zeroshot.models.family import NO_TAG, Example, Sentence
from hf_zeroshot.synthetic.generators import Generator
from hf_zeroshot.synthetic.noise import damaged
from hf_zeroshot.synthetic.routes import Job, plan_jobs
from hf_zeroshot.synthetic.selection import SyntheticFilter
from hf_zeroshot.training_args import (
    BACK_TRANSLATION,
    DENOISING,
    DISTILLATION,
    RETENTION,
    SYNTHETIC_KINDS,
    ZeroShotTrainingArguments,
)

logger = logging.getLogger(__name__)

# A source, a target and, where a teacher scores the row, the sentence that the teacher reads.
Row = tuple[Sentence, ...]
# Of the sentences that retention writes, one in this many also serves as a source. Reading fades slower than writing.
_READ_BACK = 3


class SavedPool(TypedDict):
    round: int | None
    pool: dict[str, list[list[tuple[str, list[int], list[int]]]]]


@dataclass(frozen=True)
class Translated:
    """A real pair, a sentence in a third language, and what that was generated from."""

    real: Sentence
    partner: Sentence
    generated: Sentence
    origin: Sentence


class SyntheticPool:
    """Rows that are renewed every `synthetic_refresh_steps`, and dealt out by step and place like the real ones."""

    def __init__(
        self,
        corpus: Corpus,
        args: ZeroShotTrainingArguments,
        kinds: Sequence[str],
        steps: range,
        size: BatchSize,
        rows_per_batch: float,
    ) -> None:
        self._corpus, self._family, self._args = corpus, corpus.family, args
        self._steps = steps
        self._ratios = {kind: args.synthetic_ratios[kind] for kind in kinds}
        self._size = size
        self._places = args.gradient_accumulation_steps * args.world_size
        self._rows_per_round = rows_per_batch * self._places * args.synthetic_refresh_steps
        self._jobs = {
            kind: plan_jobs(kind, corpus.directions, corpus.family, args) for kind in kinds if kind != DENOISING
        }
        self._filter = SyntheticFilter(corpus)
        self._round: int | None = None
        self._batches: dict[str, list[list[Row]]] = {}
        self.rows: dict[str, list[Row]] = {}
        self.kept_share: float | None = None

    def is_due(self, step: int) -> bool:
        return step in self._steps and self._round_of(step) != self._round

    def _round_of(self, step: int) -> int:
        return (step - self._steps.start) // self._args.synthetic_refresh_steps

    def renew(self, step: int, writer: Generator) -> None:
        """Every process must call it."""
        number = self._round_of(step)
        wanted = {
            kind: math.ceil(self._rows_per_round * self._ratios[kind] / self._args.synthetic_reuse / len(jobs))
            for kind, jobs in self._jobs.items()
        }
        # One translation serves both kinds where their jobs are the same.
        counts = {
            job: max(count for kind, count in wanted.items() if job in self._jobs[kind])
            for jobs in self._jobs.values()
            for job in jobs
        }
        # A last round that is cut short needs fewer.
        part = min(1, (self._steps.stop - step) / self._args.synthetic_refresh_steps)
        translated = self._translate(counts, number, part, writer) if counts else {}
        rows = {
            kind: _rows_of(kind, [item for job in jobs for item in translated[job][: wanted[kind]]])
            for kind, jobs in self._jobs.items()
        }
        if DENOISING in self._ratios:
            rows[DENOISING] = self._damaged_rows(number)
        self._adopt(number, rows)

    def _translate(
        self, counts: Mapping[Job, int], number: int, part: float, writer: Generator
    ) -> dict[Job, list[Translated]]:
        corpus, kept, total = self._corpus, {}, 0
        for index, (job, count) in enumerate(counts.items()):
            sources = [pairs for pairs in corpus.pairs if pairs.direction == (job.anchor, job.partner)]
            sources = sources or [pairs for pairs in corpus.pairs if pairs.direction == (job.partner, job.anchor)]
            drawn = corpus.draw(sources, number * count, math.ceil(count * part), self._args.seed + index)
            real = [{side.language: side for side in (example.x, example.y)} for example in drawn]
            outputs = inputs = [pair[job.route[0]] for pair in real]
            for source, target in pairwise(job.route):
                companions = [pair[job.anchor] for pair in real] if source == job.partner else []
                inputs, outputs = outputs, writer.write(outputs, target, companions)
            total += len(drawn)
            kept[job] = [
                Translated(pair[job.anchor], pair[job.partner], output, origin)
                for pair, output, origin in zip(real, outputs, inputs, strict=True)
                if not self._filter.fault(pair[job.anchor], output, origin)
            ]
        self.kept_share = sum(map(len, kept.values())) / total
        return kept

    def _damaged_rows(self, number: int) -> list[Row]:
        corpus, tokenizer = self._corpus, self._family.tokenizer
        parts = [part for part in (*corpus.pairs, *corpus.monolingual) if self._family.tag(part.direction[1]) != NO_TAG]
        languages = list(dict.fromkeys(part.direction[1] for part in parts))
        count = math.ceil(self._rows_per_round * self._ratios[DENOISING] / len(languages))
        generator = np.random.default_rng([self._args.seed, number])
        marks = (tokenizer.mask_token_id if tokenizer.mask_token else None, tokenizer.unk_token_id, self._family.pad_id)
        mask_id = next(mark for mark in marks if mark is not None)
        rows: list[Row] = []
        for language in languages:
            in_language = [part for part in parts if part.direction[1] == language]
            for example in corpus.draw(in_language, number * count, count, self._args.seed):
                ids = damaged(example.y.as_source, mask_id, generator)
                rows.append((Sentence(language, ids, ids), example.y))
        return [row for row in rows if self._family.framed_length(Example(*row)) <= self._family.max_positions]

    def _adopt(self, number: int, rows_by_kind: dict[str, list[Row]]) -> None:
        self._round, self.rows, self._batches = number, rows_by_kind, {}
        for kind, rows in rows_by_kind.items():
            if not rows:
                advice = "Can the checkpoint write it?" if kind == RETENTION else "Raise synthetic_start_step."
                logger.warning(f"The filters dropped every {kind} row of this round. {advice}")
                continue
            size = self._size.scaled(self._ratios[kind] / math.ceil(self._ratios[kind]))
            generator = np.random.default_rng([self._args.seed, number, SYNTHETIC_KINDS.index(kind)])
            # A teacher scores all the rows of a batch or none.
            groups = [group for width in (3, 2) if (group := [row for row in rows if len(row) == width])]
            batches = [
                [group[position] for position in positions]
                for group in groups
                for positions in size.split([self._family.framed_length(Example(*row[:2])) for row in group], generator)
            ]
            order = generator.permutation(len(batches)) if len(groups) > 1 else range(len(batches))
            self._batches[kind] = [batches[position] for position in order]

    def batches(self, step: int, place: int) -> list[Batch]:
        """What goes with one real micro-batch."""
        chosen = []
        slot = (step - self._steps.start) % self._args.synthetic_refresh_steps * self._places + place
        for kind, batches in self._batches.items():
            each = math.ceil(self._ratios[kind])
            for number in range(slot * each, (slot + 1) * each):
                rows = batches[number % len(batches)]
                batch = collate(self._family, [Example(*row[:2]) for row in rows])
                chosen.append(replace(batch, origin=kind, teacher_sources=[row[2] for row in rows if len(row) > 2]))
        return chosen

    def state(self) -> SavedPool:
        pool = {
            kind: [[(side.language, side.as_source, side.as_target) for side in row] for row in rows]
            for kind, rows in self.rows.items()
        }
        return {"round": self._round, "pool": pool}

    def restore(self, state: SavedPool) -> None:
        if state["round"] is not None and state["pool"].keys() == self._ratios.keys():
            rows = {
                kind: [tuple(Sentence(*side) for side in row) for row in rows] for kind, rows in state["pool"].items()
            }
            self._adopt(state["round"], rows)


def _rows_of(kind: str, translated: Sequence[Translated]) -> list[Row]:
    if kind == BACK_TRANSLATION:
        return [(item.generated, item.real, item.partner) for item in translated]
    rows: list[Row] = [(item.real, item.generated, item.origin) for item in translated]
    return rows if kind == DISTILLATION else rows + [(item.generated, item.real) for item in translated[::_READ_BACK]]
