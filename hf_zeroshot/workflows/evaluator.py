"""Translating and scoring a recipe's test data."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import PartialState

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.engine import Engine, ModelEngine
from hf_zeroshot.decoding.text import TextTranslator
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.evaluation import results as results_file
from hf_zeroshot.evaluation.multiway import multiway_sentences, pairwise_bleu
from hf_zeroshot.evaluation.on_target import LanguageJudge
from hf_zeroshot.evaluation.outputs import Output, plan_outputs, read_outputs, translate_outputs
from hf_zeroshot.evaluation.representations import analyse_representations
from hf_zeroshot.languages import Direction
from hf_zeroshot.models.family import Family
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.workflows.evaluation_folder import write_evaluation
from hf_zeroshot.workflows.processes import is_main_process

_IDENTIFIER_SENTENCES = 5000


def process_device() -> Any:
    return PartialState().device if PartialState._shared_state else None


class Evaluator:
    def __init__(self, recipe: Recipe, data: TrainingData) -> None:
        self._recipe = recipe
        self._data = data
        self.judge = LanguageJudge(partial(data.text_by_language, _IDENTIFIER_SENTENCES))

    def has(self, split: str) -> bool:
        return bool(self._data.entries.test_sets(split))

    def _plan(self, split: str, trained: Sequence[Direction]) -> list[Output]:
        return plan_outputs(self._data.entries.test_sets(split), trained, self._data.wanted_directions(trained))

    def of_saved_translations(self, folder: Path, split: str, output_dir: Path) -> dict[str, Any]:
        outputs = read_outputs(self._plan(split, self._data.entries.declared_directions()), folder)
        results = self._results(outputs, split, {"beams": None, "length_penalty": None}, {}, None)
        write_evaluation(results, outputs, output_dir, with_translations=output_dir.resolve() != folder.resolve())
        return results

    def of_model(self, engine: Engine, split: str, output_dir: Path, log: dict[str, Any]) -> dict[str, Any] | None:
        """Every process must call it."""
        trained, decoding = self._trained_directions(engine.family, split), self._decoding(engine)
        outputs = self._plan(split, trained)
        for output in outputs:
            if output.test_set.references:
                engine.family.check(*output.test_set.direction)
        results, outputs = self._translated(engine, outputs, split, decoding, log)
        settings = self._recipe.model
        if self._recipe.evaluation.baseline and settings.name_or_path:
            starting = open_engine(settings.name_or_path, process_device(), settings.languages)
            baseline, own_outputs = self._translated(starting, self._plan(split, trained), split, decoding, {})
            if results and baseline:
                write_evaluation(baseline | {"system": "baseline"}, own_outputs, output_dir / "baseline")
                results["baseline"] = {key: baseline[key] for key in ("summary", "directions")}
        if results:
            write_evaluation(results, outputs, output_dir)
        return results

    def _trained_directions(self, family: Family, split: str) -> list[Direction]:
        """The model's own record, spelt as the recipe spells its languages; else the recipe's training data."""
        spelling = {family.code(code): code for own in self._data.entries.test_sets(split) for code in own.direction}
        recorded = [(spelling.get(s, s), spelling.get(t, t)) for s, t in family.manifest.directions]
        return recorded or self._data.entries.declared_directions()

    def _decoding(self, engine: Engine) -> dict[str, Any]:
        """What the recipe sets, else what was saved with the model, else the recipe's defaults."""
        stated = self._recipe.decoding
        saved = {
            key: getattr(engine.generation_config, "num_beams" if key == "beams" else key, None) for key, _ in stated
        }
        decoding = {
            key: value if key in stated.model_fields_set or saved[key] is None else saved[key] for key, value in stated
        }
        return {key: value for key, value in decoding.items() if value or key != "language_contrast"}

    def _translated(
        self, engine: Engine, outputs: list[Output], split: str, decoding: dict[str, Any], log: dict[str, Any]
    ) -> tuple[dict[str, Any] | None, list[Output]]:
        family = engine.family
        possible = [
            output
            for output in outputs
            if family.can_read(output.test_set.direction[0])
            and all(map(family.can_write, [*output.via, output.test_set.direction[1]]))
        ]
        translate_outputs(possible, partial(TextTranslator(engine).translate, **{"language_contrast": 0.0, **decoding}))
        if not is_main_process():
            return None, possible
        return self._results(possible, split, decoding, log, engine), possible

    def _results(
        self, outputs: list[Output], split: str, decoding: dict[str, Any], log: dict[str, Any], engine: Engine | None
    ) -> dict[str, Any]:
        rows = results_file.score_outputs(outputs, self.judge)
        meanings = multiway_sentences([output.test_set for output in outputs if output.kind != "pivot"])
        sample = meanings[: self._recipe.evaluation.representation_sentences]
        return {
            "format": results_file.FORMAT,
            "system": self._recipe.name,
            "seed": log.get("seed"),
            "split": split,
            "decoding": decoding,
            "training": {"steps": log.get("steps"), "seconds": log.get("seconds")},
            "summary": results_file.summarise(rows),
            "directions": rows,
            "by_target": results_file.by_target(rows),
            "pairwise_bleu": pairwise_bleu(outputs, meanings),
            "representations": analyse_representations(engine, sample, outputs[0].test_set.direction[1])
            if isinstance(engine, ModelEngine) and sample
            else None,
            "history": log.get("history", []),
        }
