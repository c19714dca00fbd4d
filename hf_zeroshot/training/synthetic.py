"""Training pairs that the model makes for itself: back-translation, distillation from the pivot, and denoising."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from hf_zeroshot.data.collation import collate, framed_length
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.identification import TokenIdentifier
from hf_zeroshot.data.noise import damaged
from hf_zeroshot.data.sampling import BatchSize
from hf_zeroshot.decoding.engine import ModelEngine, resolved_config
from hf_zeroshot.errors import UsageError
from hf_zeroshot.languages import Direction, languages_of, pivot_route, untrained_directions
from hf_zeroshot.models.family import NO_TAG, Example, Sentence
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)

KINDS = ("back_translation", "distillation", "denoising")
_IDENTIFIER_SENTENCES = 5000
_MAX_LENGTH_RATIO = 2.0
_LENGTH_SLACK = 5
_COPIED_SHARE = 0.8

# A source, a target and, except in denoising, the sentence that the teacher reads.
Row = tuple[Sentence, ...]


@dataclass(frozen=True)
class Job:
    """Take real pairs of `anchor` and `partner`, and translate one side along `route` into a third language."""

    anchor: str
    partner: str
    route: tuple[str, ...]


@dataclass(frozen=True)
class Made:
    """A real pair, a sentence in a third language, and what that was generated from."""

    real: Sentence
    partner: Sentence
    generated: Sentence
    origin: Sentence


def _repeated_triples(sentence: Sentence) -> int:
    ids = sentence.as_target
    triples = list(zip(ids, ids[1:], ids[2:], strict=False))
    return len(triples) - len(set(triples))


class SyntheticData:
    """A pool of rows, renewed every `synthetic_refresh_steps` and dealt out by step and place like the real ones."""

    def __init__(self, corpus: Corpus, args: ZeroShotTrainingArguments, size: BatchSize, rows_per_batch: float) -> None:
        self._corpus, self._family, self._args = corpus, corpus.family, args
        self._start = args.first_synthetic_step
        self._ratios = {kind: ratio for kind in KINDS if (ratio := getattr(args, f"{kind}_ratio"))}
        self._size = size
        self._places = args.gradient_accumulation_steps * args.world_size
        self._rows_per_round = rows_per_batch * self._places * args.synthetic_refresh_steps
        self._jobs = {kind: self._plan(kind) for kind in self._ratios if kind != "denoising"}
        samples = {
            language: [sentence.as_target for sentence in corpus.language_sample(language, _IDENTIFIER_SENTENCES)]
            for language in languages_of(corpus.directions)
        }
        self._identifiable = set(samples)
        self._identify = TokenIdentifier(samples, max(len(self._family.tokenizer), self._family.config.vocab_size))
        self._round: int | None = None
        self._pool: dict[str, list[Row]] = {}
        self._batches: dict[str, list[list[int]]] = {}
        self.kept_share: float | None = None

    @property
    def kinds(self) -> list[str]:
        return list(self._ratios)

    def _plan(self, kind: str) -> list[Job]:
        trained, family = self._corpus.directions, self._family
        chosen = self._args.zero_shot_directions
        directions = (
            untrained_directions(trained) if chosen is None else [(family.code(s), family.code(t)) for s, t in chosen]
        )
        directions = [direction for direction in directions if all(family.tag(side) != NO_TAG for side in direction)]
        jobs = [self._job(kind, direction) for direction in directions if direction not in trained]
        if not any(jobs):
            raise UsageError(
                f"{kind}_ratio is set, but there is no untrained direction that it could make pairs for. "
                "Train on three or more languages, or set zero_shot_directions, or set the ratio to 0."
            )
        return [job for job in jobs if job]

    def _job(self, kind: str, direction: Direction) -> Job | None:
        trained = self._corpus.directions
        anchor, third = direction if kind == "distillation" else direction[::-1]
        partners = [other for pair in trained if anchor in pair for other in pair if other not in (anchor, third)]
        if not partners:
            return None
        if kind == "back_translation" and self._args.back_translation_from == "target":
            return Job(anchor, partners[0], (anchor, third))
        # Without a trained chain, as into a language that only the checkpoint knows, go directly.
        routes = [(partner, *(pivot_route((partner, third), trained) or ()), third) for partner in partners]
        route = min(routes, key=lambda route: (len(route) == 2 and route not in trained, len(route)))
        return Job(anchor, route[0], route)

    def prepare(self, step: int, model: Callable[[], Any]) -> None:
        """Renews the pool if the step starts a round. Every process must call it."""
        number = (step - self._start) // self._args.synthetic_refresh_steps
        if step < self._start or number == self._round:
            return
        wanted = {
            kind: math.ceil(self._rows_per_round * self._ratios[kind] / self._args.synthetic_reuse / len(jobs))
            for kind, jobs in self._jobs.items()
        }
        # One translation serves both kinds where their jobs are the same.
        counts = {
            job: max(wanted[k] for k in wanted if job in self._jobs[k]) for own in self._jobs.values() for job in own
        }
        made = self._run(counts, number, ModelEngine(model(), self._family)) if counts else {}
        pool: dict[str, list[Row]] = {}
        for kind, jobs in self._jobs.items():
            kept = [own for job in jobs for own in made[job][: wanted[kind]]]
            pool[kind] = [
                (own.real, own.generated, own.origin)
                if kind == "distillation"
                else (own.generated, own.real, own.partner)
                for own in kept
            ]
        if "denoising" in self._ratios:
            pool["denoising"] = self._damaged_rows(number)
        self._adopt(number, pool)

    def _run(self, counts: dict[Job, int], number: int, engine: ModelEngine) -> dict[Job, list[Made]]:
        made: dict[Job, list[Made]] = {}
        for index, (job, count) in enumerate(counts.items()):
            parts = [part for part in self._corpus.pairs if part.direction == (job.anchor, job.partner)]
            parts = parts or [part for part in self._corpus.pairs if part.direction == (job.partner, job.anchor)]
            drawn = self._corpus.draw(parts, number * count, count, self._args.seed + index)
            pairs = [{side.language: side for side in (example.x, example.y)} for example in drawn]
            outputs = inputs = [pair[job.route[0]] for pair in pairs]
            for _, target in pairwise(job.route):
                inputs, outputs = outputs, self._translate(outputs, target, engine)
            made[job] = [
                Made(pair[job.anchor], pair[job.partner], output, origin)
                for pair, output, origin in zip(pairs, outputs, inputs, strict=True)
                if self._is_usable(pair[job.anchor], output, origin)
            ]
        self.kept_share = sum(map(len, made.values())) / sum(counts.values())
        return made

    def _translate(self, sentences: Sequence[Sentence], target: str, engine: ModelEngine) -> list[Sentence]:
        """The processes share the same batches that one would make. A translation that never ends comes back empty."""
        args, family = self._args, self._family
        lengths = [len(sentence.as_source) for sentence in sentences]
        changes = {"num_beams": args.synthetic_beams, "language_contrast": 0.0}
        config = resolved_config(engine.generation_config, family, changes)
        config.forced_eos_token_id = None
        own: list[tuple[int, list[int]]] = []
        for batch in list(engine.batches(lengths, config))[args.process_index :: args.world_size]:
            longest = _MAX_LENGTH_RATIO * (lengths[batch[0]] + _LENGTH_SLACK)
            config.max_length = min(int(longest), family.max_positions - max(family.overhead(target, target)))
            own += zip(batch, engine.generate([sentences[position] for position in batch], target, config), strict=True)
        generated: list[list[int]] = [
            ids if ids[-1:] == [family.eos_id] else [] for _, ids in sorted(gather_object(own))
        ]
        return [family.sentence(ids, target, is_target=True) for ids in generated]

    def _is_usable(self, real: Sentence, generated: Sentence, origin: Sentence) -> bool:
        ids = generated.as_target
        shorter, longer = sorted((len(ids) + _LENGTH_SLACK, len(real.as_target) + _LENGTH_SLACK))
        if not ids or longer > _MAX_LENGTH_RATIO * shorter:
            return False
        if any(len(set(ids) & set(other.as_target)) > _COPIED_SHARE * len(set(ids)) for other in (real, origin)):
            return False
        # A model trained on its own loops writes more of them.
        if _repeated_triples(generated) > _repeated_triples(real):
            return False
        if generated.language in self._identifiable and self._identify(ids) != generated.language:
            return False
        both_ways = (Example(real, generated), Example(generated, real))
        return max(framed_length(self._family, example) for example in both_ways) <= self._family.max_positions

    def _damaged_rows(self, number: int) -> list[Row]:
        corpus, tokenizer = self._corpus, self._family.tokenizer
        parts = [part for part in (*corpus.pairs, *corpus.monolingual) if self._family.tag(part.direction[1]) != NO_TAG]
        languages = list(dict.fromkeys(part.direction[1] for part in parts))
        count = math.ceil(self._rows_per_round * self._ratios["denoising"] / len(languages))
        generator = np.random.default_rng([self._args.seed, number])
        mask_id = tokenizer.unk_token_id if tokenizer.mask_token is None else tokenizer.mask_token_id
        rows: list[Row] = []
        for language in languages:
            own = [part for part in parts if part.direction[1] == language]
            for example in corpus.draw(own, number * count, count, self._args.seed):
                ids = damaged(example.y.as_source, mask_id, generator)
                rows.append((Sentence(language, ids, ids), example.y))
        return [row for row in rows if framed_length(self._family, Example(*row)) <= self._family.max_positions]

    def _adopt(self, number: int, pool: dict[str, list[Row]]) -> None:
        self._round, self._pool, self._batches = number, pool, {}
        for kind, rows in pool.items():
            if not rows:
                logger.warning(f"The filters dropped every {kind} row of this round. Raise synthetic_start_step.")
                continue
            size = self._size.scaled(self._ratios[kind] / math.ceil(self._ratios[kind]))
            lengths = [framed_length(self._family, Example(*row[:2])) for row in rows]
            self._batches[kind] = size.split(
                lengths, np.random.default_rng([self._args.seed, number, KINDS.index(kind)])
            )

    def batches(self, step: int, place: int) -> list[tuple[str, dict[str, Any]]]:
        """What goes with one real micro-batch."""
        chosen = []
        slot = (step - self._start) % self._args.synthetic_refresh_steps * self._places + place
        for kind, batches in self._batches.items():
            each = math.ceil(self._ratios[kind])
            for number in range(slot * each, (slot + 1) * each):
                rows = [self._pool[kind][position] for position in batches[number % len(batches)]]
                teacher_sources = [row[2] for row in rows if len(row) > 2]
                chosen.append((kind, collate(self._family, [Example(*row[:2]) for row in rows], teacher_sources)))
        return chosen

    def state(self) -> dict[str, Any]:
        pool = {
            kind: [[[side.language, side.as_source, side.as_target] for side in row] for row in rows]
            for kind, rows in self._pool.items()
        }
        return {"round": self._round, "pool": pool}

    def restore(self, state: dict[str, Any]) -> None:
        if state["round"] is not None and state["pool"].keys() == self._ratios.keys():
            pool = {
                kind: [tuple(Sentence(*side) for side in row) for row in rows] for kind, rows in state["pool"].items()
            }
            self._adopt(state["round"], pool)
