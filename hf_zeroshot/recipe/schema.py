"""Declares every key of a recipe, with its type and default, and says which of them decide the weights."""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from hf_zeroshot.common.directions import Direction
from hf_zeroshot.common.errors import UsageError, did_you_mean
from hf_zeroshot.common.languages import CODE_SHAPE, tidy_code

FORMAT = 3
SECTIONS = ("model", "data", "decoding", "evaluation", "training")
SPLITS = ("train", "validation", "test", "monolingual")
SCORED_SPLITS = ("validation", "test")
NEW_VOCAB_SIZE = 32000


def _checked_code(code: str) -> str:
    if not CODE_SHAPE.fullmatch(tidy_code(code)):
        raise ValueError(f"'{code}' is not a language code. Write one like de, quy or zho_Hans.")
    return tidy_code(code)


def _checked_direction(direction: Direction) -> Direction:
    if direction[0] == direction[1]:
        raise ValueError("a direction needs two different languages.")
    return direction


def _checked_slice(text: str) -> str:
    if not re.fullmatch(r"(-?\d+)?:(-?\d+)?(:([1-9]\d*)?)?", text.replace(" ", "")):
        raise ValueError(f'\'{text}\' is not a forward slice. Write one like "0::3" or ":1000".')
    return text.replace(" ", "")


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name):
        raise ValueError(f"{name!r} can't be a folder's name. Use up to 100 letters, digits, spaces and . + - _")
    return name


def _unquoted_number(value: object) -> object:
    if isinstance(value, str):
        for number in (int, float):
            with suppress(ValueError):
                return number(value)
    return value


AnyCase = BeforeValidator(lambda choice: choice.strip().lower() if isinstance(choice, str) else choice)
FalseIsOff = BeforeValidator(lambda limit: None if limit is False else limit)
Hyphenated = BeforeValidator(lambda direction: direction.split("-") if isinstance(direction, str) else direction)
Code = Annotated[str, AfterValidator(_checked_code)]
Pair = Annotated[tuple[Code, Code], Hyphenated, AfterValidator(_checked_direction)]
RowsOrFraction = NonNegativeInt | Annotated[float, Field(gt=0, lt=0.5)]


class Section(BaseModel):
    """A mapping in a recipe. An unknown key is refused, with the nearest known one."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, keys: object) -> object:
        if keys is None:
            return {}
        for key in keys if isinstance(keys, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'.{did_you_mean(str(key), cls.model_fields, cutoff=0)}")
        return keys


class NewLanguage(Section):
    """A language to add to a checkpoint, whose tag starts as a copy of that of `like`."""

    like: Code | None = None


class Lora(Section):
    """`model.lora`: the adapter that is trained in place of the checkpoint's weights."""

    r: PositiveInt = 16
    alpha: PositiveInt = 32
    dropout: float = Field(default=0.0, ge=0, lt=1)
    target_modules: list[str] | str = "all-linear"


class Model(Section):
    """`model`: the checkpoint to start from, or the shape of a new model.

    With a pretrained encoder, `vocab_size` and `config` describe its new decoder.
    """

    name_or_path: str | None = None
    architecture: Annotated[Literal["marian", "mbart"], AnyCase] = "marian"
    vocab_size: PositiveInt | None = None  # never None for a new model
    config: dict[str, Annotated[Any, AfterValidator(_unquoted_number)]] = {}
    encoder_tag: Annotated[Literal["source", "target"], AnyCase] = "source"
    languages: dict[Code, str] = {}
    new_languages: dict[Code, NewLanguage] = {}
    prompt: str | None = None
    lora: Lora | None = None
    encoder_layers: PositiveInt | None = None
    freeze_encoder: StrictBool | NonNegativeInt | None = None  # a number is that many of the lowest layers
    freeze_embeddings: bool = False
    trim_vocabulary: bool = False

    @model_validator(mode="after")
    def _check_and_size_the_vocabulary(self) -> Self:
        adapting = ("new_languages", "lora", "trim_vocabulary", "encoder_layers", "freeze_encoder")
        if self.name_or_path is None and (stated := [key for key in adapting if getattr(self, key)]):
            raise ValueError(
                f"{stated[0]} is for a pretrained checkpoint or encoder. Set name_or_path, or remove it. "
                "A new model is shaped by vocab_size and config."
            )
        if self.name_or_path is not None and self.encoder_tag == "target":
            raise ValueError("encoder_tag is for new models: a checkpoint keeps its own tags. Remove it.")
        if self.name_or_path is None and self.vocab_size is None:
            self.vocab_size = NEW_VOCAB_SIZE
            # It is a default, so `method: auto` may still choose it.
            self.model_fields_set.discard("vocab_size")
        return self


