"""Defines `ZeroShotTrainer`. Its parts are in `training/`."""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.data_loader import DataLoaderShard
from huggingface_hub import CommitInfo, HfApi
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import (
    DataCollator,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    ProgressCallback,
    Seq2SeqTrainer,
    TrainerCallback,
)
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, has_length

from hf_zeroshot.common.changes import changed, kept, kept_modes
from hf_zeroshot.common.devices import without_cudnn_attention
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.progress import progress_bar, without_library_bars
from hf_zeroshot.data.batches import (
    LANGUAGE_COLUMNS,
    BatchSize,
    KeepingLanguages,
    model_inputs,
)
from hf_zeroshot.losses import objective
from hf_zeroshot.losses.objective import Step, StepSeed
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, Inputs, StepShare
from hf_zeroshot.models.freezing import FrozenRows
from hf_zeroshot.models.saving import complete_saved_model, without_frozen_weights
from hf_zeroshot.training import auto, sharding
from hf_zeroshot.training.batches import DataModule, PlannedLoader, Rows, is_text, tokenised, without_peft
from hf_zeroshot.training.callbacks import LogLines, Progress, Stopwatch
from hf_zeroshot.training.checkpoints import load_weights, refuse_non_finite, without_secrets
from hf_zeroshot.training.muon import MuonWithAdamW
from hf_zeroshot.training.session import SHARING_KEY, Session, inside_wrapper, own_pass, step_of, unwrapped
from hf_zeroshot.training.synthetic_data import snapshot
from hf_zeroshot.training.validation import ComputeMetrics, Validation, generate, make_decodable, on_decodable
from hf_zeroshot.training_args import ZeroShotTrainingArguments

logger = logging.getLogger(__name__)


