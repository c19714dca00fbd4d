"""`ZeroShotTrainer`"""

import copy
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding

from hf_zeroshot import hub
from hf_zeroshot.data.collation import Examples, row_direction, row_example, tokenised_rows
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.errors import UsageError
from hf_zeroshot.losses import objective
from hf_zeroshot.losses.objective import Term
from hf_zeroshot.losses.step import Step
from hf_zeroshot.models.detection import MODEL_TYPES
from hf_zeroshot.models.memory import keep_freed_memory
from hf_zeroshot.training import sharding
from hf_zeroshot.training.checkpoint_files import checkpoints_in, missing_part, refuse_partial
from hf_zeroshot.training.checkpoints import CheckpointingTrainer
from hf_zeroshot.training.feeding import Share, token_count
from hf_zeroshot.training.monitor import Monitor
from hf_zeroshot.training.muon import MuonWithAdamW
from hf_zeroshot.training.prediction import PredictingTrainer, model_inputs
from hf_zeroshot.training.randomness import seeded
from hf_zeroshot.training.synthetic import KINDS
from hf_zeroshot.training.teacher import AveragedTeacher
from hf_zeroshot.training.terms import alignment_terms, synthetic_term
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)


class ZeroShotTrainer(PredictingTrainer, CheckpointingTrainer):
    """A `Seq2SeqTrainer` whose `compute_loss` adds the zero-shot terms that its arguments weight.

    `train_dataset` is either text, a `translation` column of {language: text} that is trained in every direction,
    or tokenised rows, whose languages come from the tags in their ids or else from `src_lang` and `tgt_lang` columns.
    """

    optimizer: Any
    loss_is_scaled_for_ga = True
    _hints = True

    def __init__(
        self, model: Any = None, args: ZeroShotTrainingArguments | None = None, *rest: Any, **keywords: Any
    ) -> None:
        args = args or ZeroShotTrainingArguments(output_dir="trainer_output")
        if not isinstance(args, ZeroShotTrainingArguments):
            raise UsageError("ZeroShotTrainer needs ZeroShotTrainingArguments. Change that class name too.")
        if args.n_gpu > 1:
            logger.warning(
                "Using one GPU: the terms can't run under DataParallel. Start with `accelerate launch` for all."
            )
            args._n_gpu = 1
        super().__init__(model, args, *rest, **keywords)
        self.loss_is_scaled_for_ga = True
        if self.is_fsdp_enabled and (
            not self.accelerator.is_fsdp2 or self.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading
        ):
            raise UsageError("FSDP needs fsdp_version: 2 and fsdp_cpu_ram_efficient_loading: false. Set those.")
        if type(self.data_collator) is DataCollatorWithPadding:
            self.data_collator = DataCollatorForSeq2Seq(self.data_collator.tokenizer)
        self._refuse_impossible_terms()
        self._alignment_terms = alignment_terms(args)
        self._monitor = Monitor(["ce", *(term.name for term in self._alignment_terms), *KINDS], self.accelerator)
        self.add_callback(self._monitor)
        self._compile = cache(partial(torch.compile, dynamic=True, backend=args.torch_compile_backend or "inductor"))
        self._full_copy: Any = None
        self._teacher: AveragedTeacher | None = None
        self._resumed: dict[str, Any] = {}
        self._started = time.monotonic()
        if self._hints and not args.active_settings:
            logger.warning(
                "Every zero-shot weight is 0, so this trains on cross-entropy alone. "
                "Try ot_weight=0.1 and agreement_weight=0.1."
            )

    def _build_accelerator_args(self, **keywords: Any) -> dict[str, Any]:
        # With gradient checkpointing the stock default is off, and DDP then waits for the layers that LayerDrop skips.
        config = getattr(self.model, "config", None)
        drops_layers = any(getattr(config, f"{side}_layerdrop", 0) for side in ("encoder", "decoder"))
        if self.args.ddp_find_unused_parameters is None and drops_layers:
            self.args.ddp_find_unused_parameters = True
        return super()._build_accelerator_args(**keywords)

    def create_optimizer(self, model: Any = None) -> Any:
        if self.args.muon and self.optimizer is None:
            trained = self.model if model is None else model
            decayed = set(self.get_decay_parameter_names(trained))
            self.optimizer = MuonWithAdamW.of(trained, self.args, decayed)
        return super().create_optimizer(model)

    def train(self, resume_from_checkpoint: str | bool | None = None, *rest: Any, **keywords: Any) -> Any:
        checkpoint = self._starting_checkpoint(resume_from_checkpoint)
        self._resumed = self._read_own_state(checkpoint) if checkpoint else {}
        if self._continuing:
            self._resumed.pop("synthetic", None)
        if self.args.teacher_average_steps and self.args.uses_synthetic_data:
            self._teacher = AveragedTeacher(self.args.teacher_average_steps, self.args.first_synthetic_step, checkpoint)
        if isinstance(self.train_dataset, TextStream) and len(self._resumed.get("rows_read", ())) == len(
            self.train_dataset.rows_read
        ):
            self.train_dataset.rows_read[:] = self._resumed["rows_read"]
        if self.is_fsdp_enabled and self._full_copy is None:
            self._full_copy = copy.deepcopy(self._base_model)
            sharding.shard(self.model, self.accelerator.state.fsdp_plugin)
        if self.args.device.type == "cpu":
            keep_freed_memory()
        self._started = time.monotonic()
        with self._monitor.catching_sigterm():
            output = super().train(checkpoint and str(checkpoint), *rest, **keywords)
        if self._monitor.terminated:
            logger.warning(f"Stopped by SIGTERM, with step {self.state.global_step} saved. Resume to go on from there.")
            raise SystemExit(128 + signal.SIGTERM)
        # The stock trainer turns the cache off for good, which would make the saved model slow to decode.
        for model in filter(None, (self._base_model, self._full_copy)):
            model.config.use_cache = True
        if self.args.average_checkpoints:
            self._average_checkpoints()
        return output

    def _starting_checkpoint(self, resume: str | bool | None) -> Path | None:
        if resume is True:
            whole = [path for path in checkpoints_in(self.args.output_dir) if not missing_part(path)]
            if not whole and not self.args.continue_from:
                raise UsageError(
                    f"{self.args.output_dir} has no whole checkpoint to resume from. Train without resuming."
                )
            resume = str(whole[-1]) if whole else None
        self._continuing = not resume and bool(self.args.continue_from)
        if not (named := resume or self.args.continue_from):
            return None
        refuse_partial(Path(named))
        return Path(named)

    @property
    def _seconds(self) -> float:
        """Of training so far, that of the checkpoint it started from included."""
        return self._resumed.get("seconds", 0.0) + time.monotonic() - self._started

    def _own_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"seconds": self._seconds}
        if self._synthetic:
            state["synthetic"] = self._synthetic.state()
        if isinstance(self.train_dataset, TextStream):
            state["rows_read"] = self.train_dataset.rows_read
        return state

    def _save_own_files(self, checkpoint: Path) -> None:
        if self._teacher:
            self._teacher.save(checkpoint)

    def _teaching_model(self) -> Any:
        return self._teacher.model if self._teacher else self._decoding_model()

    def _decoding_model(self) -> Any:
        """A model that each process can decode with at its own pace. Every process must call it."""
        if self._full_copy is None:
            return self._base_model
        self._full_copy.load_state_dict(sharding.whole_weights(self._base_model))
        return self._full_copy.to(self.args.device)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        if self._teacher:
            self._teacher.follow(self.state.global_step, self._decoding_model)
        if self._synthetic:
            if "synthetic" in self._resumed:
                self._synthetic.restore(self._resumed.pop("synthetic"))
            with self.accelerator.autocast():
                self._synthetic.prepare(self.state.global_step, self._teaching_model)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        args, share, step = self.args, inputs.get("share"), self.state.global_step
        if share is None or (self._uses_stock_loader and not args.active_settings):
            # Nothing of ours is in play, so even the dropout masks are the stock trainer's.
            return super().training_step(model, inputs, num_items_in_batch)
        loss: Any = 0
        with seeded(args.seed, step, share.place, args.device, own_dropout=not args.torch_compile):
            for kind, batch in self._synthetic.batches(step, share.place) if self._synthetic else ():
                with nullcontext() if self.is_fsdp_enabled else self.accelerator.no_sync(model):
                    loss = loss + super().training_step(
                        model, {**batch, "share": share, "kind": kind}, num_items_in_batch
                    )
            return loss + super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._predicting:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        terms = self._terms(inputs.get("kind"))
        batch = self._with_examples(self._with_decoder_inputs(dict(inputs)), needed=len(terms) > 1)
        counts = {"token": token_count(batch), "sentence": len(batch["labels"])}
        if "share" in batch:
            share, processes = batch["share"], self.args.world_size
        else:
            tokens = counts["token"] if num_items_in_batch is None else num_items_in_batch
            share, processes = Share(0, tokens, counts["sentence"] * tokens / counts["token"]), 1
        base, number = self._base_model, self.state.global_step

        def all_passes(stock_forward: Callable[..., Any], **_: Any) -> dict[str, Any]:
            step = Step(
                base,
                self._family,
                {**batch, "stock_forward": stock_forward},
                (self.args.seed, number, share.place),
                any(term.learns_from_h_y for term in terms),
                self._compile if self.args.torch_compile else lambda module: module,
                self._teacher and self._teacher.model,
            )
            loss: Any = 0
            with self.accelerator.autocast():
                for term in terms:
                    total = term.total(step)
                    self._monitor.record(term.name, total, counts[term.per], number + 1)
                    loss = loss + term.weight * total / (share.tokens if term.per == "token" else share.rows)
                outputs = stock_forward(**model_inputs(batch), use_cache=False) if return_outputs else None
            # Processes average their gradients, and these are parts of a sum.
            return {"loss": loss * processes, "outputs": outputs}

        with self._forward_replaced(
            model, torch.compiler.disable(all_passes) if self.args.torch_compile else all_passes
        ):
            result = model(input_ids=batch["input_ids"])
        return (result["loss"], result["outputs"]) if return_outputs else result["loss"]

    @contextmanager
    def _forward_replaced(self, model: Any, forward: Callable[..., Any]) -> Iterator[None]:
        """DDP and FSDP act around one call of the wrapped model, so every pass has to run inside that call."""
        inner = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        own = vars(inner).get("forward")
        inner.forward = partial(forward, inner.forward)
        try:
            yield
        finally:
            del inner.forward
            if own is not None:
                inner.forward = own

    def _terms(self, synthetic_kind: str | None) -> list[Term]:
        if synthetic_kind:
            return [synthetic_term(synthetic_kind, self.args)]
        prompt_tuned = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        if self.compute_loss_func or prompt_tuned or self._base_model.config.model_type not in MODEL_TYPES:
            cross_entropy: Callable[[Step], Tensor] = self._stock_cross_entropy
        else:
            cross_entropy = partial(objective.cross_entropy, smoothing=self.args.label_smoothing_factor)
        aligning = self.state.global_step >= self.args.alignment_start_step
        return [Term("ce", 1.0, "token", cross_entropy), *(self._alignment_terms if aligning else ())]

    def _stock_cross_entropy(self, step: Step) -> Tensor:
        inputs, tokens = model_inputs(dict(step.batch)), len(step.labels)
        outputs = inputs.pop("stock_forward")(**inputs, use_cache=False)
        if self.compute_loss_func:
            return self.compute_loss_func(outputs, inputs["labels"], num_items_in_batch=tokens) * tokens
        return (self.label_smoother(outputs, inputs["labels"]) if self.label_smoother else outputs["loss"]) * tokens

    def _with_examples(self, batch: dict[str, Any], needed: bool) -> dict[str, Any]:
        """Reads a user's tokenised batch back into sentences, and notes its directions as trained."""
        family = self._family
        if "examples" in batch or family is None:
            return batch
        rows = tokenised_rows(batch, family.pad_id)
        directions = dict.fromkeys(row_direction(family, row) for row in rows)
        family.record(pair for pair in directions if all(map(family.can_read, pair)))
        return {**batch, "examples": Examples([row_example(family, row) for row in rows])} if needed else batch

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._monitor.take_means() | {"seconds": round(self._seconds, 1)}
            if self._synthetic and self._synthetic.kept_share is not None:
                logs["synthetic_kept"] = self._synthetic.kept_share
        super().log(logs, start_time)

    def init_hf_repo(self, *_: Any, **__: Any) -> None:
        self.hub_model_id = self.args.hub_model_id or Path(self.args.output_dir).resolve().name
        hub.check_access(self.hub_model_id, self.args.hub_token)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Checkpoints stay local."""

    def push_to_hub(self, commit_message: str | None = None, token: str | None = None, **_: Any) -> str | None:
        """Saves the model and uploads it with a card: no checkpoints, arguments or other files of the folder."""
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        args = self.args
        repository = args.hub_model_id or Path(args.output_dir).resolve().name
        return hub.push(
            args.output_dir,
            repository,
            bool(args.hub_private_repo),
            token or args.hub_token,
            args.hub_revision,
            commit_message,
        )
