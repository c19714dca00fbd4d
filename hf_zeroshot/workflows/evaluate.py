"""`evaluate`"""

import json
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import PartialState

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.engine import Engine, ModelEngine
from hf_zeroshot.decoding.text import TextTranslator
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.errors import UsageError
from hf_zeroshot.evaluation import results as results_file
from hf_zeroshot.evaluation.comparison import Comparison
from hf_zeroshot.evaluation.multiway import multiway_sentences, pairwise_bleu
from hf_zeroshot.evaluation.on_target import LanguageJudge
from hf_zeroshot.evaluation.outputs import Output, plan_outputs, read_outputs, translate_outputs, write_outputs
from hf_zeroshot.evaluation.report import write_report
from hf_zeroshot.evaluation.representations import analyse_representations
from hf_zeroshot.evaluation.runs import load_systems
from hf_zeroshot.languages import Direction
from hf_zeroshot.models.family import Family
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.workflows.processes import is_main_process
from hf_zeroshot.workflows.run_folder import TRAINING_LOG

_IDENTIFIER_SENTENCES = 5000


def evaluate(model: str, recipe: Recipe, split: str = "test", output_dir: Path | None = None) -> dict[str, Any] | None:
    """Returns the results, in the main process."""
    if split not in ("test", "validation"):
        raise UsageError(f"--split is '{split}'. Choose test or validation.")
    folder = Path(model)
    output_dir = output_dir or (folder / "eval" / split if folder.is_dir() else Path("eval", folder.name, split))
    if (output_dir / "config.json").exists() or (output_dir / TRAINING_LOG).exists():
        raise UsageError(
            f"{output_dir} is a run's own folder, whose results stay as they are. Choose another --output-dir."
        )
    if (
        (output_dir / "translations").exists()
        and not (output_dir / "sources").exists()
        and output_dir.resolve() != folder.resolve()
    ):
        raise UsageError(f"{output_dir} holds another tool's translations. Choose another --output-dir.")
    evaluator = Evaluator(recipe, TrainingData(recipe))
    if not evaluator.has(split):
        raise UsageError(f"The recipe has no {split} data. List it in data.{split}, or choose another --split.")
    if (folder / "translations").is_dir() and not (folder / "config.json").exists():
        return evaluator.of_saved_translations(folder, split, output_dir) if is_main_process() else None
    log = json.loads((folder / TRAINING_LOG).read_bytes()) if (folder / TRAINING_LOG).is_file() else {}
    return evaluator.of_model(open_engine(model, _own_device(), recipe.model.languages), split, output_dir, log)


def _own_device() -> Any:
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
        _write(results, outputs, output_dir, with_translations=output_dir.resolve() != folder.resolve())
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
            starting = open_engine(settings.name_or_path, _own_device(), settings.languages)
            baseline, own_outputs = self._translated(starting, self._plan(split, trained), split, decoding, {})
            if results and baseline:
                _write(baseline | {"system": "baseline"}, own_outputs, output_dir / "baseline")
                results["baseline"] = {key: baseline[key] for key in ("summary", "directions")}
        if results:
            _write(results, outputs, output_dir)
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


def _write(results: dict[str, Any], outputs: Sequence[Output], folder: Path, with_translations: bool = True) -> None:
    if with_translations and (folder / results_file.RESULTS_FILE).exists():
        # An earlier evaluation's files would pass for this one's.
        shutil.rmtree(folder / "translations", ignore_errors=True)
    write_outputs(outputs, folder, with_translations)
    results_file.write_results(results, folder)
    write_report(Comparison(load_systems([folder])), folder / "report.html")
