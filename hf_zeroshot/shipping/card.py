"""The model card."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from jinja2 import Environment, PackageLoader
from yaml import YAMLError

from hf_zeroshot.evaluation.findings import findings
from hf_zeroshot.evaluation.records import Results
from hf_zeroshot.evaluation.report.table_formats import markdown_table, markdown_text
from hf_zeroshot.evaluation.results import ON_TARGET, metrics_in
from hf_zeroshot.evaluation.tables import KIND_NAMES, means_table
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.languages.directions import Direction, languages_of, untrained_directions
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.folders.adapters import Adapter
from hf_zeroshot.models.loading import is_ctranslate2, load_config, load_tokenizer
from hf_zeroshot.runtime.errors import UsageError, did_you_mean
from hf_zeroshot.shipping.public_files import has_local_base, is_local, stored_results
from hf_zeroshot.storage.run_files import CARD, run_files
from hf_zeroshot.text.address import FORMALITIES, with_mark

EXAMPLE_TEXT = "Your sentence here."
_NAME_IN_CODE = re.compile(r'(from_pretrained\(|Translator\(|model=)"([^"\n]+)"')
# PEFT writes its blank form beside every adapter that it saves.
_BLANK_FORM = "# Model Card for Model ID"

_LICENSE_KEYS = ("license", "license_name", "license_link")

Names = str | list[str] | None


@dataclass(frozen=True)
class CardFields:
    """What a caller adds to the card's metadata, under the names that `Trainer.create_model_card` takes."""

    language: Names = None
    license: str | None = None
    tags: Names = None
    model_name: str | None = None
    finetuned_from: str | None = None
    tasks: Names = None
    dataset_tags: Names = None
    dataset: Names = None
    dataset_args: Names = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "CardFields":
        """Refuses an unknown keyword, which may be a misspelt `private`."""
        known = [field.name for field in fields(cls)]
        for key in keywords.keys() - known:
            raise UsageError(
                f"push_to_hub has no argument '{key}'.{did_you_mean(key, [*known, 'private', 'revision'])}"
            )
        return cls(**keywords)

    def applied_to(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a card's metadata with these fields. Tags and tasks are added to its tags, and the rest replace."""
        given = {
            "language": self.language,
            "license": self.license,
            "base_model": self.finetuned_from,
            "datasets": _as_list(self.dataset_tags),
            "dataset_names": _as_list(self.dataset),
            "dataset_args": _as_list(self.dataset_args),
            "tags": list(dict.fromkeys([*_as_list(data.get("tags")), *_as_list(self.tags), *_as_list(self.tasks)])),
        }
        if self.license and self.license != data.get("license"):
            data = {key: value for key, value in data.items() if key not in _LICENSE_KEYS}
        return {**data, **{key: value for key, value in given.items() if value}}


def _as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def card_to_upload(folder: Path, repository: str, given: CardFields) -> str:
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
    data["base_model"] = [name for name in _as_list(data.get("base_model")) if not is_local(name)]
    data["tags"] = [tag for tag in _as_list(data.get("tags")) if not tag.startswith("base_model:")]
    missing = [*(() if data.get("license") else _LICENSE_KEYS), *(() if data["base_model"] else ["base_model"])]
    inherited = {key: ModelCard(ours).data.get(key) for key in missing}
    card.data = ModelCardData(**{key: value for key, value in given.applied_to(data | inherited).items() if value})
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


def model_card(folder: Path, name: str, given: CardFields | None = None) -> str:
    """Writes the README.md of the model in `folder`, whose examples open it as `name`."""
    given, config = given or CardFields(), load_config(folder)
    family = detect_family(config, load_tokenizer(folder, config))
    metadata, results = family.metadata, stored_results(folder)
    trained = metadata.directions
    zero_shot = [direction for direction in untrained_directions(trained) if family.languages.can_write(direction[1])]
    is_export, is_adapter = is_ctranslate2(folder), Adapter.find(folder) is not None
    ours = {
        "language": sorted({base_language(code) for code in languages_of(trained)}) or None,
        **{key: getattr(metadata, key) for key in _LICENSE_KEYS},
        "base_model": metadata.base_model,
        "library_name": "ctranslate2" if is_export else "peft" if is_adapter else "transformers",
        "pipeline_tag": "translation",
        "tags": ["translation", "zero-shot-translation", "hf-zeroshot"],
        "model_name": given.model_name or name.rpartition("/")[2],
        "eval_results": _eval_results(results) if results else None,
    }
    formality = metadata.formality
    marked = [direction for direction in trained if base_language(direction[0]) == "en" and direction[1] in formality]
    formal_examples = (_example(family, [one], with_mark(EXAMPLE_TEXT, "formal", one[1])) for one in marked)
    environment = Environment(
        loader=PackageLoader("hf_zeroshot.shipping", "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["text"] = markdown_text
    return environment.get_template("card.md.jinja").render(
        front_matter=ModelCardData(**given.applied_to(ours)).to_yaml(),
        name=name,
        quoted_name=json.dumps(name, ensure_ascii=False),
        base_model=metadata.base_model,
        base_license=metadata.license_name or metadata.license,
        from_scratch=metadata.from_scratch,
        trained=[direction for direction in trained if direction not in metadata.joined],
        joined=metadata.joined,
        zero_shot=zero_shot,
        marks={code: [with_mark("", form, code) for form in FORMALITIES] for code in formality},
        example=_example(family, [*zero_shot, *trained], EXAMPLE_TEXT),
        formal_example=next(filter(None, formal_examples), None),
        auto_class=family.auto_class,
        is_export=is_export,
        is_adapter=is_adapter,
        has_local_base=has_local_base(folder),
        results=results,
        findings=findings(results.verdict) if results else [],
        means=markdown_table(means_table(results, "directions")) if results else "",
    )


def _example(family: Family, directions: list[Direction], text: str) -> dict[str, str] | None:
    """Describes the stock call for the first of the directions that has one."""
    # M2M100's tokenizer can't be set to a language that was added later.
    settable = getattr(family.tokenizer, "lang_token_to_id", None)
    for source, target in directions:
        if not settable or family.languages.tag(source) in settable:
            return {"source": source, "target": target, "text": text, **family.template.stock_call(source, target)}
    return None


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
