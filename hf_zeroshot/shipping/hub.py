"""Writes the model card, and uploads a model with it to the Hub."""

import json
import logging
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import (
    CommitInfo,
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    EvalResult,
    HfApi,
    ModelCard,
    ModelCardData,
    get_token,
)
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from jinja2 import Environment, PackageLoader
from yaml import YAMLError

from hf_zeroshot.common.directions import Direction, languages_of, untrained_directions
from hf_zeroshot.common.errors import RunError, UsageError, did_you_mean
from hf_zeroshot.common.languages import base_language
from hf_zeroshot.common.stored import (
    CARD,
    EXPORT_FILES,
    MODEL_FILES,
    PICKLED_WEIGHT_FILES,
    RECIPE_FILE,
    model_files,
    run_files,
)
from hf_zeroshot.evaluation.comparison import markdown_table, markdown_text
from hf_zeroshot.evaluation.records import KIND_NAMES, Results
from hf_zeroshot.evaluation.results import ON_TARGET, metrics_in
from hf_zeroshot.evaluation.results_file import RESULTS_FILE, read_results, stored_recipe
from hf_zeroshot.evaluation.verdict import findings, means_table, opening
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.family import Family, has_pretrained_encoder
from hf_zeroshot.models.folders import Adapter, is_ctranslate2, is_hub_id, local_folder
from hf_zeroshot.models.loading import load_config, load_tokenizer
from hf_zeroshot.models.metadata import LICENSE_KEYS
from hf_zeroshot.models.saving import FROZEN_ORIGIN
from hf_zeroshot.recipe.files import dump_recipe
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.text.address import FORMALITIES, with_mark

logger = logging.getLogger(__name__)

# The training keys that start like these say where a run was kept or watched, and not how it trained.
_LOCAL_SETTINGS = (
    *("output_dir", "continue_from", "resume_", "run_name", "logging_dir"),
    *("hub_", "push_to_hub", "project", "trackio_", "report_to"),
)
# These recipe keys hold a Hub id or a local folder.
_HUB_IDS = ("name_or_path", "teacher", "dataset")


def public_files(folder: Path) -> dict[str, Path | bytes]:
    """Lists what an upload holds besides the card: the model, its tokenizer, and our own results and recipe."""
    # Outside a pipeline export, a script that is named like its modules is the user's.
    has_code = (folder / "zeroshot_pipeline.py").is_file()
    files: dict[str, Path | bytes] = {
        path.name: path for path in model_files(folder) if has_code or path.suffix != ".py"
    }
    for name in [name for name in files if name.endswith("config.json")]:
        files[name] = json.dumps(_without_path_settings(json.loads((folder / name).read_bytes())), indent=2).encode()
    if has_local_base(folder):
        logger.warning(
            "warning: this adapter's base model is a local folder, which is neither uploaded nor named. "
            "Others can use the adapter only if they have that model."
        )
    if stored_results(folder):
        files[RESULTS_FILE] = folder / RESULTS_FILE
    if recipe := stored_recipe(folder):
        files[RECIPE_FILE] = _public_recipe(recipe).encode()
    return files


def stored_results(folder: Path) -> Results | None:
    """Reads the folder's results.json, if it is ours. A script may keep anything under that name, even its text."""
    try:
        return read_results(folder)
    except UsageError:
        return None


def has_local_base(folder: Path) -> bool:
    """Says whether the folder holds a PEFT adapter whose base model has no Hub id."""
    adapter = Adapter.find(folder)
    return adapter is not None and not is_hub_id(adapter.base)


def _without_path_settings(settings: object) -> object:
    """Takes the names of folders and of files within them out of a config, at any depth."""
    if not isinstance(settings, dict):
        return settings
    public = {}
    for key, value in settings.items():
        if key == "base_model_name_or_path":
            public[key] = value if is_hub_id(value or ".") else None
        elif not _is_path_setting(key, value):
            public[key] = _without_path_settings(value)
    return public


def _is_path_setting(key: str, value: object) -> bool:
    names_a_file = isinstance(value, str) and key.endswith(("_file", "_spm", "_dir", "vocab"))
    return key.endswith("name_or_path") or (names_a_file and PureWindowsPath(str(value)).name != value)


