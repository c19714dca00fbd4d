"""Joins a run's settings to its pools of synthetic pairs, and to the copies of the model that teach them."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_zeroshot.data.batches import BatchSize
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.models.batch import Batch
from hf_zeroshot.models.folders import refuse_unfit_weights
from hf_zeroshot.synthetic.kinds import FormalityMarks, Kind, kinds_of
from hf_zeroshot.synthetic.pool import Schedule, SyntheticPool
from hf_zeroshot.synthetic.teachers import EngineGenerator, Generator
from hf_zeroshot.training.batches import DataModule
from hf_zeroshot.training.checkpoints import Checkpoints
from hf_zeroshot.training.defaults import choose_dependent
from hf_zeroshot.training.sharding import whole
from hf_zeroshot.training_args import ZeroShotTrainingArguments

WholeModel = Callable[[], AbstractContextManager[PreTrainedModel]]

_FILE = "teacher.pt"
# An update reads every weight, and under FSDP gathers them, so it does not happen at each step.
_UPDATES_IN_A_SPAN = 20
# Until a model has trained on about this many marked rows, it translates the mark as if it were part of the sentence.
_ROWS_TO_LEARN_MARKS = 200


def snapshot(model: PreTrainedModel) -> PreTrainedModel:
    """Copies the model as it is now. Frozen weights, such as the base under LoRA, are shared with it and not copied."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, shared).eval()


class EmaTeacher:
    """Keeps an exponential moving average of the student's weights, which are on average `span` steps old.

    It starts that many steps before it is first needed.
    """

    def __init__(self, span: int, needed_at: int, checkpoint: Path | None) -> None:
        self._first_step = needed_at - span
        self._interval = math.ceil(span / _UPDATES_IN_A_SPAN)
        self._least_weight = self._interval / span
        self._saved = checkpoint / _FILE if checkpoint and (checkpoint / _FILE).is_file() else None
        self._updates, self._last_step = 0, 0
        self.model: PreTrainedModel | None = None

    @torch.no_grad()
    def follow(self, step: int, student: PreTrainedModel, whole_student: WholeModel) -> None:
        """Moves the average towards the student. Every process must call it before each step."""
        if self.model is None and (step >= self._first_step or self._saved):
            with whole_student() as model:
                self._begin(step, model, shares_weights=model is student)
        if self.model is not None and step >= self._last_step + self._interval:
            self._updates, self._last_step = self._updates + 1, step
            # A plain mean at first, so that the earliest weights don't count for more than the others.
            weight = max(self._least_weight, 1 / self._updates)
            for name, average in _trained_weights(self.model).items():
                average.lerp_(whole(student.get_parameter(name)).to(average.device), weight)

    def _begin(self, step: int, student: PreTrainedModel, shares_weights: bool) -> None:
        self.model = snapshot(student) if shares_weights else copy.deepcopy(student).eval()
        self._updates, self._last_step = 1, step
        if self._saved:
            state = torch.load(self._saved, map_location="cpu", weights_only=True)
            self._updates, self._last_step = state["updates"], state["step"]
            trained, saved = _trained_weights(self.model).keys(), state["weights"].keys()
            advice = "Resume with that run's model settings."
            refuse_unfit_weights(self._saved, advice, missing=trained - saved, unexpected=saved - trained)
            self.model.load_state_dict(state["weights"], strict=False)

    def save(self, checkpoint: Path) -> None:
        if self.model is not None:
            state = {"updates": self._updates, "step": self._last_step, "weights": _trained_weights(self.model)}
            torch.save(state, checkpoint / _FILE)


def _trained_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    return {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}