class Holdout(Section):
    """How many of an entry's rows to set aside. Entries with the same `by` set aside the same sentences of it.

    Each is a number of rows, or a fraction, which takes the same rows whatever is added.
    """

    validation: RowsOrFraction = 0
    test: RowsOrFraction = 0
    by: Code | None = None


class Entry(Section):
    """One corpus, such as `Entry(files={"en": "train.en", "de": "train.de"})` or `Entry(table="de.po")`."""

    files: dict[Code, str] | None = None
    table: str | None = None
    dataset: str | None = None
    columns: dict[Code, str] | None = None
    sheet: str | None = None
    config: str | None = None
    configs: dict[Code, str] | None = None
    split: str | None = None
    revision: str | None = None
    lines: Annotated[str, AfterValidator(_checked_slice)] | None = None
    directions: list[Pair] | None = None
    weight: PositiveFloat = 1.0
    holdout: Holdout | None = None
    verify: bool = True
    name: Annotated[str, AfterValidator(_checked_name)] | None = None

    @model_validator(mode="after")
    def _refuse_mixed_kinds(self) -> Self:
        kinds = [kind for kind in ("files", "table", "dataset") if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError("an entry needs exactly one of files, table and dataset.")
        owners = {
            "columns": ["table", "dataset"],
            "sheet": ["table"],
            "config": ["dataset"],
            "configs": ["dataset"],
            "split": ["table", "dataset"],
            "revision": ["dataset"],
        }
        for key, allowed in owners.items():
            if getattr(self, key) is not None and kinds[0] not in allowed:
                raise ValueError(f"{key} goes with {' or '.join(allowed)}, not with {kinds[0]}. Remove it.")
        return self

    @property
    def file_names(self) -> list[str]:
        """Lists what `files` or `table` names."""
        return [self.table] if self.table else list((self.files or {}).values())

    @property
    def line_slice(self) -> slice:
        """Parses `lines`."""
        return slice(*(int(bound) if bound else None for bound in (self.lines or ":").split(":")))


Entries = Annotated[list[Entry], BeforeValidator(lambda entries: [] if entries is None else entries)]


class Filters(Section):
    """`data.filters`: which training pairs are dropped."""

    repair: bool = True
    wrappers: bool = True
    damaged: bool = True
    empty: bool = True
    max_tokens: Annotated[PositiveInt | None, FalseIsOff] = 256
    max_length_ratio: Annotated[Annotated[float, Field(ge=1)] | None, FalseIsOff] = 3.0
    untranslated: bool = True
    duplicates: bool = True
    held_out: bool = True
    wrong_language: bool | None = None


class Data(Section):
    """`data`: the entries of each split, and how they are cleaned and drawn."""

    root: str = "."
    train: Entries = []
    validation: Entries = []
    test: Entries = []
    monolingual: Entries = []
    zero_shot_directions: list[Pair] | None = None
    join_on: Code | None = None
    retain: list[Code] = []
    filters: Filters = Filters()
    temperature: PositiveFloat = 1.0
    streaming: bool = False
    workers: PositiveInt | None = None
    stable_splits: bool = True  # false keeps the held-out and scored rows of a recipe from before format 3

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if any(entry.holdout for entry in self.validation + self.test + self.monolingual):
            raise ValueError("holdout sets training pairs aside. Move that entry under train.")
        if self.streaming and any(entry.holdout for entry in self.train):
            raise ValueError("holdout needs a first pass, which streaming skips. List validation and test files.")
        if self.streaming and self.join_on:
            raise ValueError("join_on needs a first pass, which streaming skips. Remove one of the two.")
        return self

    @property
    def entries(self) -> list[Entry]:
        """Lists the entries of every split."""
        return [entry for split in SPLITS for entry in getattr(self, split)]

    @property
    def has_validation(self) -> bool:
        """Tells whether validation data is listed or set aside."""
        return bool(self.validation) or any(entry.holdout and entry.holdout.validation for entry in self.train)


class Decoding(Section):
    """`decoding`: the search that scores the model, and that is saved with it."""

    beams: PositiveInt | None = None
    length_penalty: float | None = None
    language_contrast: Annotated[float, Field(ge=0, lt=0.5)] | None = None

    def resolved(self, saved: object = None) -> "Decoding":
        """Fills each open setting from `saved`, a model's generation config, or else with the usual value."""

        def first(stated: Any, name: str, ours: float) -> Any:
            return next(value for value in (stated, getattr(saved, name, None), ours) if value is not None)

        return Decoding(
            beams=first(self.beams, "num_beams", 5),
            length_penalty=first(self.length_penalty, "length_penalty", 0.6 if saved is None else 1.0),
            language_contrast=first(self.language_contrast, "language_contrast", 0.0),
        )


class Evaluation(Section):
    """`evaluation`: what is scored, and on how much."""

    baseline: bool = False
    extra_metrics: dict[str, str] = {}
    max_sentences: PositiveInt | None = None
    validation_sentences: PositiveInt = 200
    representation_sentences: NonNegativeInt = 200


class Recipe(Section):
    """A whole recipe. `training` holds the arguments of `ZeroShotTrainingArguments`."""

    format: PositiveInt | None = None  # None where the recipe is hand-written and names none
    name: str = "recipe"
    model: Model = Model()
    data: Data = Data()
    decoding: Decoding = Decoding()
    evaluation: Evaluation = Evaluation()
    training: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _score_what_is_trained(cls, keys: object) -> object:
        """Repeats under `data` the two lists that `training` also takes, since scoring reads them there."""
        if not isinstance(keys, dict):
            return keys
        data, training = keys.get("data") or {}, keys.get("training")
        if not (isinstance(data, dict) and isinstance(training, dict)):
            return keys
        if isinstance(training.get("retain"), list):
            data = data | {"retain": training["retain"]}
        if isinstance(training.get("zero_shot_directions"), list) and data.get("zero_shot_directions") is None:
            data = data | {"zero_shot_directions": training["zero_shot_directions"]}
        return keys | {"data": data}


_GENERATION = "Validation always translates, with the recipe's `decoding`."
_VALIDATION = "A recipe validates with its own loop, which sizes its batches by itself."
_BATCHES = "A recipe makes its own batches, of sentences of similar length."
KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "`train` always trains, and scores what data there is."),
    **dict.fromkeys(("predict_with_generate", "generation_max_length", "generation_num_beams"), _GENERATION),
    **dict.fromkeys(("per_device_eval_batch_size", "eval_accumulation_steps", "eval_do_concat_batches"), _VALIDATION),
    **dict.fromkeys(("eval_use_gather_object", "batch_eval_metrics", "include_for_metrics"), _VALIDATION),
    **dict.fromkeys(("prediction_loss_only", "bf16_full_eval", "fp16_full_eval"), _VALIDATION),
    **dict.fromkeys(("sortish_sampler", "train_sampling_strategy", "length_column_name", "label_names"), _BATCHES),
    **dict.fromkeys(("remove_unused_columns", "ignore_data_skip", "dataloader_drop_last"), _BATCHES),
    **dict.fromkeys(("dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers"), _BATCHES),
    **dict.fromkeys(("dataloader_prefetch_factor", "dataloader_multiprocessing_context"), _BATCHES),
    "dataloader_in_order": _BATCHES,
    **dict.fromkeys(("hub_strategy", "hub_always_push"), "Only the finished model is uploaded."),
    "average_tokens_across_devices": "The loss is always divided by the tokens of all processes.",
    "logging_nan_inf_filter": "A loss that is not finite always stops the run.",
    "verify_data": "To train on a corpus whatever it looks like, give its entry `verify: false`.",
    "use_cache": "Training never uses the cache, and decoding always does.",
}


