"""The pools of synthetic pairs in one run, and the models that write and score them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from transformers import PreTrainedModel

from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.sampling import BatchSize
from hf_zeroshot.models.batch import Batch
from hf_zeroshot.synthetic.external_teacher import ExternalTeacher
from hf_zeroshot.synthetic.generators import ModelGenerator
from hf_zeroshot.synthetic.pool import SyntheticPool
from hf_zeroshot.training.checkpoints import Checkpoints, SavedState
from hf_zeroshot.training.ema_teacher import EmaTeacher
from hf_zeroshot.training_args import RETENTION, ZeroShotTrainingArguments


class SyntheticData:
    """Retention has a pool of its own: it begins at the first step, and the starting checkpoint teaches it."""

    def __init__(
        self,
        corpus: Corpus,
        args: ZeroShotTrainingArguments,
        max_steps: int,
        size: BatchSize,
        rows_per_batch: float,
        checkpoints: Checkpoints,
        starting_model: PreTrainedModel | None,
    ) -> None:
        self._family, self._args = corpus.family, args
        self._starting_model = starting_model and starting_model.to(args.device)
        self.zero_shot = self.retention = self._average = None
        self._outside = ExternalTeacher(corpus.family, args) if args.teacher else None
        if self._outside:
            self._outside.check_languages(corpus.directions)
            self._outside.check_weights()
        if kinds := [kind for kind in args.synthetic_ratios if kind != RETENTION]:
            steps = range(args.first_synthetic_step, max_steps)
            self.zero_shot = SyntheticPool(corpus, args, kinds, steps, size, rows_per_batch)
            if args.teacher_average_steps:
                self._average = EmaTeacher(args.teacher_average_steps, steps.start, checkpoints.start)
            if "synthetic" in checkpoints.saved:
                self.zero_shot.restore(checkpoints.saved["synthetic"])
        if RETENTION in args.synthetic_ratios:
            self.retention = SyntheticPool(corpus, args, [RETENTION], range(max_steps), size, rows_per_batch)
            if "retention" in checkpoints.saved:
                self.retention.restore(checkpoints.saved["retention"])

    def prepare(
        self,
        step: int,
        student: PreTrainedModel,
        whole_student: Callable[[], AbstractContextManager[PreTrainedModel]],
        writing: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """Before each step. Every process must call it."""
        if self._average:
            self._average.follow(step, student, whole_student)
        if self.zero_shot and self.zero_shot.is_due(step) and self._outside:
            with writing():
                self.zero_shot.renew(step, self._outside)
        elif self.zero_shot and self.zero_shot.is_due(step):
            with writing(), nullcontext(self._average.model) if self._average else whole_student() as model:
                self.zero_shot.renew(step, ModelGenerator(model, self._family, self._args))
        if self.retention and self.retention.is_due(step):
            with writing():
                self.retention.renew(step, ModelGenerator(self._starting_model, self._family, self._args))

    def batches(self, step: int, place: int) -> list[Batch]:
        return [batch for pool in (self.zero_shot, self.retention) if pool for batch in pool.batches(step, place)]

    def teacher_of(self, batch: Batch) -> PreTrainedModel | None:
        """None where the model teaches itself."""
        return self._starting_model if batch.origin == RETENTION else self._average and self._average.model

    def logs(self) -> dict[str, float]:
        pools = {"synthetic_kept": self.zero_shot, "retention_kept": self.retention}
        return {name: pool.kept_share for name, pool in pools.items() if pool and pool.kept_share is not None}

    def save(self, checkpoint: Path) -> SavedState:
        state: SavedState = {}
        if self._average:
            self._average.save(checkpoint)
        if self.zero_shot:
            state["synthetic"] = self.zero_shot.state()
        if self.retention:
            state["retention"] = self.retention.state()
        return state