class ZeroShotTrainer(Seq2SeqTrainer):
    """Trains a translation model like `Seq2SeqTrainer`, and teaches it the directions that its data lacks.

    Args:
        model: A model of a supported family, decoder-only ones too, plain or under PEFT.
            Any other trains on cross-entropy alone.
        args: A `ZeroShotTrainingArguments`. With `method="auto"`, `trainer.args` is a copy with the chosen values.
        data_collator: For tokenised rows. By default, `DataCollatorForSeq2Seq`.
        train_dataset: Either text, a `translation` column of {language: text} that is trained in every direction; or
            tokenised rows, whose languages come from the tags in their ids or else from `src_lang` and `tgt_lang`.
        eval_dataset: In either form. Each row is decoded into its own language.
        processing_class: The tokenizer.
        model_init: As in the stock trainer, like the rest.
        compute_loss_func: Replaces the cross-entropy of real batches. The other terms are added to it.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
        >>> from hf_zeroshot import ZeroShotTrainer, ZeroShotTrainingArguments
        >>> pairs = [{"en": "A dog runs.", "de": "Ein Hund rennt."}, {"en": "A cat sleeps.", "fr": "Un chat dort."}]
        >>> trainer = ZeroShotTrainer(
        ...     AutoModelForSeq2SeqLM.from_pretrained("runs/mine"),
        ...     ZeroShotTrainingArguments("runs/tuned", method="auto", max_steps=2),
        ...     train_dataset=Dataset.from_dict({"translation": pairs}),
        ...     processing_class=AutoTokenizer.from_pretrained("runs/mine"),
        ... )
        >>> trainer.train().global_step
        2
    """

    args: ZeroShotTrainingArguments
    data_collator: DataCollator
    optimizer: Optimizer
    frozen_rows: FrozenRows | None = None  # of the embeddings
    not_retained: Sequence[int] = ()  # the tokens that the teacher of the retained languages may not write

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
        compute_metrics: ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LambdaLR | None] = (None, None),
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        args = args or ZeroShotTrainingArguments(output_dir="trainer_output")
        if not isinstance(args, ZeroShotTrainingArguments):
            raise UsageError("ZeroShotTrainer needs ZeroShotTrainingArguments. Change that class name too.")
        self._data_module: DataModule | None = None
        self._chosen: dict[str, Any] = {}
        self.model_init, is_auto = model_init, args.method == "auto"
        if is_auto and (first := model or (model_init and self.call_model_init())):
            tokenizer = processing_class or getattr(data_collator, "tokenizer", None)
            data = DataModule(train_dataset, first, tokenizer, args, eval_dataset)
            self._chosen = auto.script_choices(args, data, has_optimizer=optimizers[0] is not None)
            auto.adapt_model(data.model, self._chosen)
            args = auto.chosen_arguments(args, self._chosen)
            self._data_module = data.with_arguments(args)
        if args.n_gpu > 1:
            logger.warning("Using one GPU: DataParallel is not supported. Start with `accelerate launch` for all.")
            args = copy.copy(args)
            args._n_gpu = 1
        # The stock trainer turns the cache off for good, which would make the saved model slow to decode.
        with kept(model.config, "use_cache") if model is not None else nullcontext():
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
        taken = inspect.signature(type(self._base_model).forward).parameters
        self._signature_columns = [*taken, "label", "label_ids", *self.label_names, *LANGUAGE_COLUMNS]
        if self.is_fsdp_enabled:
            sharding.refuse_unsupported(self.accelerator)
        if type(self.data_collator) is DataCollatorWithPadding:
            self.data_collator = _default_collator(self.data_collator.tokenizer)

        self.stopwatch, self._progress = Stopwatch({}), Progress()
        compiler = partial(torch.compile, dynamic=True, backend=args.torch_compile_backend)
        self._compiler = cache(compiler) if args.torch_compile else lambda stack: stack
        self._whole_copy: sharding.WholeCopy | None = None
        self._text_of_loader: WeakKeyDictionary[DataLoader, Rows] = WeakKeyDictionary()
        self._session: Session | None = None
        self._take_arguments()

        ours = {ProgressCallback: self._progress, PrinterCallback: LogLines()}
        self.callback_handler.callbacks[:] = [ours.get(type(each), each) for each in self.callback_handler.callbacks]
        if not (is_auto or args.active_settings or self.data_module.is_from_recipe):
            logger.warning('Every zero-shot weight is 0, so this trains on cross-entropy alone. Try method="auto".')

    # Setting up

    @property
    def _base_model(self) -> PreTrainedModel:
        return without_peft(unwrapped(self.model))

    @property
    def data_module(self) -> DataModule:
        """Returns the feeder of the present model and dataset. `model_init` and users replace them."""
        data = self._data_module
        if data is None or data.model is not self._base_model or data.dataset is not self.train_dataset:
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            data = self._data_module = DataModule(
                self.train_dataset, unwrapped(self.model), tokenizer, self.args, self.eval_dataset
            )
        return data

    def _take_arguments(self) -> None:
        self.args.check()
        self.data_module.refuse_impossible_terms()
        objective.users_terms(self.args)
        self._multiplied_weights = self._base_model.num_parameters(exclude_embeddings=True)

    def call_model_init(self, trial: object = None) -> nn.Module:
        model = super().call_model_init(trial)
        auto.adapt_model(without_peft(model), self._chosen)
        return model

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
    def batch_size(self) -> BatchSize:
        return BatchSize(self.args.max_tokens_per_batch, self._train_batch_size)

    def get_train_dataloader(self) -> Iterable[Inputs]:
        self.data_module.warn_of_unwritable()
        if self.train_dataset is not None and not self.data_module.uses_stock_loader:
            columns = self._signature_columns if self.args.remove_unused_columns else None
            collator = KeepingLanguages(self.data_collator, columns)
            return self.data_module.loader(self.batch_size, collator, lambda: self.state.global_step)
        loader = super().get_train_dataloader()
        if isinstance(loader, DataLoaderShard):
            # Each batch is read before it is moved: reading from a GPU would make the host wait.
            loader.device = None
        return loader

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> Iterable[Inputs]:
        if isinstance(dataloader, PlannedLoader | Generator):  # Ours find their own place.
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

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

        Returns:
            The last step, the mean loss and the speeds.

        Raises:
            Diverged: If the loss or a weight is not finite, or the loss is far above that of guessing.
        """
        session = Session(self, resume_from_checkpoint)
        start = session.checkpoints.start
        with changed(self, _session=session), session.running(trial), self._progress.open_bars:
            return super().train(start and str(start), trial, ignore_keys_for_eval)

    def set_initial_training_values(
        self, args: ZeroShotTrainingArguments, dataloader: Iterable[Inputs]
    ) -> tuple[int, ...]:
        """Also begins the session: only now have `model_init` and a hyperparameter search had their say."""
        values = super().set_initial_training_values(args, dataloader)
        self._take_arguments()
        if self._session:
            self._session.begin(dataloader, steps=values[-1])
        if self.is_fsdp_enabled and not sharding.is_sharded(self.model):
            self._whole_copy = sharding.WholeCopy(self._base_model)
            sharding.shard(self.model, self.accelerator.state.fsdp_plugin)
        return values

    def whole_model(self) -> AbstractContextManager[PreTrainedModel]:
        """Lends a model that each process can decode with at its own pace. Every process must call it."""
        return self._whole_copy.on(self.args.device) if self._whole_copy else nullcontext(self._base_model)

    def copy_of_model(self) -> PreTrainedModel:
        """Copies the model as it is now, to be a teacher. Every process must call it."""
        with self.whole_model() as model:
            return copy.deepcopy(model).eval() if self.is_fsdp_enabled else snapshot(model)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Inputs], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor | float | None]:
        micro_batches = [self.data_module.in_own_tokens(dict(inputs)) for inputs in islice(epoch_iterator, num_batches)]
        if not (micro_batches and self._session):
            return micro_batches, None
        micro_batches = self._session.prepare_step(micro_batches)
        return micro_batches, micro_batches[0][BATCH_KEY].share.tokens

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Tensor | None = None) -> Tensor:
        backward = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        if not (self._session and BATCH_KEY in inputs):
            return backward(inputs)
        # A `compute_loss` of the user's own expects one batch at a time.
        is_ours = getattr(self.compute_loss, "__func__", None) is ZeroShotTrainer.compute_loss
        loss = self._session.accumulate(model, inputs, backward, may_share=is_ours and not self.compute_loss_func)
        if self.frozen_rows:
            self.frozen_rows.clear_gradients(self._base_model)
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor | tuple[Tensor, object]:
        """Computes one micro-batch's part of the step's loss: the weighted sum of `objective.terms`.

        In evaluation, which asks for the outputs without a gradient, the loss is the stock cross-entropy.

        Args:
            model: The model, wrapped as the trainer runs it.
            inputs: A batch from the trainer's loader, or from a collator.
            return_outputs: Also run the model's own forward pass, and return its outputs.
            num_items_in_batch: The target tokens of the whole step, for a batch from a collator.

        Returns:
            The loss, or the loss and the outputs.
        """
        if return_outputs and not torch.is_grad_enabled() and BATCH_KEY not in inputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = self.data_module.in_own_tokens(inputs)
        step, *others = self._steps(model, inputs)
        batch = step.batch
        tokens = batch.tokens if num_items_in_batch is None else num_items_in_batch
        share = batch.share or StepShare(0, tokens, batch.rows * tokens / batch.tokens)
        stock_pass = own_pass(model, inputs, batch, step.backbone) if return_outputs else lambda: None

        def passes() -> tuple[Tensor, object]:
            if others:
                objective.share_passes([step, *others])
            parts = []
            for each in (step, *others):
                for term in objective.terms(each, self.args):
                    parts.append(term.weighted(share))
                    if self._session:
                        self._session.record(term, each)
            return sum(parts[1:], parts[0]), stock_pass()

        loss, outputs = inside_wrapper(model, self.accelerator, passes)
        # Processes average their gradients, and these are parts of a sum.
        loss = loss * self.args.world_size if batch.share else loss
        return (loss, outputs) if return_outputs else loss

    def _steps(self, model: nn.Module, inputs: Inputs) -> list[Step]:
        """Returns a `Step` for the micro-batch, and one for each synthetic batch that shares its passes."""
        args, data, synthetic = self.args, self.data_module, self._session and self._session.synthetic
        backbone = backbone_of(data.model, self._compiler, data.family_if_any)
        step = step_of(model, inputs, data, backbone, self.compute_loss_func)
        share = step.batch.share
        step.seed = StepSeed(args.seed, self.state.global_step, share.place if share else 0)
        step.learns_from_h_y = bool(args.cl_weight or args.crossconst_weight)
        if scaler := self.accelerator.scaler:
            step.loss_scale = scaler.scale(torch.ones((), device=args.device) / (share or step).tokens)
        steps = [step, *(replace(step, batch=batch) for batch in inputs.get(SHARING_KEY, ()))]
        sampled_head = self._session.sampled_head(steps) if self._session else None
        for each in steps:
            each.sampled_head = sampled_head
            each.teacher = synthetic.teacher_of(each.batch) if synthetic else None
        return steps

    def floating_point_ops(self, inputs: Inputs) -> int:
        """Gives the stock estimate, without counting the weights anew for each batch."""
        return 6 * inputs["input_ids"].numel() * self._multiplied_weights

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._session:
            logs |= self._session.logs()
        # fp16 skips a step whose gradient overflows, and JSON has no infinity.
        if not math.isfinite(logs.get("grad_norm", 0)):
            del logs["grad_norm"]
        if "train_runtime" in logs and self._session:
            logs |= self._session.speeds(logs["train_runtime"])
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
        metrics = self._scores(validation, metric_key_prefix)
        self.log(metrics)
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _scores(self, validation: Validation, prefix: str, **generation: object) -> dict[str, float]:
        bar = progress_bar("Validating", shown=not self.args.disable_tqdm)
        with self.whole_model() as model, without_cudnn_attention(), bar:
            scores = validation.scores(model, self.accelerator, **generation)
        return {f"{prefix}_{name}": value for name, value in scores.items()}

    def evaluation_loop(
        self, dataloader: DataLoader, description: str, *arguments: object, **keywords: Any
    ) -> EvalLoopOutput:
        """Also makes generated ids decodable, and scores the translations of a text dataset by kind of direction."""
        generates, metrics, data = self.args.predict_with_generate, self.compute_metrics, self.data_module
        pad_id = data.family.pad_id if data.family_if_any else data.model.config.pad_token_id
        metrics = on_decodable(metrics, pad_id) if generates and metrics else metrics
        total = len(dataloader) if has_length(dataloader) else None
        bar = progress_bar("Evaluating", total, "batches", shown=self._progress in self.callback_handler.callbacks)
        with (
            changed(self, compute_metrics=metrics),
            kept_modes(self.model),
            without_cudnn_attention(),
            bar as self._progress.prediction_bar,
        ):
            output = super().evaluation_loop(dataloader, description, *arguments, **keywords)
        if generates:
            make_decodable(output.predictions, pad_id)
        if generates and description == "Evaluation" and dataloader in self._text_of_loader:
            validation = Validation.of_text(self._text_of_loader[dataloader], data)
            scores = self._scores(validation, keywords["metric_key_prefix"], **self._gen_kwargs)
            output.metrics.update(scores | output.metrics)
        return output

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Inputs,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: object,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        stock_step = partial(super().prediction_step, model, ignore_keys=ignore_keys)
        # The stock collator gives rows without labels `labels=None`.
        inputs = self.data_module.in_own_tokens({name: value for name, value in inputs.items() if value is not None})
        stock = backbone_of(self._base_model).completed(model_inputs(inputs))
        if prediction_loss_only or not self.args.predict_with_generate:
            return stock_step(stock, prediction_loss_only)
        loss = stock_step(stock, True)[0] if "labels" in stock else None
        asked = dict(gen_kwargs or getattr(self, "_gen_kwargs", {}))
        return loss, *generate(self._base_model, self.data_module.family_if_any, inputs, asked, stock_step)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        trained = (weight for weight in self.model.parameters() if weight.requires_grad)
        refuse_non_finite(trained, self.state.global_step, self.accelerator if self.is_fsdp_enabled else None)
        with changed(self, args=without_secrets(self.args)), without_library_bars():
            super().save_model(output_dir, _internal_call=True)
        if self.args.should_save:
            complete_saved_model(unwrapped(self.model), output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Checks the repository before training. It is created only when there is a model to upload."""
        from hf_zeroshot.shipping import hub

        private = bool(self.args.hub_private_repo if private is None else private)
        hub.check_access(self._repository, token or self.args.hub_token, private)
        self.hub_model_id = self._repository

    @property
    def _repository(self) -> str:
        return self.args.hub_model_id or Path(self.args.output_dir).resolve().name

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Saves the model and uploads it with a card. Checkpoints and the folder's other files stay here.

        Args:
            commit_message: For the Hub's history.
            blocking: False returns at once, and uploads in the background.
            token: By default, `hub_token` or the one that you logged in with.
            revision: The branch to commit to. By default, `hub_revision` or `main`.
            private: By default, `hub_private_repo`. True refuses a repository that exists and is public.
            **kwargs: The card's fields, as `create_model_card` takes them, such as `license`.

        Returns:
            The commit or its `Future`, and None in every process but the main one.
        """
        from hf_zeroshot.shipping import hub

        args = self.args
        self.callback_handler.on_push_begin(args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        private = bool(args.hub_private_repo if private is None else private)
        where = args.output_dir, self._repository, private, token or args.hub_token, revision or args.hub_revision
        push = partial(hub.push, *where, commit_message, **kwargs)
        return push() if blocking else HfApi().run_as_future(push)

    # The private methods of `Trainer` that have no public way round.

    def _get_dataloader(self, dataset: Rows, *arguments: object, **keywords: object) -> DataLoader:
        """Tokenises text for the stock loader, and carries each row's languages around the user's collator."""
        has_text, is_training = is_text(dataset), bool(keywords.get("is_training"))
        rows = tokenised(dataset, self.data_module.family, is_training) if has_text else dataset
        with changed(self, data_collator=KeepingLanguages(self.data_collator, None)):
            loader = super()._get_dataloader(rows, *arguments, **keywords)
        if has_text:
            self._text_of_loader[loader] = dataset
        return loader

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        """Writes a checkpoint whole or not at all. The stock method writes in place, so a kill leaves half of one."""
        saving = self._session.saving() if self._session else nullcontext(self.args)
        # Only a recipe's frozen weights are sure to be those of the model that it names. A script may change them.
        thinning = without_frozen_weights(self._base_model) if self.data_module.is_from_recipe else nullcontext()
        with saving as args, changed(self, args=args), thinning:
            super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Loads every weight or raises. The stock method skips those that saving renamed, with at most a warning."""
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            load_weights(unwrapped(self.model), [Path(resume_from_checkpoint)])

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Loads the optimiser's state, and keeps this run's schedule, where the stock method takes the checkpoint's."""
        self.state.compute_steps(self.args, self.state.max_steps)
        session = self._session
        with session.checkpoints.loading(self.optimizer, self.lr_scheduler, self.state) if session else nullcontext():
            super()._load_optimizer_and_scheduler(checkpoint)

    def _run_epoch(self, *arguments: object, **keywords: object) -> None:
        """Stops a run that is resumed from its last step. The stock loop would take one more."""
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*arguments, **keywords)


def _default_collator(tokenizer: PreTrainedTokenizerBase) -> DataCollatorForSeq2Seq:
    """Returns the stock collator, with a copy of the tokenizer if that needs a padding token."""
    if tokenizer.pad_token is None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token = tokenizer.eos_token
    return DataCollatorForSeq2Seq(tokenizer)
