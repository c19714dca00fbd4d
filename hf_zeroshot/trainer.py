"""`ZeroShotTrainer`"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import (
    DataCollator,
    DataCollatorWithPadding,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProgressCallback,
    Seq2SeqTrainer,
    TrainerCallback,
)
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_zeroshot.data.collation import KeepingLanguages, model_inputs
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.sampling import BatchSize
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.losses import objective
from hf_zeroshot.losses.objective import Term
from hf_zeroshot.losses.step import Step, StepSeed
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, REAL, Batch, Inputs, StepShare
from hf_zeroshot.models.detection import MODEL_TYPES
from hf_zeroshot.runtime.changes import changed
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.shipping import upload
from hf_zeroshot.training import auto, prediction, sharding
from hf_zeroshot.training.checkpoints import Checkpoints, SavedState, without_secrets
from hf_zeroshot.training.continuation import keeping_schedule
from hf_zeroshot.training.defaults import DataFacts, choose_settings
from hf_zeroshot.training.ema_teacher import snapshot
from hf_zeroshot.training.feeding import user_data
from hf_zeroshot.training.feeding.data_module import DataModule
from hf_zeroshot.training.feeding.loaders import PlannedLoader, StreamLoader
from hf_zeroshot.training.feeding.user_data import Rows
from hf_zeroshot.training.frozen_rows import FrozenRows
from hf_zeroshot.training.monitor import Monitor
from hf_zeroshot.training.muon import MuonWithAdamW
from hf_zeroshot.training.progress_callback import Progress
from hf_zeroshot.training.randomness import seeded
from hf_zeroshot.training.synthetic_data import SyntheticData
from hf_zeroshot.training.terms import alignment_terms, synthetic_term
from hf_zeroshot.training.throughput import Throughput, Workload
from hf_zeroshot.training.validation import Validation
from hf_zeroshot.training_args import BUILT_IN_TERMS, ZeroShotTrainingArguments

logger = logging.getLogger(__name__)


class ZeroShotTrainer(Seq2SeqTrainer):
    """A `Seq2SeqTrainer` that adds the zero-shot terms and synthetic pairs that its arguments ask for.

    Args:
        model: A model of a supported family, decoder-only ones too, plain or under PEFT.
            Any other trains on cross-entropy alone.
        args: A `ZeroShotTrainingArguments`.
        data_collator: For tokenised rows. By default, `DataCollatorForSeq2Seq`.
        train_dataset: Either text, a `translation` column of {language: text} that is trained in every direction; or
            tokenised rows, whose languages come from the tags in their ids or else from `src_lang` and `tgt_lang`.
        eval_dataset: In either form. Each row is decoded into its own language.
        processing_class: The tokenizer.
        model_init: As in the stock trainer, like the rest.
        compute_loss_func: Replaces the cross-entropy of real batches. The other terms are added to it.

    Example:
        >>> trainer = ZeroShotTrainer(
        ...     model,
        ...     ZeroShotTrainingArguments("runs/tuned", distillation_ratio=0.5, back_translation_ratio=0.5),
        ...     train_dataset=Dataset.from_dict({"translation": [{"en": "Hello.", "de": "Hallo."}, ...]}),
        ...     processing_class=tokenizer,
        ... )
        >>> trainer.train()
    """

    args: ZeroShotTrainingArguments
    data_collator: DataCollator
    optimizer: Optimizer

    def __init__(
        self,
        model: PreTrainedModel | nn.Module | None = None,
        args: ZeroShotTrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        model_init: Callable[..., PreTrainedModel] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: prediction.ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LambdaLR | None] = (None, None),
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        args = args or ZeroShotTrainingArguments(output_dir="trainer_output")
        if not isinstance(args, ZeroShotTrainingArguments):
            raise UsageError("ZeroShotTrainer needs ZeroShotTrainingArguments. Change that class name too.")
        if args.n_gpu > 1:
            logger.warning(
                "Using one GPU: the terms can't run under DataParallel. Start with `accelerate launch` for all."
            )
            args._n_gpu = 1
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self.loss_is_scaled_for_ga = True
        if self.is_fsdp_enabled:
            sharding.refuse_unsupported(self.accelerator)
        if type(self.data_collator) is DataCollatorWithPadding:
            self.data_collator = user_data.default_collator(self.data_collator.tokenizer)

        # The parts. Those that last for one call of `train` are made again there.
        self.frozen_rows: FrozenRows | None = None
        self.throughput = Throughput(Workload(args, 1, 1, 1))
        self._last_data_module: DataModule | None = None
        self._checkpoints: Checkpoints | None = None
        self._synthetic: SyntheticData | None = None
        self._starting_model: PreTrainedModel | None = None
        self._whole_copy: sharding.WholeCopy | None = None
        self._monitor = Monitor(self._term_names(), self.accelerator)
        self._progress = Progress(self.throughput)
        self._compile = cache(partial(torch.compile, dynamic=True, backend=args.torch_compile_backend or "inductor"))
        self._is_predicting = False
        self._take_arguments()

        callbacks = self.callback_handler.callbacks
        callbacks[:] = [self._progress if type(each) is ProgressCallback else each for each in callbacks]
        self.add_callback(self.throughput)
        self.add_callback(self._monitor)
        if not args.active_settings and not isinstance(train_dataset, Corpus | TextStream):
            logger.warning(
                "Every zero-shot weight is 0, so this trains on cross-entropy alone. "
                "Try distillation_ratio=0.5 and back_translation_ratio=0.5."
            )

    # Setting up

    @property
    def _base_model(self) -> PreTrainedModel:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @property
    def data_module(self) -> DataModule:
        """`model_init` makes a new model for each run, and a user may set another dataset."""
        data_module, model = self._last_data_module, self._base_model
        if data_module is None or data_module.model is not model or data_module.dataset is not self.train_dataset:
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            data_module = self._last_data_module = DataModule(self.train_dataset, model, tokenizer, self.args)
        return data_module

    @property
    def _learns_a_prompt(self) -> bool:
        return getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)

    @property
    def _has_known_network(self) -> bool:
        return self._base_model.config.model_type in MODEL_TYPES

    def _term_names(self) -> list[str]:
        return [*BUILT_IN_TERMS, *(self.args.extra_losses or ())]

    def _take_arguments(self) -> None:
        self.args.check()
        if self._learns_a_prompt and self.args.active_settings:
            raise UsageError(
                f"Prompt tuning can't train with {', '.join(self.args.active_settings)}: those run the model's parts "
                "one by one, which passes the learnt prompt by. Use LoRA, or set them to 0."
            )
        self.data_module.refuse_impossible_terms()
        self._alignment_terms = alignment_terms(self.args)

    def create_accelerator_and_postprocess(self) -> None:
        # With gradient checkpointing the stock default is off, and DDP then waits for the layers that LayerDrop skips.
        config, asked = getattr(self.model, "config", None), self.args.ddp_find_unused_parameters
        drops_layers = any(getattr(config, f"{side}_layerdrop", 0) for side in ("encoder", "decoder"))
        with changed(self.args, ddp_find_unused_parameters=True if asked is None and drops_layers else asked):
            super().create_accelerator_and_postprocess()

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        if self.args.muon and self.optimizer is None:
            trained = self.model if model is None else model
            self.optimizer = MuonWithAdamW.of(trained, self.args, set(self.get_decay_parameter_names(trained)))
        return super().create_optimizer(model)

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        names = super().get_decay_parameter_names(model)
        return self.frozen_rows.without_decay(model, names) if self.frozen_rows else names

    # Feeding

    @property
    def _batch_size(self) -> BatchSize:
        return BatchSize(self.args.max_tokens_per_batch, self._train_batch_size)

    def _collator(self) -> KeepingLanguages:
        columns = user_data.used_columns(self._base_model, self.label_names)
        return KeepingLanguages(self.data_collator, columns if self.args.remove_unused_columns else None)

    @contextmanager
    def _keeping_languages(self) -> Iterator[None]:
        """Around making a stock loader, which would drop the language columns with the other unused ones."""
        with changed(self, data_collator=self._collator()), changed(self.args, remove_unused_columns=False):
            yield

    def _tokenised(self, dataset: Rows) -> Rows:
        is_text = dataset is not None and not isinstance(dataset, str) and user_data.is_text(dataset)
        return user_data.tokenised(dataset, self.data_module.family) if is_text else dataset

    def get_train_dataloader(self) -> DataLoader | StreamLoader:
        if self.train_dataset is not None and not self.data_module.uses_stock_loader:
            return self.data_module.loader(self._batch_size, self._collator(), lambda: self.state.global_step)
        rows = self._tokenised(self.train_dataset)
        with self._keeping_languages(), changed(self, train_dataset=rows):
            loader = super().get_train_dataloader()
        if isinstance(loader, DataLoaderShard):
            # The feed reads each batch before it moves it: reading from a GPU would make the host wait.
            loader.device = None
        return loader

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader | StreamLoader:
        if isinstance(dataloader, StreamLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: str | Rows | None = None) -> DataLoader:
        if isinstance(eval_dataset, str):
            given = {eval_dataset: self._tokenised(self.eval_dataset[eval_dataset])}
        else:
            given, eval_dataset = self._tokenised(self.eval_dataset if eval_dataset is None else eval_dataset), None
        with self._keeping_languages(), changed(self, eval_dataset=given):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> DataLoader:
        with self._keeping_languages():
            return super().get_test_dataloader(self._tokenised(test_dataset))

    # Training

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Trains, or resumes. SIGTERM and Ctrl-C save a checkpoint before they end the call.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest whole one in `output_dir`.
            trial: Given by `hyperparameter_search`.
            ignore_keys_for_eval: As in the stock trainer.

        Example:
            >>> trainer.train(resume_from_checkpoint=True)
        """
        checkpoints = self._checkpoints = Checkpoints(self.args, resume_from_checkpoint)
        if self.args.retain:
            # Before a checkpoint's weights replace those of the start.
            with nullcontext(self.call_model_init(trial)) if self.model_init else self.whole_model() as start:
                start = start.get_base_model() if hasattr(start, "get_base_model") else start
                self._starting_model = copy.deepcopy(start).eval() if self.is_fsdp_enabled else snapshot(start)
        try:
            # With a limit, the stock trainer ends by deleting whatever is named like a checkpoint.
            with self._monitor.stopping_on_signals(), changed(self.args, save_total_limit=None):
                output = super().train(checkpoints.start and str(checkpoints.start), trial, ignore_keys_for_eval)
        finally:
            self._progress.close()
            self._synthetic = self._starting_model = None
            # The stock trainer turns the cache off for good, which would make the saved model slow to decode.
            self._base_model.config.use_cache = True
        if self.args.average_checkpoints:
            checkpoints.average_into(self.model, self.args.average_checkpoints, self.is_fsdp_enabled)
        return output

    def set_initial_training_values(
        self, args: ZeroShotTrainingArguments, dataloader: DataLoader | StreamLoader
    ) -> tuple[int, ...]:
        """Also starts the parts: only now have `model_init` and a hyperparameter search had their say."""
        values = super().set_initial_training_values(args, dataloader)
        checkpoints, steps_per_epoch, steps = self._checkpoints or Checkpoints(args), values[1], values[-1]
        self._take_arguments()
        self._monitor.begin(self._term_names(), self.accelerator)
        self.data_module.restore(checkpoints.saved.get("rows_read", ()))
        size = self._batch_size
        rows = dataloader.rows_per_batch if isinstance(dataloader, PlannedLoader) else size.rows
        if args.uses_synthetic_data:
            model = self._base_model
            facts = auto.model_facts(model, True, bool(model.name_or_path))
            given = auto.given_settings(args) | {"training.max_steps": steps}
            choices = choose_settings(facts, DataFacts(1, 1, 1, 1), auto.machine_facts(args.device), given)
            args = auto.with_dependent(args, choices)
            self._synthetic = SyntheticData(
                self.data_module.corpus, args, steps, size, rows, checkpoints, self._starting_model
            )
        if self.is_fsdp_enabled and not sharding.is_sharded(self.model):
            self._whole_copy = sharding.WholeCopy(self._base_model)
            sharding.shard(self.model, self.accelerator.state.fsdp_plugin)
        validation_rows = len(self.eval_dataset) if isinstance(self.eval_dataset, Validation) else 0
        rows_per_step = rows * args.gradient_accumulation_steps * args.world_size
        workload = Workload(args, steps, rows_per_step, steps_per_epoch, validation_rows)
        self.throughput.begin(workload, checkpoints.saved.get("seconds", 0.0))
        return values

    def whole_model(self) -> AbstractContextManager[PreTrainedModel]:
        """A model that each process can decode with at its own pace. Every process must call it."""
        return self._whole_copy.on(self.args.device) if self._whole_copy else nullcontext(self._base_model)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self.throughput.timing("writing"), self.accelerator.autocast():
            yield

    def get_batch_samples(
        self, epoch_iterator: Iterator[Inputs], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor | float | None]:
        micro_batches = [dict(inputs) for inputs in islice(epoch_iterator, num_batches)]
        if not micro_batches:
            return [], None
        if self._synthetic:
            self._synthetic.prepare(self.state.global_step, self._base_model, self.whole_model, self._writing)
        micro_batches = self.data_module.shared_out(micro_batches, self.accelerator)
        share = micro_batches[0][BATCH_KEY].share
        self.throughput.count(share)
        return micro_batches, share.tokens

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Tensor | None = None) -> Tensor:
        args, step, share = self.args, self.state.global_step, BATCH_KEY in inputs and inputs[BATCH_KEY].share
        if not share or (self.data_module.uses_stock_loader and not args.active_settings):
            # Nothing of ours is in play, so even the dropout masks are the stock trainer's.
            return super().training_step(model, inputs, num_items_in_batch)
        losses = []
        stacks = backbone_of(self._base_model).stacks() if self._has_known_network else ()
        with seeded(stacks, StepSeed(args.seed, step, share.place), args.device, args.torch_compile):
            for batch in self._synthetic.batches(step, share.place) if self._synthetic else ():
                synthetic = replace(batch, share=share).to(args.device).as_inputs()
                with nullcontext() if self.is_fsdp_enabled else self.accelerator.no_sync(model):
                    losses.append(super().training_step(model, synthetic, num_items_in_batch))
            losses.append(super().training_step(model, inputs, num_items_in_batch))
        if self.frozen_rows:
            self.frozen_rows.clear_gradients(self._base_model)
        return torch.stack(losses).sum()

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor | tuple[Tensor, object]:
        """One micro-batch's part of the step's loss: the sum of each term, weighted and divided by the step's count.

        Args:
            model: The model, wrapped as the trainer runs it.
            inputs: A batch from the trainer's loader, or from a collator.
            return_outputs: Also run the model's own forward pass, and return its outputs.
            num_items_in_batch: The target tokens of the whole step, for a batch from a collator.

        Example:
            >>> trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader()))).backward()
        """
        if self._is_predicting:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        args, batch, family = self.args, self.data_module.batch_of(inputs), self.data_module.family_if_any
        if batch.share:
            share, processes = batch.share, args.world_size
        else:
            tokens = batch.tokens if num_items_in_batch is None else num_items_in_batch
            share, processes = StepShare(0, tokens, batch.rows * tokens / batch.tokens), 1
        inner = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        backbone = backbone_of(self._base_model, self._compile if args.torch_compile else lambda module: module, family)
        stock_inputs = backbone.stock_inputs(model_inputs({**inputs, **batch.as_inputs()}))
        stock_pass = partial(inner.forward, **stock_inputs, use_cache=False)
        terms = self._terms(batch, stock_pass)
        teacher = self._synthetic.teacher_of(batch) if self._synthetic else None

        def all_passes(**_: object) -> Inputs:
            step = Step(
                backbone,
                family,
                batch,
                StepSeed(args.seed, self.state.global_step, share.place),
                any(term.learns_from_h_y for term in terms),
                teacher and backbone_of(teacher, family=family),
            )
            parts = []
            with self.accelerator.autocast():
                for term in terms:
                    total, per_token = term.total(step), term.per == "token"
                    self._monitor.record(
                        term.name, total, batch.tokens if per_token else batch.rows, step.draw.step + 1
                    )
                    parts.append(term.weight * total / (share.tokens if per_token else share.rows))
                # Processes average their gradients, and these are parts of a sum.
                return {"loss": sum(parts) * processes, "outputs": stock_pass() if return_outputs else None}

        # DDP and FSDP act around one call of the wrapped model, so every pass has to run inside that call.
        with changed(inner, forward=torch.compiler.disable(all_passes) if args.torch_compile else all_passes):
            result = model(input_ids=batch.input_ids)
        return (result["loss"], result["outputs"]) if return_outputs else result["loss"]

    def _terms(self, batch: Batch, stock_pass: partial[Inputs]) -> list[Term]:
        if batch.origin != REAL:
            return [synthetic_term(batch, self.args)]
        if self.compute_loss_func or self._learns_a_prompt or not self._has_known_network:
            cross_entropy = partial(self._stock_cross_entropy, stock_pass)
        else:
            cross_entropy = partial(objective.cross_entropy, smoothing=self.args.label_smoothing_factor)
        is_aligning = self.state.global_step >= self.args.alignment_start_step
        return [Term("ce", 1.0, "token", cross_entropy), *(self._alignment_terms if is_aligning else ())]

    def _stock_cross_entropy(self, stock_pass: partial[Inputs], step: Step) -> Tensor:
        outputs, labels, tokens = stock_pass(), stock_pass.keywords["labels"], step.batch.tokens
        if self.compute_loss_func:
            return self.compute_loss_func(outputs, labels, num_items_in_batch=tokens) * tokens
        if self.label_smoother:
            return self.label_smoother(outputs, labels, backbone_of(self._base_model).shifts_labels) * tokens
        return outputs["loss"] * tokens

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._monitor.take_means() | {"seconds": round(self.throughput.seconds, 1)}
            logs |= self._synthetic.logs() if self._synthetic else {}
        if "train_runtime" in logs:
            logs |= self.throughput.speeds(logs["train_runtime"])
        super().log(logs, start_time)

    # Predicting

    def evaluate(
        self,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: object,
    ) -> dict[str, float]:
        validation = self.eval_dataset if eval_dataset is None else eval_dataset
        if not isinstance(validation, Validation):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **gen_kwargs)
        with self.throughput.timing("validating"), self.whole_model() as model:
            scores = validation.scores(model, self.accelerator)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        self.log(metrics)
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Inputs,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: object,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        base, family, backbone = self._base_model, self.data_module.family_if_any, backbone_of(self._base_model)
        generates = self.args.predict_with_generate and not prediction_loss_only
        stock, stock_step = backbone.completed(model_inputs(inputs)), super().prediction_step
        with changed(self, _is_predicting=True):
            if not generates:
                return stock_step(model, stock, prediction_loss_only, ignore_keys)
            loss = stock_step(model, stock, True, ignore_keys)[0] if "labels" in stock else None
        # The stock step writes its own defaults into the config, which would then be saved.
        config, asked = copy.deepcopy(base.generation_config), dict(gen_kwargs or getattr(self, "_gen_kwargs", {}))
        if family is not None:
            config, asked = prediction.generation_settings(family, inputs, asked, config, self.args.device)
        sources = backbone.generation_inputs(stock)
        with changed(base, generation_config=config):
            generated = backbone.written(stock_step(model, sources, False, ignore_keys, **asked)[1], sources)
        return loss, generated, backbone.split_inputs(stock)["labels"] if "labels" in stock else None

    def evaluation_loop(self, *arguments: object, **keywords: object) -> EvalLoopOutput:
        if not self.args.predict_with_generate:
            return super().evaluation_loop(*arguments, **keywords)
        metrics, family = self.compute_metrics, self.data_module.family_if_any
        pad_id = family.pad_id if family else self._base_model.config.pad_token_id
        with changed(self, compute_metrics=metrics and prediction.on_decodable(metrics, pad_id)):
            output = super().evaluation_loop(*arguments, **keywords)
        prediction.make_decodable(output.predictions, pad_id)
        return output

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with changed(self, args=without_secrets(self.args)):
            super().save_model(output_dir, _internal_call=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def init_hf_repo(self, *_: object, **__: object) -> None:
        self.hub_model_id = self.args.hub_model_id or Path(self.args.output_dir).resolve().name
        upload.check_access(self.hub_model_id, self.args.hub_token)

    def push_to_hub(self, commit_message: str | None = None, token: str | None = None, **_: object) -> str | None:
        """Saves the model and uploads it with a card: no checkpoints, arguments or other files of the folder.

        Args:
            commit_message: For the Hub's history.
            token: By default, `hub_token` or the one that you logged in with.

        Example:
            >>> trainer.push_to_hub("Fine-tune on our corpus")
        """
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        args = self.args
        repository = args.hub_model_id or Path(args.output_dir).resolve().name
        private, token = bool(args.hub_private_repo), token or args.hub_token
        return upload.push(args.output_dir, repository, private, token, args.hub_revision, commit_message)

    # The four private methods of `Trainer` that have no public way round.

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        """The stock one writes in place, so a kill leaves half a checkpoint. Callbacks only hear of it afterwards."""
        stock_save = super()._save_checkpoint

        def save_with(args: ZeroShotTrainingArguments) -> None:
            with changed(self, args=args):
                stock_save(model, trial)

        def save_parts(folder: Path) -> SavedState:
            state = self._synthetic.save(folder) if self._synthetic else SavedState()
            return {**state, "seconds": self.throughput.seconds, "rows_read": self.data_module.rows_read}

        (self._checkpoints or Checkpoints(self.args)).save(save_with, save_parts, self.state, self.accelerator)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The stock one also loads the other run's schedule, and fails on another optimiser without saying why."""
        self.state.compute_steps(self.args, self.state.max_steps)
        continues = self._checkpoints and self._checkpoints.continues_another_run
        with keeping_schedule(self.optimizer, self.lr_scheduler, self.state) if continues else nullcontext():
            try:
                super()._load_optimizer_and_scheduler(checkpoint)
            except ValueError as error:
                raise UsageError(
                    f"The optimiser in {checkpoint} trained other parameters ({error}). "
                    "Use that run's model settings, and its `optim` and `muon`."
                ) from None

    def _run_epoch(self, *arguments: object, **keywords: object) -> None:
        """Resumed from its last step, the stock loop would take one more before it asks any callback."""
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*arguments, **keywords)

    def _issue_warnings_after_load(self, load_result: _IncompatibleKeys) -> None:
        """The stock one reports tied and sinusoidal weights as missing at every resume, though they are never saved."""
        unsaved = ("embed_tokens.weight", "embed_positions.weight", "lm_head.weight")
        missing = [key for key in load_result.missing_keys if not key.endswith(unsaved)]
        super()._issue_warnings_after_load(load_result._replace(missing_keys=missing))