def _public_recipe(recipe: Recipe) -> str:
    keys: Any = _without_places(recipe.model_dump(mode="json", exclude_unset=True))
    keys["training"] = {k: v for k, v in keys.get("training", {}).items() if not k.startswith(_LOCAL_SETTINGS)}
    data = keys.setdefault("data", {})
    if "://" not in data.get("root", ""):
        data["root"] = "."
    return dump_recipe(Recipe.model_validate(keys))


def _without_places(value: object, key: str = "") -> object:
    """Cuts each path to its last part, since folders are often named after people or clients."""
    if isinstance(value, dict):
        return {name: _without_places(item, "table" if key == "files" else name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_places(item, key) for item in value]
    if not isinstance(value, str) or key == "prompt":
        return value
    if "::" in value and "://" in value:
        return "::".join(str(_without_places(part, key)) for part in value.split("::"))
    if "://" in value and not value.startswith("file:"):
        # A password or a signed query is as secret as a token.
        address = urlsplit(value)
        return address._replace(netloc=address.netloc.rpartition("@")[2], query="", fragment="").geturl()
    is_path = PureWindowsPath(value).root or value.startswith(("~", "./", "../", ".\\", "..\\", "file:"))
    if is_path or key == "table" or (key in _HUB_IDS and not is_hub_id(value)):
        return PureWindowsPath(value).name
    return value


EXAMPLE_TEXT = "Your sentence here."
_NAME_IN_CODE = re.compile(r'(from_pretrained\(|Translator\(|model=)"([^"\n]+)"')
# PEFT writes its blank form beside every adapter that it saves.
_BLANK_FORM = "# Model Card for Model ID"

# The arguments of `Trainer.create_model_card`, and their keys in the card's metadata.
_CARD_KEYS = {
    "language": "language",
    "license": "license",
    "tags": "tags",
    "tasks": "tags",
    "model_name": "model_name",
    "finetuned_from": "base_model",
    "dataset_tags": "datasets",
    "dataset": "dataset_names",
    "dataset_args": "dataset_args",
}
_METHOD_NAMES = {"ot": "optimal transport (OT)", "agreement": "agreement-based training (AT)"}
_METHOD_NAMES |= {"sra": "SRA", "cl": "a contrastive loss", "crossconst": "CrossConST", "formality": "formality marks"}

Names = str | list[str] | None


def _with_fields(data: Mapping[str, Any], given: Mapping[str, Names]) -> dict[str, Any]:
    """Returns a card's metadata with a caller's fields. Tags and tasks are added to its tags, and the rest replace."""
    data = dict(data)
    if given.get("license") not in (None, data.get("license")):
        data = {key: value for key, value in data.items() if key not in LICENSE_KEYS}
    for argument, key in _CARD_KEYS.items():
        if (value := given.get(argument)) and key == "tags":
            data[key] = list(dict.fromkeys([*_as_list(data.get(key)), *_as_list(value)]))
        elif value:
            data[key] = _as_list(value) if key.startswith("dataset") else value
    return data


def _as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def card_to_upload(folder: Path, repository: str, given: Mapping[str, Names]) -> str:
    """Gives the user's own README.md, fitted to the repository, or else a new card."""
    ours, text = model_card(folder, repository, given), _users_card(folder)
    if text is None:
        return ours
    try:
        card = ModelCard(_renamed(text, repository), ignore_metadata_errors=True)
    except (ValueError, YAMLError) as error:
        raise UsageError(f"The metadata at the top of {folder / CARD} is not valid. Correct it. ({error})") from None
    data = card.data.to_dict()
    # PEFT writes its base model's path into any README.md that it finds.
    data["base_model"] = [name for name in _as_list(data.get("base_model")) if is_hub_id(name)]
    data["tags"] = [tag for tag in _as_list(data.get("tags")) if not tag.startswith("base_model:")]
    missing = [] if data.get("license") else list(LICENSE_KEYS)
    if not data["base_model"]:
        missing.append("base_model")
    inherited = {key: ModelCard(ours).data.get(key) for key in missing}
    card.data = ModelCardData(**{key: value for key, value in _with_fields(data | inherited, given).items() if value})
    return card.content


def _users_card(folder: Path) -> str | None:
    """Reads the folder's README.md, unless it is just as we or PEFT wrote it."""
    path = folder / CARD
    if not path.is_file() or run_files(folder).matches(CARD):
        return None
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return None if _BLANK_FORM in text else text


def _renamed(card: str, repository: str) -> str:
    """Puts the repository's name in our title and examples. They name the run's folder, which is not on the Hub."""
    names = Counter(name for _, name in _NAME_IN_CODE.findall(card))
    if not names or "hf_zeroshot" not in card:
        return card
    old = names.most_common(1)[0][0]
    card = _NAME_IN_CODE.sub(lambda call: f'{call[1]}"{repository}"' if call[2] == old else call[0], card)
    card = card.replace(f"\n- name: {old.rpartition('/')[2]}\n", f"\n- name: {repository.rpartition('/')[2]}\n", 1)
    return card.replace(f"\n# {old}\n", f"\n# {repository}\n", 1)


def model_card(folder: Path, name: str, given: Mapping[str, Names] | None = None) -> str:
    """Writes the README.md of the model in `folder`, whose examples open it as `name`."""
    config = load_config(folder)
    family = detect_family(config, load_tokenizer(folder, config))
    metadata, results = family.metadata, stored_results(folder)
    trained = metadata.directions
    zero_shot = [direction for direction in untrained_directions(trained) if family.languages.can_write(direction[1])]
    languages = [*languages_of(trained), *metadata.monolingual, *metadata.reads]
    # The example is zero-shot if it can be, but never into a language that the model was not taught to write.
    written = {target for _, target in trained}
    usable = [each for each in (*zero_shot, *trained) if each[1] in written and each not in metadata.unusable]
    is_export, is_adapter = is_ctranslate2(folder), Adapter.find(folder) is not None
    ours = {
        "language": sorted({base_language(code) for code in languages}) or None,
        **{key: getattr(metadata, key) for key in LICENSE_KEYS},
        "base_model": metadata.base_model,
        "library_name": "ctranslate2" if is_export else "peft" if is_adapter else "transformers",
        "pipeline_tag": "translation",
        "tags": ["translation", "zero-shot-translation", "hf-zeroshot"],
        "model_name": name.rpartition("/")[2],
        "eval_results": _eval_results(results) if results else None,
    }
    formality = metadata.formality
    marked = [direction for direction in trained if base_language(direction[0]) == "en" and direction[1] in formality]
    environment = Environment(
        loader=PackageLoader("hf_zeroshot.shipping", "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["text"] = markdown_text
    return environment.get_template("card.md.jinja").render(
        front_matter=ModelCardData(**_with_fields(ours, given or {})).to_yaml(),
        name=name,
        quoted_name=json.dumps(name, ensure_ascii=False),
        trained=[direction for direction in trained if direction not in metadata.joined],
        zero_shot=zero_shot,
        metadata=metadata,
        has_encoder=has_pretrained_encoder(config),
        methods=[_METHOD_NAMES.get(method, method.replace("_", "-")) for method in metadata.methods],
        marks={code: [with_mark("", form, code) for form in FORMALITIES] for code in formality},
        example=_example(family, [*usable, *trained], EXAMPLE_TEXT),
        formal_example=_example(family, marked, with_mark(EXAMPLE_TEXT, "formal", marked[0][1])) if marked else None,
        auto_class=family.auto_class,
        is_export=is_export,
        is_adapter=is_adapter,
        has_local_base=has_local_base(folder),
        results=results,
        opening=opening(results.verdict) if results else "",
        findings=findings(results.verdict) if results else [],
        means=markdown_table(means_table(results, "directions")) if results else "",
    )


def _example(family: Family, directions: list[Direction], text: str) -> dict[str, str] | None:
    """Describes the stock call for the first of the directions, if there is any."""
    if not directions:
        return None
    source, target = directions[0]
    return {"source": source, "target": target, "text": text, **family.template.stock_call(source, target)}


def _eval_results(results: Results) -> list[EvalResult] | None:
    metrics = [*metrics_in(results.directions), ON_TARGET]
    return [
        EvalResult(
            task_type="translation",
            dataset_type=row.test_set,
            dataset_name=f"{row.test_set} {row.source}-{row.target} ({KIND_NAMES[row.kind]})",
            dataset_config=f"{row.source}-{row.target}",
            dataset_split=results.split,
            metric_type=metric.name,
            metric_name=metric.label,
            metric_value=round(score, metric.digits + 1),
        )
        for row in results.directions
        for metric in metrics
        if row.kind != "pivot" and (score := row.score(metric.name)) is not None
    ] or None


# Left from an earlier upload, these would be loaded in place of the new model, or would describe the old one.
_OUR_FILES = (*MODEL_FILES, *EXPORT_FILES, *PICKLED_WEIGHT_FILES, RESULTS_FILE, RECIPE_FILE)


def check_access(repository: str, token: str | None, private: bool = False) -> None:
    """Refuses, before any long work, a bad name, a missing token, and a public repository where privacy is asked."""
    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise UsageError(f"'{repository}' is not a Hub repository's name. Write one like my-name/my-model.") from None
    if not (token or get_token()):
        raise UsageError("Uploading needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
    is_public = False
    if private and "/" in repository:
        # The repository may not exist yet, or the Hub may be out of reach. `push` asks again before it sends a file.
        with suppress(Exception):
            is_public = not HfApi(token=token).model_info(repository).private
    if is_public:
        raise _public_error(repository)


def _public_error(repository: str) -> UsageError:
    return UsageError(
        f"You asked for a private upload, but {repository} exists and is public, so nothing was uploaded. "
        "Make it private in its settings on the Hub, or choose another name."
    )


def push(
    model: str | Path,
    repository: str,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
    message: str | None = None,
    **card: Names,
) -> CommitInfo:
    """Uploads a model with its tokenizer, recipe, results and card in one commit, and says who can see it.

    Everything is prepared before the repository is created. The commit also deletes the model's files that an earlier
    upload left and that this one lacks.

    Args:
        model: A model's or an adapter's folder, or a Hub id.
        repository: Such as `my-name/my-model`.
        private: Creates the repository as private, and refuses one that is public. By default, the recipe's
            `training.hub_private_repo`.
        token: By default, that of `hf auth login` or `HF_TOKEN`.
        revision: The branch to commit to, which is created if need be.
        message: The commit's message.
        **card: The arguments of `Trainer.create_model_card`, such as `license`.

    Returns:
        The commit.
    """
    for key in card.keys() - _CARD_KEYS.keys():
        guess = did_you_mean(key, [*_CARD_KEYS, "private", "revision"])
        raise UsageError(f"push_to_hub has no argument '{key}'.{guess}")
    check_access(repository, token)
    folder = local_folder(model)
    if (folder / "config.json").is_file() and FROZEN_ORIGIN.encode() in (folder / "config.json").read_bytes():
        raise UsageError(
            f"{model} is a checkpoint without its encoder's frozen weights, so others could not load it. "
            "Push the finished run, or an export of this checkpoint."
        )
    if private is None:
        recipe = stored_recipe(folder)
        private = bool(recipe and recipe.training.get("hub_private_repo"))
    files = public_files(folder) | {CARD: card_to_upload(folder, repository, card).encode()}

    try:
        api = HfApi(token=token)
        # A name without its owner gains one.
        whole_name, present = _open_repository(api, repository, private, revision)
        if whole_name != repository:
            files[CARD] = card_to_upload(folder, whole_name, card).encode()
        operations: list[CommitOperation] = [CommitOperationAdd(name, files[name]) for name in sorted(files)]
        operations += [CommitOperationDelete(name) for name in present if name not in files and _is_ours(name)]
        return api.create_commit(
            whole_name, operations, commit_message=message or "Upload the model", revision=revision
        )
    except UsageError:
        raise
    except Exception as error:  # The client's errors and those of its transport share no base class.
        retry = ["hf-zeroshot", "push", str(model), repository]
        if private:
            retry.append("--private")
        for option, value in (("--revision", revision), ("--license", card.get("license"))):
            if value:
                retry += [option, str(value)]
        raise RunError(
            f"The upload failed: {error}\nThe model is safe in {model}. To try again: {shlex.join(retry)}"
        ) from None


def _open_repository(api: HfApi, repository: str, private: bool, revision: str | None) -> tuple[str, list[str]]:
    """Creates the repository and the branch where they are absent, and returns its whole name and its files."""
    address = api.create_repo(repository, private=private or None, exist_ok=True)
    found = api.model_info(address.repo_id)
    if private and not found.private:
        raise _public_error(address.repo_id)
    branch = f", on the branch {revision}" if revision else ""
    logger.info(f"Uploading to {address}{branch}. The repository is {'private' if found.private else 'public'}.")
    if revision not in (None, "main"):
        if not revision.startswith("refs/"):
            api.create_branch(address.repo_id, branch=revision, exist_ok=True)
        found = api.model_info(address.repo_id, revision=revision)
    return address.repo_id, [file.rfilename for file in found.siblings or ()]


def _is_ours(name: str) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in _OUR_FILES)
