"""Writes a recipe that suits the user's files, model, machine and minutes."""

import logging
import math
import os
import shlex
import textwrap
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

import langcodes

from hf_zeroshot.common.directions import Direction, pivot_language, untrained_directions
from hf_zeroshot.common.errors import UsageError, require_extra
from hf_zeroshot.common.files import write_whole
from hf_zeroshot.common.languages import bare_code, base_language, is_language
from hf_zeroshot.common.progress import printable
from hf_zeroshot.data.discovery import Discovered, discover
from hf_zeroshot.data.held_out import with_holdouts
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.families import DEFAULT_ENCODER, DEFAULT_ENCODER_MEGABYTES
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.loading import encoder_languages, refuse_untrainable
from hf_zeroshot.models.memory import ModelSize
from hf_zeroshot.recipe.files import recipe_from_text, with_values, yaml_text
from hf_zeroshot.recipe.schema import FORMAT, SCORED_SPLITS, SECTIONS, Entry, Recipe
from hf_zeroshot.runs.arguments import Facts
from hf_zeroshot.runs.dry_run import DryRun, duration_text, measure, time_stages
from hf_zeroshot.runs.folder import RunFolder
from hf_zeroshot.runs.starting_model import is_made_to_measure, starting_family
from hf_zeroshot.training.defaults import FEWEST_EPOCHS_TO_OVERFIT

logger = logging.getLogger(__name__)

_COMMENT_COLUMN = 36
_WIDTH = 118
# `init` suggests trimming where the embeddings are this fraction of the weights.
_LARGE_EMBEDDINGS = 0.3


class Draft:
    """Collects choices and warnings, and gives them as a recipe or as commented YAML."""

    def __init__(self, name: str) -> None:
        self._warnings: list[str] = []
        self._name = name
        self._choices: dict[str, tuple[object, str]] = {}

    def choose(self, key: str, value: object, reason: str) -> None:
        """Sets `section.key`, with the reason as its comment."""
        self._choices[key] = value, reason

    def warn(self, text: str) -> None:
        """Warns now, and again at the top of the recipe."""
        logger.warning(text)
        self._warnings.append(text)

    def recipe(self) -> Recipe:
        """Reads the recipe back from its text, so that what is tried is what is written."""
        return recipe_from_text(self.text(), "the new recipe").model_copy(update={"name": self._name})

    def text(self, heading: str = "") -> str:
        """Returns the YAML, with the heading and the warnings as comments above it."""
        lines = [f"# {line}" for text in (heading, *self._warnings) for line in textwrap.wrap(printable(text), _WIDTH)]
        lines.append(f"format: {FORMAT}")
        for section in SECTIONS:
            chosen = {key.split(".")[1]: made for key, made in self._choices.items() if key.startswith(f"{section}.")}
            if chosen:
                lines.append(f"{section}:")
            for key, (value, reason) in chosen.items():
                entries = value if isinstance(value, list) and value and isinstance(value[0], Entry) else ()
                head = f"  {key}:" if entries else f"  {key}: {_inline(value)}"
                lines.append(f"{head:{_COMMENT_COLUMN}}  # {printable(reason)}")
                lines += [f"    - {_inline(entry.model_dump(mode='json', exclude_defaults=True))}" for entry in entries]
        return "\n".join(lines) + "\n"


def _inline(value: object) -> str:
    # As a mapping's value: inside a list, a mapping with one key would lose its braces.
    return yaml_text({"v": value}, inline=True).strip().removeprefix("{v: ").removesuffix("}")


# Of the pairs of an average direction. Fewer would rarely be drawn, and would cost the zero-shot scores their meaning.
_WORTH_JOINING = 0.2
_UNEVEN = 4


def choose_entries(draft: Draft, found: Discovered) -> None:
    """Lists the entries that were found, and sets rows aside for a split that has no files."""
    draft.choose("data.root", found.root, "the files below are in this folder")
    draft.choose("data.train", found.train, "each is trained in all its directions")
    for split in SCORED_SPLITS:
        if entries := getattr(found, split):
            draft.choose(f"data.{split}", entries, f"named as {split} data; never trained on")
    if found.monolingual:
        draft.choose("data.monolingual", found.monolingual, "text without translations, which is trained on too")
    if not (missing := [split for split in SCORED_SPLITS if not getattr(found, split)]):
        return
    lacking = f"no {' or '.join(missing)} files"
    if train := with_holdouts(TrainingData(draft.recipe()).entries, missing):
        draft.choose("data.train", train, f"there are {lacking}, so `holdout` sets rows aside")
    else:
        draft.warn(f"There are {lacking}, and too few rows to set any aside.")