_PLAIN_TYPES = {
    "int": int,
    "float": float,
    "bool": bool,
    "str": str,
    "dict | str": dict | str,
    "dict[str, Any]": dict[str, Any],
    "dict[str, str]": dict[str, str],
    "list[str]": list[str],
    "list[list[str]]": list[list[str]],
}


@cache
def training_types() -> dict[str, Any]:
    """Reads the `training` keys and their types from the source of the dataclasses, since importing takes seconds."""
    transformers = Path(str(getattr(find_spec("transformers"), "origin", ""))).parent
    sources = [transformers / name for name in ("trainer_utils.py", "training_args.py", "training_args_seq2seq.py")]
    sources.append(Path(__file__).parent.parent / "training_args.py")
    classes = [node for path in sources for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef)]
    known: dict[str, Any] = dict(_PLAIN_TYPES)
    types = {}
    for node in classes:
        if "ExplicitEnum" in map(ast.unparse, node.bases):
            values = tuple(ast.literal_eval(line.value) for line in node.body if isinstance(line, ast.Assign))
            known[f"{node.name} | str"] = Literal[values]
        for line in node.body:
            if node.name.endswith("TrainingArguments") and isinstance(line, ast.AnnAssign):
                types[ast.unparse(line.target)] = known.get(ast.unparse(line.annotation).removesuffix(" | None"), Any)
    # Transformers takes more forms than it declares for this one.
    return types | {"fsdp": Any}