class SyntheticData:
    """Renews each pool when it is due, and gives each step its synthetic batches.

    Args:
        data: Has the real pairs.
        args: The trainer's.
        max_steps: The run's length.
        size: Of a real micro-batch.
        rows_per_batch: How many rows one holds on average.
        checkpoints: Has the pools and the teacher of the checkpoint that the run resumes from.
        starting_model: A copy of the model before training, if a kind uses it.

    Attributes:
        args: A copy in which the settings that follow from others have their values.
    """

    def __init__(
        self,
        data: DataModule,
        args: ZeroShotTrainingArguments,
        max_steps: int,
        size: BatchSize,
        rows_per_batch: float,
        checkpoints: Checkpoints,
        starting_model: PreTrainedModel | None,
    ) -> None:
        saved: dict = dict(checkpoints.saved)
        self.args = args = copy.copy(args)
        # It follows from whether the model was trained before, which its weights no longer show on resuming.
        if args.synthetic_start_step is None:
            args.synthetic_start_step = saved.get("synthetic_start_step")
        given = {f"training.{name}": value for name, value in vars(args).items() if value is not None}
        for key, choice in choose_dependent(given, max_steps, data.is_pretrained).items():
            setattr(args, key.removeprefix("training."), choice.value)

        self._first_marked_step = saved.get("first_marked_step", checkpoints.start_step)
        self._family, self._kinds = data.corpus.family, kinds_of(args, self._first_marked_step)
        self._starting_model = starting_model and starting_model.to(args.device)
        routes = {kind: kind.routes(data.corpus) for kind in self._kinds}
        self._external = data.external_teacher()
        if self._external:
            self._external.check_weights()
        self._schedule = Schedule(
            max_steps=max_steps,
            refresh_steps=args.synthetic_refresh_steps or max_steps,
            reuse=args.synthetic_reuse,
            micro_batches=args.gradient_accumulation_steps * args.world_size,
            batch_size=size,
            rows_per_batch=rows_per_batch,
            seed=args.seed,
            real_length=data.batch_length,
        )
        self._pools = {
            name: SyntheticPool(data.corpus, {k: routes[k] for k in self._kinds if k.pool == name}, self._schedule)
            for name in dict.fromkeys(kind.pool for kind in self._kinds)
        }
        for name in self._pools.keys() & saved.keys():
            self._pools[name].restore(saved[name])
        self._ema = None
        if args.teacher_average_steps and any(k.generates and not k.uses_starting_model for k in self._kinds):
            self._ema = EmaTeacher(args.teacher_average_steps, args.first_synthetic_step, checkpoints.start)
        self._marked = [route.pivot for kind in routes if isinstance(kind, FormalityMarks) for route in routes[kind]]
        unpaired = data.corpus.monolingual_only if args.uses_monolingual_text else ()
        data.add_to_metadata(formality=self._marked, retained=args.retain or (), monolingual=unpaired)

    def prepare(
        self,
        step: int,
        student: PreTrainedModel,
        whole_student: WholeModel,
        generating: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """Updates the teacher and renews the pools that are due. Every process must call it before each step."""
        if self._ema:
            self._ema.follow(step, student, whole_student)
        for pool in self._pools.values():
            if not pool.is_due(step):
                continue
            if not pool.generates:
                pool.renew(step, None)
            else:
                marks = self._learnt_marks(step, pool.kinds[0])
                with generating(), self._generator(pool.kinds[0], whole_student, marks) as generator:
                    pool.renew(step, generator, marks)

    def _learnt_marks(self, step: int, kind: Kind) -> Sequence[str]:
        """Lists the languages in which the kind's teacher obeys marks by this step. An average lags behind."""
        schedule, seen = self._schedule, step - (self.args.teacher_average_steps or 0) // 2
        marks = [each for each in self._kinds if isinstance(each, FormalityMarks)]
        batches = sum(each.batches_in(self._first_marked_step, seen, schedule.max_steps) for each in marks)
        rows = batches * schedule.micro_batches * schedule.rows_per_batch
        return self._marked if rows >= _ROWS_TO_LEARN_MARKS and not kind.uses_starting_model else ()

    @contextmanager
    def _generator(self, kind: Kind, whole_student: WholeModel, marks: Sequence[str]) -> Iterator[Generator]:
        if self._external and not kind.uses_starting_model:
            yield self._external
            self._external.leave_device()
            return
        teacher = self._teacher(kind)
        with whole_student() if teacher is None else nullcontext(teacher) as model:
            family = self._family.with_metadata(formality=tuple(marks))
            yield EngineGenerator(ModelEngine(model, family), self.args.synthetic_beams)

    def _teacher(self, kind: Kind) -> PreTrainedModel | None:
        return self._starting_model if kind.uses_starting_model else self._ema and self._ema.model

    def teacher_of(self, batch: Batch) -> PreTrainedModel | None:
        """Returns the model that gives a batch its soft targets, or None where the student does."""
        return next((self._teacher(kind) for kind in self._kinds if kind.name == batch.origin), None)

    def batches(self, step: int, place: int) -> list[Batch]:
        return [batch for pool in self._pools.values() for batch in pool.batches(step, place)]

    def logs(self) -> dict[str, float]:
        return {f"{name}_kept{key}": kept for name, pool in self._pools.items() for key, kept in pool.kept.items()}

    def save(self, checkpoint: Path) -> dict[str, object]:
        """Writes the teacher into a checkpoint, and returns the rest of the state. Real rows are drawn again."""
        if self._ema:
            self._ema.save(checkpoint)
        state: dict[str, object] = {name: pool.state() for name, pool in self._pools.items() if pool.generates}
        state["synthetic_start_step"] = self.args.synthetic_start_step
        if self._marked:
            state["first_marked_step"] = self._first_marked_step
        return state