def leave_out_unscorable(draft: Draft, family: Family | None, trained: Sequence[str]) -> None:
    """Narrows validation and test files to the directions that the model can be asked for, as they often have more."""
    name = draft.recipe().model.name_or_path
    only_read = encoder_languages(name) if name and family is None else []

    def can_write(code: str) -> bool:
        return code in trained or (family is not None and family.languages.can_write(code))

    def can_read(code: str) -> bool:
        return can_write(code) or (family.languages.can_read(code) if family else base_language(code) in only_read)

    data = TrainingData(draft.recipe())
    for split in SCORED_SPLITS:
        stored = data.entries.stored(split)
        languages = dict.fromkeys(code for entry in stored for code in entry.languages)
        if unknown := [code for code in languages if not can_read(code)]:
            draft.warn(f"The model will not know {', '.join(unknown)}, so that {split} text is unused.")
        if not all(map(can_write, languages)):
            kept = [
                entry.entry if possible == entry.directions else entry.entry.model_copy(update={"directions": possible})
                for entry in stored
                if (possible := [(x, y) for x, y in entry.directions if can_read(x) and can_write(y)])
            ]
            draft.choose(f"data.{split}", kept, "the directions that the model can be asked for")


def choose_sampling(draft: Draft, data: TrainingData) -> TrainingData:
    """Chooses `join_on` and `temperature`, and returns the data as it will be trained on."""
    if data.settings != draft.recipe().data:
        data = TrainingData(draft.recipe())
        data.read()
    sizes, pivot = _sizes(data), pivot_language(data.directions)
    untrained = untrained_directions(data.directions)
    joinable = data.joinable_pairs(pivot) if pivot and untrained else {}
    joined = sum(joinable.get(direction, 0) for direction in untrained)
    if joined and joined / len(untrained) >= _WORTH_JOINING * sizes.total() / len(sizes):
        draft.choose("data.join_on", pivot, f"the corpora share sentences, which gives {joined:,} real examples more")
        data = TrainingData(draft.recipe())
        sizes = _sizes(data)
    if (spread := max(sizes.values()) / min(sizes.values())) > _UNEVEN:
        reason = f"one direction has {spread:.0f} times the pairs of another, so the small ones are drawn more often"
        draft.choose("data.temperature", 2, reason)
        data = TrainingData(draft.recipe())
    _say_what_is_not_scored(draft, data)
    return data


def _sizes(data: TrainingData) -> Counter[Direction]:
    return sum((Counter({part.direction: len(part.rows)}) for part in data.pairs), Counter())