def training_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the `training` section with its keys, types and ranges checked. Null stands for the default."""
    types = training_types()
    settings: dict[str, Any] = {}
    for key, value in recipe.training.items():
        if key not in types:
            raise UsageError(f"training: unknown key '{key}'.{did_you_mean(key, types, cutoff=0)}")
        # Resuming from the run's own last checkpoint is what `train` does anyway.
        if value is None or (key == "resume_from_checkpoint" and str(value).lower() in ("true", "false")):
            continue
        if key in KEYS_WITHOUT_EFFECT:
            raise UsageError(f"training.{key} has no effect in a recipe. {KEYS_WITHOUT_EFFECT[key]} Remove it.")
        settings[key] = str(value).strip().lower() if key in TRAINING_CHOICES else _typed(key, value, types[key])
    try:
        refuse_bad_values(settings)
    except UsageError as error:
        raise UsageError(f"training.{error}") from None
    return settings


def refuse_unfit_data(recipe: Recipe) -> None:
    """Refuses to train with settings that the data does not allow. Such a recipe can still be inspected and scored."""
    settings = training_settings(recipe)
    if recipe.data.streaming and settings.get("max_steps", -1) < 1:
        raise UsageError("A stream has no epochs. Set training.max_steps.")
    validates = settings.get("load_best_model_at_end") or settings.get("eval_strategy", "no") != "no"
    if validates and not recipe.data.has_validation:
        raise UsageError("Validating during training needs data. List it in data.validation, or use holdout.")


def _typed(key: str, value: object, kind: Any) -> object:
    if isinstance(value, bool) and kind in (int, float):
        raise UsageError(f"training.{key} is {str(value).lower()}. It must be a number.")
    # Several floats mean steps when whole and a fraction of the run when not, so a whole number stays one.
    if type(value) is kind or (type(value) is int and kind is float):
        return value
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise UsageError(f"training.{key} is {value!r}. {error.errors()[0]['msg']}.") from None


# Every number that these do not name must be 0 or more.
_MAY_BE_NEGATIVE = ("local_rank", "max_grad_norm")
_ABOVE_ZERO = ("synthetic_reuse", "agreement_fraction")
_AT_LEAST_ONE = re.compile(
    r"per_device_\w+_batch_size|\w+_accumulation_steps|max_steps|max_tokens_per_batch|average_checkpoints"
    r"|generation_(max_length|num_beams)|synthetic_(refresh_steps|beams)|ddp_(timeout|bucket_cap_mb)"
    r"|dataloader_prefetch_factor|torch_empty_cache_steps"
)
_AT_MOST_ONE = ("agreement_fraction", "back_translation_teacher_share", "distillation_teacher_share")
_BELOW = {"adam_beta1": 1, "adam_beta2": 1, "label_smoothing_factor": 1, "seed": 2**32, "data_seed": 2**32}
TRAINING_CHOICES = {
    "method": ("auto",),
    "log_level": ("passive", "detail", "debug", "info", "warning", "error", "critical"),
    "ot_solver": ("relaxed", "exact", "sinkhorn"),
    "back_translation_from": ("pivot", "target", "monolingual"),
}


def refuse_bad_values(settings: Mapping[str, Any]) -> None:
    """Refuses training settings, of a recipe or a script, that can't train. Each message starts with a key."""
    for name, value in settings.items():
        if isinstance(value, int | float) and not isinstance(value, bool) and (rule := _broken_rule(name, value)):
            raise UsageError(f"{name} is {value}. It must be {rule}.")
        if name in TRAINING_CHOICES and value is not None and str(value).strip().lower() not in TRAINING_CHOICES[name]:
            raise UsageError(f"{name} is '{value}'. Choose one of: {', '.join(TRAINING_CHOICES[name])}.")
    for name, term in (settings.get("extra_losses") or {}).items():
        well_formed = isinstance(term, dict) and term.keys() == {"function", "weight"}
        if not well_formed or not isinstance(term["weight"], int | float) or not math.isfinite(term["weight"]):
            raise UsageError(f"extra_losses.{name} must be like {{function: 'pkg.mod:fn', weight: 0.1}}.")
    if settings.get("num_train_epochs") == 0 and (settings.get("max_steps") or -1) < 1:
        raise UsageError("num_train_epochs is 0. Raise it, or set max_steps.")
    makes_pairs = any(map(settings.get, ("distillation_ratio", "back_translation_ratio", "method")))
    if settings.get("teacher") and not makes_pairs:
        raise UsageError("teacher writes synthetic pairs, and none are asked for. Set distillation_ratio, say to 1.")
    if averaged := settings.get("average_checkpoints"):
        if settings.get("load_best_model_at_end"):
            raise UsageError("average_checkpoints and load_best_model_at_end each choose the final weights. Keep one.")
        if averaged > (settings.get("save_total_limit") or math.inf) or settings.get("save_strategy") == "no":
            raise UsageError("average_checkpoints needs that many checkpoints. Save them, and raise save_total_limit.")


