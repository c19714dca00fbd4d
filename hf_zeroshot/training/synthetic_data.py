"""Joins a run's settings to its pools of synthetic pairs, and to the copies of the model that teach them."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from hf_zeroshot.common.progress import progress_bar
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.models.batch import Batch
from hf_zeroshot.synthetic.kinds import FormalityMarks, Kind, kinds_of, taught_directions
from hf_zeroshot.synthetic.pool import RealBatches, SyntheticPool
from hf_zeroshot.synthetic.teachers import EngineGenerator, ExternalTeacher, Generator
from hf_zeroshot.training.batches import PlannedLoader
from hf_zeroshot.training.checkpoints import Checkpoints
from hf_zeroshot.training.defaults import choose_dependent
from hf_zeroshot.training.sharding import whole

if TYPE_CHECKING:
    from hf_zeroshot.trainer import ZeroShotTrainer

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
    def follow(self, step: int, student: PreTrainedModel, copy_of_student: Callable[[], PreTrainedModel]) -> None:
        """Moves the average towards the student. Every process must call it before each step."""
        if self.model is None and (step >= self._first_step or self._saved):
            self.model, self._updates, self._last_step = copy_of_student(), 1, step
            if self._saved:
                state = torch.load(self._saved, map_location="cpu", weights_only=True)
                self._updates, self._last_step = state["updates"], state["step"]
                self.model.load_state_dict(state["weights"], strict=False)
        if self.model is not None and step >= self._last_step + self._interval:
            self._updates, self._last_step = self._updates + 1, step
            # A plain mean at first, so that the earliest weights don't count for more than the others.
            weight = max(self._least_weight, 1 / self._updates)
            for name, average in _trained_weights(self.model).items():
                average.lerp_(whole(student.get_parameter(name)).to(average.device), weight)

    def save(self, checkpoint: Path) -> None:
        if self.model is not None:
            state = {"updates": self._updates, "step": self._last_step, "weights": _trained_weights(self.model)}
            torch.save(state, checkpoint / _FILE)


def _trained_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    return {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}


class SyntheticData:
    """Renews each pool when it is due, and gives each step its synthetic batches.

    Args:
        trainer: Has the real pairs, the model and the arguments.
        max_steps: The run's length.
        loader: Gives the real micro-batches.
        checkpoints: Has the pools and the teacher of the checkpoint that the run resumes from.
        starting_model: A copy of the model before training, if a kind uses it.

    Attributes:
        args: A copy in which the run's length and the settings that follow from others have their values.
    """

    def __init__(
        self,
        trainer: "ZeroShotTrainer",
        max_steps: int,
        loader: object,
        checkpoints: Checkpoints,
        starting_model: PreTrainedModel | None,
    ) -> None:
        self._trainer, data, saved = trainer, trainer.data_module, checkpoints.saved
        self.args = args = copy.copy(trainer.args)
        args.max_steps = max_steps
        # It follows from whether the model was trained before, which its weights no longer show on resuming.
        if args.synthetic_start_step is None:
            args.synthetic_start_step = saved.get("synthetic_start_step")
        given = {f"training.{name}": value for name, value in vars(args).items() if value is not None}
        for key, choice in choose_dependent(given, max_steps, data.is_pretrained).items():
            setattr(args, key.removeprefix("training."), choice.value)

        self._first_marked_step = saved.get("first_marked_step", checkpoints.start_step)
        self._family, self._kinds = data.corpus.family, kinds_of(args, self._first_marked_step)
        self._starting_model = starting_model and starting_model.to(args.device)
        self._external = ExternalTeacher(args, taught_directions(args, data.corpus)) if args.teacher else None
        if self._external:
            self._external.check_weights()
        self._ema = None
        if args.teacher_average_steps and any(k.generates and not k.uses_starting_model for k in self._kinds):
            self._ema = EmaTeacher(args.teacher_average_steps, args.first_synthetic_step, checkpoints.start)

        self._real = RealBatches(trainer.batch_size, trainer.batch_size.rows)
        if isinstance(loader, PlannedLoader):
            self._real = RealBatches(trainer.batch_size, loader.rows_per_batch, loader.row_length)
        self._pools = {
            name: SyntheticPool(data.corpus, [kind for kind in self._kinds if kind.pool == name], args, self._real)
            for name in dict.fromkeys(kind.pool for kind in self._kinds)
        }
        for name in self._pools.keys() & saved.keys():
            self._pools[name].restore(saved[name])

        self._marks = self._pools.get(FormalityMarks.pool)
        self._marked = [route.pivot for route in self._marks.routes[self._marks.kinds[0]]] if self._marks else []
        unpaired = data.corpus.monolingual_only if args.uses_monolingual_text else ()
        data.note(
            formality=[*data.metadata.formality, *self._marked],
            retained=[*data.metadata.retained, *(args.retain or ())],
            monolingual=[*data.metadata.monolingual, *unpaired],
        )

    def new_sources(self) -> float:
        return sum(pool.new_sources() for pool in self._pools.values())

    def prepare(self, step: int) -> None:
        """Updates the teacher and renews the pools that are due. Every process must call it before each step."""
        if self._ema:
            self._ema.follow(step, self._trainer.data_module.model, self._trainer.copy_of_model)
        for pool in (pool for pool in self._pools.values() if pool.is_due(step)):
            marks = self._learnt_marks(step, pool.kinds[0])
            with self._generator(pool.kinds[0], marks) if pool.generates else nullcontext() as generator:
                pool.renew(step, generator, marks)

    def _learnt_marks(self, step: int, kind: Kind) -> Sequence[str]:
        """Lists the languages in which the kind's teacher obeys marks by this step. An average lags behind."""
        if self._marks is None or kind.uses_starting_model:
            return ()
        args, seen = self.args, step - (self.args.teacher_average_steps or 0) // 2
        batches = self._marks.kinds[0].batches_in(self._first_marked_step, seen, args.max_steps)
        rows = batches * args.gradient_accumulation_steps * args.world_size * self._real.rows
        return self._marked if rows >= _ROWS_TO_LEARN_MARKS else ()

    @contextmanager
    def _generator(self, kind: Kind, marks: Sequence[str]) -> Iterator[Generator]:
        trainer, teacher = self._trainer, self._teacher(kind)
        with progress_bar("Generating synthetic pairs", shown=not self.args.disable_tqdm):
            if self._external and not kind.uses_starting_model:
                yield self._external
                self._external.leave_device()
                return
            with trainer.accelerator.autocast(), nullcontext(teacher) if teacher else trainer.whole_model() as model:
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
