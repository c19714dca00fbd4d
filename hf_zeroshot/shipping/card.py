"""The model card."""

import json
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader

from hf_zeroshot.evaluation.measures.scores import Metric
from hf_zeroshot.evaluation.records import Results, score_of
from hf_zeroshot.evaluation.results import ON_TARGET, RESULTS_FILE, metrics_in
from hf_zeroshot.evaluation.scored_runs import Run
from hf_zeroshot.evaluation.tables import KIND_NAMES, columns_of, figure
from hf_zeroshot.languages.codes import base_language
from hf_zeroshot.languages.directions import languages_of, untrained_directions
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.loading import is_ctranslate2, load_config, load_tokenizer

EXAMPLE_TEXT = "Your sentence here."


def model_card(folder: Path, name: str) -> str:
    """The README.md of the model in `folder`, whose examples open it as `name`."""
    config = load_config(folder)
    family = detect_family(config, load_tokenizer(folder, config))
    trained = family.metadata.directions
    zero_shot = [direction for direction in untrained_directions(trained) if family.can_write(direction[1])]
    results = Run(folder).results if (folder / RESULTS_FILE).is_file() else None
    metadata = ModelCardData(
        language=sorted({base_language(code) for code in languages_of(trained)}) or None,
        library_name="ctranslate2" if is_ctranslate2(folder) else "transformers",
        pipeline_tag="translation",
        tags=["translation", "zero-shot-translation", "hf-zeroshot"],
        base_model=family.metadata.base_model,
        model_name=name.rpartition("/")[2],
        eval_results=_eval_results(results) if results else None,
    )
    # M2M100's tokenizer can't be set to a language that was added later.
    settable = getattr(family.tokenizer, "lang_token_to_id", None)
    source, target = next(
        (d for d in (*zero_shot, *trained) if not settable or family.tag(d[0]) in settable), (None, None)
    )
    environment = Environment(
        loader=PackageLoader("hf_zeroshot.shipping", "."), trim_blocks=True, keep_trailing_newline=True
    )
    return environment.get_template("card.md.jinja").render(
        metadata=metadata.to_yaml(),
        name=name,
        quoted_name=json.dumps(name, ensure_ascii=False),
        trained=[direction for direction in trained if direction not in family.metadata.joined],
        joined=family.metadata.joined,
        columns=_measured_columns(results) if results else [],
        zero_shot=zero_shot,
        results=results,
        example=source
        and target
        and {"source": source, "target": target, "text": EXAMPLE_TEXT, **family.stock_call(source, target)},
        auto_class=family.auto_class,
        is_export=is_ctranslate2(folder),
        kind_names=KIND_NAMES,
        figure=figure,
    )


def _measured_columns(results: Results) -> list[Metric]:
    rows = results["directions"]
    return [metric for metric in columns_of(rows) if any(score_of(row, metric.name) is not None for row in rows)]


def _eval_results(results: Results) -> list[EvalResult] | None:
    metrics = [*metrics_in(results["directions"]), ON_TARGET]
    return [
        EvalResult(
            task_type="translation",
            dataset_type=row["test_set"],
            dataset_name=f"{row['test_set']} {row['source']}-{row['target']} ({KIND_NAMES[row['kind']]})",
            dataset_config=f"{row['source']}-{row['target']}",
            dataset_split=results["split"],
            metric_type=metric.name,
            metric_name=metric.label,
            metric_value=round(score, metric.digits + 1),
        )
        for row in results["directions"]
        for metric in metrics
        if row["kind"] != "pivot" and (score := score_of(row, metric.name)) is not None
    ] or None