def _say_what_is_not_scored(draft: Draft, data: TrainingData) -> None:
    wanted = dict.fromkeys([*data.wanted_directions(data.directions), *data.joined_directions])
    if len(data.languages) < 3:
        draft.warn("The data has only two languages, so there is no zero-shot direction to train or to score.")
    tested = {test_set.direction for test_set in data.entries.test_sets("test")}
    if unscored := [direction for direction in wanted if direction not in tested]:
        named = textwrap.shorten(", ".join(map("→".join, unscored)), _WIDTH // 2, placeholder=" …")
        source, target = unscored[0]
        draft.warn(
            f"No data can score the zero-shot directions {named}: you will see only whether they answer in the right "
            f"language. For BLEU and chrF, add a few hundred pairs, as test.{source} and test.{target}."
        )


# In langcodes' measure, languages whose speakers understand each other. Further off, it proposes a lingua franca.
_NEAR = 25


def choose_languages(draft: Draft, family: Family, data: TrainingData) -> bool:
    """Chooses a tag for each of the data's languages, and tells whether the recipe had to name any."""
    chosen: dict[str, str] = {}
    added: dict[str, dict[str, str]] = {}
    for code in data.languages:
        tags = family.languages.fitting_tags(code)
        if len(tags) > 1:
            chosen[code] = _nearest(code, tags, 1000) or tags[0]
            draft.warn(f"'{code}' fits the tags {', '.join(tags)}. Check that model.languages chooses the right one.")
        elif not family.languages.can_write(code) and not family.cannot_extend:
            like = _nearest(code, family.languages.tags if family.languages.are_tokens else [], _NEAR)
            added[code] = {"like": family.languages.code(like)} if like else {}
            draft.warn(f"The checkpoint lacks '{code}'. model.new_languages adds it; expect it to need much data.")
    if chosen:
        draft.choose("model.languages", chosen, "these codes fit several of the checkpoint's tags")
    if added:
        draft.choose("model.new_languages", added, "adds the languages that the checkpoint lacks")
    return bool(chosen or added)


def _nearest(code: str, tags: list[str], limit: int) -> str | None:
    candidates = {bare_code(tag): tag for tag in tags if is_language(bare_code(tag))} if is_language(code) else {}
    distances = {
        tag: langcodes.tag_distance(code, name) for name, tag in candidates.items() if base_language(name) != "en"
    }
    return min((tag for tag in distances if distances[tag] <= limit), key=distances.__getitem__, default=None)


def warn_of_unwritten(draft: Draft, family: Family, data: TrainingData) -> None:
    """Names the targets that a checkpoint can be asked for in words, but that nothing says it has learnt to write."""
    if family.languages.lists_its_languages:
        return
    tasks = getattr(family.config, "task_specific_params", None) or ()
    written = {task.rpartition("_to_")[2] for task in tasks if task.startswith("translation_")}
    written = written or set(encoder_languages(str(draft.recipe().model.name_or_path)))
    written |= {base_language(target) for _, target in family.metadata.directions}
    targets = dict.fromkeys(target for _, target in data.directions)
    if written and (new := [code for code in targets if base_language(code) not in written]):
        draft.warn(
            f"As far as its files say, the checkpoint has never written {', '.join(new)}. It has to learn that from "
            "your data alone, which takes long. Without --model, a multilingual encoder may do better."
        )


def choose_start(draft: Draft, languages: Sequence[str]) -> str:
    """Starts from the default encoder if it knows all the languages, and returns a sentence that says which and why."""
    # Made-up languages need no look at the Hub.
    unknown = [code for code in languages if not is_language(code)]
    if not unknown:
        known = encoder_languages(DEFAULT_ENCODER)
        if not known:
            return f"The recipe trains from nothing, since the Hub gave no card for the encoder {DEFAULT_ENCODER}."
        unknown = [code for code in languages if base_language(code) not in known]
    if unknown:
        return f"The recipe trains from nothing, since the default encoder does not know {', '.join(unknown)}."
    draft.choose("model.name_or_path", DEFAULT_ENCODER, "a multilingual encoder, which gets a new decoder")
    return (
        f"The recipe starts from the encoder {DEFAULT_ENCODER}, which knows all your languages. That downloads "
        f"{DEFAULT_ENCODER_MEGABYTES} MB, once; --from-scratch needs no download."
    )


_FEWEST_STEPS = 10
# Validation takes this fraction of the time, in so many rounds. Each round is also a checkpoint.
_VALIDATION_FRACTION, _FEWEST_VALIDATIONS, _MOST_VALIDATIONS = 0.04, 4, 12
# After many epochs the best checkpoint may be any, so it is worth more time to find.
_MANY_EPOCHS, _LONG_RUNS_VALIDATION_FRACTION = 6, 0.1
# Fewer real examples than these teach a checkpoint, or a new model, nothing that scores would show.
_FEWEST_TO_FINE_TUNE, _FEWEST_FOR_A_NEW_MODEL = 500, 20_000
# Test sentences of each direction, and the largest fraction of the time that scoring so many may take.
_SCORED = {None: 0.1, 2000: 0.1, 1000: 0.1, 500: 0.1, 200: 0.2, 100: 0.4, 50: 0.4, 20: 0.4}
_FEWEST_TELLING_SENTENCES = 100
# A timing of a few seconds is off by about this much, and the minutes are a ceiling.
_HEADROOM = 1.15
# Without --minutes, scoring that takes no longer than this is never cut short.
_QUICK_SCORING_SECONDS = 120


def choose_schedule(draft: Draft, facts: Facts, dry_run: DryRun, minutes: float | None) -> None:
    """Chooses how much to score, train and validate, so that the whole command ends within the minutes, if any."""
    suited = facts.resolve(draft.recipe())
    unlimited = max(dry_run.training_seconds(suited), _QUICK_SCORING_SECONDS) / _SCORED[None]
    _limit_scoring(draft, suited, dry_run, 60 * minutes if minutes else unlimited)
    recipe = draft.recipe()

    def with_steps(steps: int) -> Recipe:
        tried = with_values(recipe, {"training.max_steps": steps})
        return facts.resolve(with_values(tried, _validation(facts.resolve(tried), dry_run)))

    def seconds(steps: int) -> float:
        return _HEADROOM * dry_run.seconds(with_steps(steps))

    most = steps = dry_run.steps(suited)
    if minutes and seconds(most) > 60 * minutes:
        steps = max(_FEWEST_STEPS, bisect_right(range(1, most), 60 * minutes, key=seconds))
        draft.choose("training.max_steps", steps, f"for {minutes:g} minutes; this much data could use {most:,}")
        examples = _FEWEST_FOR_A_NEW_MODEL if is_made_to_measure(recipe) else _FEWEST_TO_FINE_TUNE
        needed = min(most, max(_FEWEST_STEPS, math.ceil(examples / dry_run.rows_per_step)))
        if steps < needed or seconds(steps) > 60 * minutes:
            draft.warn(
                f"--minutes {minutes:g} is too little to learn anything and to score it. Allow at least "
                f"{_minutes_for(with_steps(needed), dry_run)} minutes, and many more for a useful model."
            )
    for key, value in _validation(facts.resolve(draft.recipe()), dry_run).items():
        draft.choose(key, value, "keeps validating to a small part of the run")


def _minutes_for(recipe: Recipe, dry_run: DryRun) -> int:
    """Returns a budget that leaves room for the recipe's training, whichever amount of scoring it is then given."""
    least = dry_run.scoring_seconds(with_values(recipe, {"evaluation.max_sentences": _FEWEST_TELLING_SENTENCES}))
    # A tenth more, since the next timing will differ.
    rest = 1.1 * (dry_run.seconds(recipe) - dry_run.scoring_seconds(recipe))
    seconds = max(rest / (1 - _SCORED[200]), rest + least, least / _SCORED[_FEWEST_TELLING_SENTENCES])
    return math.ceil(_HEADROOM * seconds / 60)


def _validation(recipe: Recipe, dry_run: DryRun) -> dict[str, object]:
    """Returns the settings that keep validation to a small part of the run."""
    if not dry_run.validation_seconds(recipe):
        return {}
    steps = dry_run.steps(recipe)
    epochs = steps / dry_run.steps_per_epoch
    allowed = dry_run.training_seconds(with_values(recipe, {"training.eval_strategy": "no"}))
    allowed *= _LONG_RUNS_VALIDATION_FRACTION if epochs >= _MANY_EPOCHS else _VALIDATION_FRACTION
    for sentences in (recipe.evaluation.validation_sentences, 100, 50):
        fewer = with_values(recipe, {"evaluation.validation_sentences": sentences})
        rounds = min(_MOST_VALIDATIONS, int(allowed / dry_run.validation_seconds(fewer)))
        if rounds >= _FEWEST_VALIDATIONS:
            break
    if rounds < _FEWEST_VALIDATIONS and epochs < FEWEST_EPOCHS_TO_OVERFIT:
        return {"training.eval_strategy": "no"}
    every = math.ceil(steps / max(rounds, _FEWEST_VALIDATIONS))
    return {"training.eval_steps": every, "evaluation.validation_sentences": sentences}


def _limit_scoring(draft: Draft, recipe: Recipe, dry_run: DryRun, seconds: float) -> None:
    """Caps the test sentences of each direction where scoring all of them would take too much of the seconds."""
    whole = dry_run.scoring_seconds(recipe)
    for most, fraction in _SCORED.items():
        capped = dry_run.scoring_seconds(with_values(recipe, {"evaluation.max_sentences": most}))
        if capped <= fraction * seconds:
            break
    else:
        if recipe.evaluation.baseline:
            draft.choose("evaluation.baseline", False, "there is no time to score the checkpoint too")
    if capped < whole:
        draft.choose("evaluation.max_sentences", most, f"for each direction; all would take {duration_text(whole)}")


def write_recipe(
    paths: Sequence[Path],
    output: Path | None = None,
    *,
    model: str | None = None,
    from_scratch: bool = False,
    minutes: float | None = None,
    retain: Sequence[str] = (),
    trim: bool = False,
) -> str:
    """Writes a recipe for these files, this model and this machine, and returns what to tell the user."""
    output = output or _default_output(model)
    _check_output(output)
    if model is not None:
        refuse_untrainable(model)
        model = os.path.abspath(model) if Path(model).exists() else model
    found, draft = discover(paths), Draft(output.stem)
    logger.info(found.plan)
    _choose_folder(draft, output, model)
    if model is not None:
        draft.choose("model.name_or_path", model, "the checkpoint to start from")
    if retain:
        if is_made_to_measure(draft.recipe()):
            raise UsageError("--retain keeps the languages of a checkpoint that translates. Add --model with one.")
        draft.choose("data.retain", list(retain), "kept by training on what the checkpoint writes in them")
    choose_entries(draft, found)

    data = TrainingData(draft.recipe())
    data.read()
    heading = ["Written by `hf-zeroshot init`."]
    if model is None:
        heading.append(
            "The recipe trains from nothing, as asked." if from_scratch else choose_start(draft, data.languages)
        )
        logger.info(heading[-1])
    if trim and draft.recipe().model.name_or_path is None:
        raise UsageError("--trim cuts a checkpoint's vocabulary down, and there is none. Add --model, or leave it out.")
    family = None if is_made_to_measure(draft.recipe()) else starting_family(draft.recipe(), data)
    if family:
        warn_of_unwritten(draft, family, data)
        if choose_languages(draft, family, data):
            family = starting_family(draft.recipe(), data)
    leave_out_unscorable(draft, family, data.languages)
    data = choose_sampling(draft, data)

    if trim:
        draft.choose("model.trim_vocabulary", True, "keeps only the tokens of these languages, and loses the others")
    if data.entries.history.test_sets:
        draft.choose("evaluation.baseline", True, "compares with the earlier run, on its test data and on the new")
    draft.choose("training.method", "auto", "chooses the other settings, and lists them when the run starts")
    facts = measure(draft.recipe(), data, minutes)
    suited = facts.resolve(draft.recipe())
    if suited.model.lora:
        require_extra("peft", "Training this model in the free memory")
    dry_run = time_stages(suited, data)
    choose_schedule(draft, facts, dry_run, minutes)
    for key, choice in facts.choices(draft.recipe()).items():
        if not choice.is_detail:
            draft.choose(key, choice.value, choice.reason)

    remarks = [dry_run.cost_text(facts.resolve(draft.recipe()))]
    if suited.model.name_or_path and not trim and (family is None or _has_large_vocabulary(family)):
        remarks.append("Much of this model is its vocabulary. --trim would shrink that, but lose all other languages.")
    _check_output(output)  # Again, since the dry run took a while.
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, draft.text(" ".join(heading + remarks)))
    return "\n".join([f"Wrote {output}.", *remarks, f"Next: hf-zeroshot train {shlex.quote(str(output))}"])