def _broken_rule(name: str, value: float) -> str | None:
    if not math.isfinite(value):
        return "a finite number"
    if name in _MAY_BE_NEGATIVE or (name, value) == ("max_steps", -1):
        return None
    rules = {
        "at least 1": value >= 1 or not _AT_LEAST_ONE.fullmatch(name),
        "above 0": value > 0 or name not in _ABOVE_ZERO,
        "0 or more": value >= 0,
        "at most 1": value <= 1 or name not in _AT_MOST_ONE,
        f"below {_BELOW.get(name, 2**63):,}": value < _BELOW.get(name, 2**63),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


_LEAVE_WEIGHTS_ALONE = re.compile(
    r"(name|format|data\.workers|data\.\w+\.\d+\.verify)$|evaluation\.(?!validation_sentences)"
    r"|training\.(output_dir|run_name|project|resume_|hub_|push_to_hub|log|report_to|trackio_|disable_tqdm|ddp_timeout)"
)
# These leave the weights alone too, unless the run averages its checkpoints or ends with the best of them.
_SAVING_AND_VALIDATING = re.compile(r"training\.(save_|eval_)|decoding\.|evaluation\.validation_sentences")


def weight_settings(recipe: Recipe) -> dict[str, object]:
    """Returns each setting that can change the trained weights, by its dotted key, such as `data.train.0.weight`.

    A setting that is null is left out, since null stands for the default.
    """
    picks_checkpoints = recipe.training.get("average_checkpoints") or recipe.training.get("load_best_model_at_end")
    return {
        key: value
        for key, value in _flat(recipe.model_dump(mode="json"))
        if value is not None
        and not _LEAVE_WEIGHTS_ALONE.match(key)
        and (picks_checkpoints or not _SAVING_AND_VALIDATING.match(key))
    }


def _flat(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value