def _default_output(model: str | None) -> Path:
    """Returns recipe.yaml, or for the update of a run a name that neither its recipe nor its folder has."""
    if model is None or not RunFolder(model).is_run:
        return Path("recipe.yaml")
    names = chain(["recipe"], (f"recipe-{number}" for number in count(2)))
    free = (name for name in names if not (os.path.lexists(f"{name}.yaml") or Path("runs", name).exists()))
    return Path(f"{next(free)}.yaml")


def _choose_folder(draft: Draft, output: Path, model: str | None) -> None:
    folder = Path("runs", output.stem)
    if model and Path(model).resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{output} would train into {folder}, which holds --model. Choose another --output.")
    draft.choose("training.output_dir", folder.as_posix(), "gets the model, its scores and a report")
    if any(folder.glob("*")):
        draft.warn(f"{folder} is not empty. Change training.output_dir, or train with --overwrite.")


def _has_large_vocabulary(family: Family) -> bool:
    size = ModelSize.of(family.config)
    return size.embedding_weights > _LARGE_EMBEDDINGS * size.weights


def _check_output(output: Path) -> None:
    if os.path.lexists(output):
        raise UsageError(f"{output} exists, and init never overwrites. Choose another --output, or remove it.")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"Can't write {output}: {folder} is not a folder that you may write in. Change --output.")
