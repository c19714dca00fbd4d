"""Writes a recipe that suits the user's files, model, machine and minutes."""

import io
import logging
import math
import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import langcodes
import numpy as np
from ruamel.yaml import YAML

from hf_zeroshot.common.directions import Direction, languages_of, pivot_language, untrained_directions
from hf_zeroshot.common.errors import UsageError, require_extra
from hf_zeroshot.common.files import write_whole
from hf_zeroshot.common.languages import bare_code, base_language, is_language
from hf_zeroshot.data.discovery import Discovered, discover
from hf_zeroshot.data.entries import StoredEntry
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.loading import refuse_untrainable
from hf_zeroshot.models.memory import ModelSize
from hf_zeroshot.recipe.files import recipe_from_text, with_values
from hf_zeroshot.recipe.schema import FORMAT, Entry, Holdout, Recipe
from hf_zeroshot.runs.arguments import Facts
from hf_zeroshot.runs.dry_run import DryRun, duration_text, measure, time_steps
from hf_zeroshot.runs.starting_model import starting_family, trimmed_vocabulary_size

logger = logging.getLogger(__name__)


# Holds a recipe while `init` writes it, with the reason for each of its keys.

_SECTIONS = ("model", "data", "decoding", "evaluation", "training")
_COMMENT_COLUMN = 36
_WIDTH = 118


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
        lines = [f"# {line}" for text in (heading, *self._warnings) for line in textwrap.wrap(_printable(text), _WIDTH)]
        lines.append(f"format: {FORMAT}")
        for section in _SECTIONS:
            chosen = {key.split(".")[1]: made for key, made in self._choices.items() if key.startswith(f"{section}.")}
            lines += [f"{section}:"] * bool(chosen)
            for key, (value, reason) in chosen.items():
                entries = value if isinstance(value, list) and value and isinstance(value[0], Entry) else ()
                head = f"  {key}:" if entries else f"  {key}: {_inline(value)}"
                lines += [f"{head:{_COMMENT_COLUMN}}  # {_printable(reason)}", *_entry_lines(entries)]
        return "\n".join(lines) + "\n"


def _entry_lines(entries: Sequence[Entry]) -> list[str]:
    return [f"    - {_inline(entry.model_dump(mode='json', exclude_defaults=True))}" for entry in entries]


def _printable(text: str) -> str:
    """Replaces such characters as a line break in a file's name, which would end a comment."""
    return "".join(character if character.isprintable() else " " for character in text)


def _inline(value: object) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.width = True, 10**9
    writer.representer.sort_base_mapping_type_on_output = False
    writer.representer.add_representer(
        str,
        lambda into, word: into.represent_scalar(
            "tag:yaml.org,2002:str", word, None if word.isprintable() and word != "no" else '"'
        ),
    )
    # As a mapping's value: inside a list, a mapping with one key would lose its braces.
    writer.dump({"v": value}, text)
    return text.getvalue().strip().removeprefix("{v: ").removesuffix("}")


# The `data` section: what is trained on, and what is scored.

# The most rows that are set aside from an entry, and the largest fraction of it.
_HELD_OUT = {"validation": (200, 0.03), "test": (500, 0.06)}
_FEWEST_ROWS_TO_HOLD_OUT = 10
# Of the pairs of an average direction. Fewer would rarely be drawn, and would cost the zero-shot scores their meaning.
_WORTH_JOINING = 0.2
_UNEVEN = 4
_NAMED_DIRECTIONS = 6


def choose_entries(draft: Draft, found: Discovered) -> None:
    """Lists the entries that were found, and sets rows aside for a split that has no files."""
    draft.choose("data.root", found.root, "the files below are in this folder")
    draft.choose("data.train", found.train, "each is trained in all its directions")
    missing = [split for split in _HELD_OUT if not getattr(found, split)]
    for split in _HELD_OUT:
        if split not in missing:
            draft.choose(f"data.{split}", getattr(found, split), f"named as {split} data; never trained on")
    if missing:
        _hold_out(draft, missing)


def _hold_out(draft: Draft, splits: Sequence[str]) -> None:
    entries, lacking = TrainingData(draft.recipe()).entries, " or ".join(splits)
    stored, pivot = entries.stored("train"), pivot_language(entries.declared_directions())
    by_languages = {frozenset(entry.languages): entry for entry in sorted(stored, key=_distinct_rows)}
    giving = [entry for entry in by_languages.values() if _distinct_rows(entry) >= _FEWEST_ROWS_TO_HOLD_OUT]
    if not giving:
        draft.warn(f"There are no {lacking} files, and too few rows to set any aside.")
        return

    def holding_out(entry: StoredEntry) -> Entry:
        rows = _distinct_rows(entry)
        sizes = {split: max(1, min(_HELD_OUT[split][0], int(_HELD_OUT[split][1] * rows))) for split in splits}
        holdout = Holdout(**sizes, by=pivot if len(giving) > 1 and pivot in entry.languages else None)
        return entry.entry.model_copy(update={"holdout": holdout}) if entry in giving else entry.entry

    reason = f"there are no {lacking} files, so `holdout` sets rows aside"
    draft.choose("data.train", [holding_out(entry) for entry in stored], reason)


def _distinct_rows(entry: StoredEntry) -> int:
    """Counts the sentences of the second fullest column, which a few empty cells or languages do not spoil."""
    return sorted(int(np.count_nonzero(column.unique())) for column in entry.hashes.columns)[-2]


def leave_out_unscorable(draft: Draft, is_known: Callable[[str], bool]) -> None:
    """Narrows validation and test files to the languages that the model will know, as they often have more."""
    data = TrainingData(draft.recipe())
    for split in _HELD_OUT:
        stored = data.entries.stored(split)
        unknown = [code for entry in stored for code in entry.languages if not is_known(code)]
        if unknown:
            draft.warn(f"The model will not know {', '.join(dict.fromkeys(unknown))}, so that {split} text is unused.")
            kept = [
                entry.entry if possible == entry.directions else entry.entry.model_copy(update={"directions": possible})
                for entry in stored
                if (possible := [direction for direction in entry.directions if all(map(is_known, direction))])
            ]
            draft.choose(f"data.{split}", kept, "the directions that the model can be asked for")


def choose_sampling(draft: Draft) -> TrainingData:
    """Chooses `join_on` and `temperature`, and returns the data as it will be trained on."""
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
    wanted = [*untrained_directions(data.directions), *data.joined_directions]
    if len(languages_of(data.directions)) < 3:
        draft.warn("The data has only two languages, so there is no zero-shot direction to train or to score.")
    tested = {test_set.direction for test_set in data.entries.test_sets("test")}
    if unscored := [direction for direction in wanted if direction not in tested]:
        named = ", ".join(map("→".join, unscored[:_NAMED_DIRECTIONS])) + (", …" * (len(unscored) > _NAMED_DIRECTIONS))
        source, target = unscored[0]
        draft.warn(
            f"No data can score the zero-shot directions {named}: you will see only whether they answer in the right "
            f"language. For BLEU and chrF, add a few hundred pairs, as test.{source} and test.{target}."
        )


# Making a checkpoint fit the data's languages.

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


# Fits a run's length, its validation and its scoring to the time that there is.

_FEWEST_STEPS = 10
_MOST_VALIDATIONS = 4
_VALIDATION_FRACTION = 0.04
# Fewer real examples than these teach a checkpoint, or a new model, nothing that scores would show.
_FEWEST_TO_FINE_TUNE, _FEWEST_FOR_A_NEW_MODEL = 500, 20_000
_FEWEST_SCORED_SENTENCES = 100
# Scoring that takes no longer than this is never cut short.
_QUICK_SCORING_SECONDS = 120


def choose_schedule(draft: Draft, facts: Facts, dry_run: DryRun, data: TrainingData) -> None:
    """Chooses the steps that fill `--minutes`, if that is given, and then how much to validate and score."""
    minutes, recipe = facts.machine.minutes, draft.recipe()
    if minutes is not None:
        steps = 1000
        # The time is nearly proportional to the steps.
        for _ in range(4):
            tried = with_values(recipe, {"training.max_steps": steps})
            validation = _validation(facts.resolve(tried), dry_run)
            tried = with_values(tried, {key: value for key, value, _ in validation})
            steps = max(_FEWEST_STEPS, round(steps * 60 * minutes / dry_run.training_seconds(facts.resolve(tried))))
        draft.choose("training.max_steps", steps, f"fills {minutes:g} minutes, by a few timed steps")
    for choice in _validation(facts.resolve(draft.recipe()), dry_run):
        draft.choose(*choice)
    recipe = facts.resolve(draft.recipe())
    _limit_scoring(draft, recipe, dry_run, data)
    if minutes is not None:
        _warn_of_small_budget(draft, recipe, dry_run, minutes)


def _validation(recipe: Recipe, dry_run: DryRun) -> list[tuple[str, object, str]]:
    """Returns the keys, values and reasons that keep validation to a small part of the run."""
    if not dry_run.validation_rows:
        return []
    workload = dry_run.workload(recipe)
    training = dry_run.rates.training * workload.training(0, workload.steps)
    each = dry_run.rates.validating * dry_run.validation_rows / dry_run.rows_per_step
    if count := min(_MOST_VALIDATIONS, int(_VALIDATION_FRACTION * training / each)):
        return [("training.eval_steps", math.ceil(workload.steps / count), "validates rarely enough to cost little")]
    return [("training.eval_strategy", "no", "validating would take too much of so short a run")]


def _limit_scoring(draft: Draft, recipe: Recipe, dry_run: DryRun, data: TrainingData) -> None:
    """Caps the test sentences of each direction where scoring all of them would take longer than training."""
    allowed = max(dry_run.training_seconds(recipe), _QUICK_SCORING_SECONDS)
    whole = dry_run.scoring_seconds(recipe, data)
    for most in (2000, 1000, 500, 200, _FEWEST_SCORED_SENTENCES):
        capped = dry_run.scoring_seconds(with_values(recipe, {"evaluation.max_sentences": most}), data)
        if whole > allowed and capped < whole and (capped <= allowed or most == _FEWEST_SCORED_SENTENCES):
            reason = f"for each direction; scoring all would take {duration_text(whole)}"
            return draft.choose("evaluation.max_sentences", most, reason)
    return None


def _warn_of_small_budget(draft: Draft, recipe: Recipe, dry_run: DryRun, minutes: float) -> None:
    seconds, steps = dry_run.training_seconds(recipe), recipe.training["max_steps"]
    seen = steps * dry_run.rows_per_step
    needed = _FEWEST_TO_FINE_TUNE if recipe.model.name_or_path else _FEWEST_FOR_A_NEW_MODEL
    if seen < needed:
        draft.warn(
            f"--minutes {minutes:g} is too little to learn anything: the run sees only {seen:,.0f} examples. "
            f"Give it at least {math.ceil(seconds * needed / seen / 60)} minutes, and many more for a useful model."
        )
    elif seconds > 1.25 * 60 * minutes:
        draft.warn(f"The shortest run takes about {duration_text(seconds)}, which is more than --minutes.")


# The fraction of a checkpoint's weights that trimming must save for `init` to suggest it.
_WORTH_TRIMMING = 0.1


def write_recipe(
    paths: Sequence[Path], output: Path, model: str | None, minutes: float | None, retain: Sequence[str], trim: bool
) -> str:
    """Writes a recipe for these files, this model and this machine, and returns what to tell the user."""
    _check_output(output)
    if retain and model is None:
        raise UsageError("--retain keeps a checkpoint's languages, and there is none. Add --model.")
    if trim and model is None:
        raise UsageError("--trim cuts a checkpoint's vocabulary down, and there is none. Add --model.")
    if model is not None:
        refuse_untrainable(model)
    found, draft = discover(paths), Draft(output.stem)
    logger.info(found.plan)
    draft.choose("training.output_dir", f"runs/{output.stem}", "gets the model, its scores and a report")
    if any(Path("runs", output.stem).glob("*")):
        draft.warn(f"runs/{output.stem} is not empty. Change training.output_dir, or train with --overwrite.")
    if model is not None:
        model = os.path.abspath(model) if Path(model).exists() else model
        draft.choose("model.name_or_path", model, "the checkpoint to fine-tune")
    choose_entries(draft, found)
    if retain:
        draft.choose("data.retain", list(retain), "kept by training on what the checkpoint writes in them")

    data = TrainingData(draft.recipe())
    data.read()
    family = starting_family(draft.recipe(), data) if model else None
    if family and choose_languages(draft, family, data):
        family = starting_family(draft.recipe(), data)
    leave_out_unscorable(draft, _known_to(family, data.languages))
    data = choose_sampling(draft)

    if trim:
        draft.choose("model.trim_vocabulary", True, "keeps only the tokens of these languages, and loses the others")
    draft.choose("training.method", "auto", "chooses the other settings, and lists them when the run starts")
    facts = measure(draft.recipe(), data, minutes)
    if facts.resolve(draft.recipe()).model.lora:
        require_extra("peft", "Training this model in the free memory")
    dry_run = time_steps(facts.resolve(draft.recipe()), data)
    choose_schedule(draft, facts, dry_run, data)
    for key, choice in facts.choices(draft.recipe()).items():
        if not choice.is_detail:
            draft.choose(key, choice.value, choice.reason)

    remarks = [dry_run.cost_text(facts.resolve(draft.recipe()), data)]
    if family:
        remarks += _trimming_remarks(family, draft.recipe(), data)
    _create(output, draft.text(" ".join(["Written by `hf-zeroshot init`.", *remarks])))
    return "\n".join([f"Wrote {output}.", *remarks, f"Next: hf-zeroshot train {shlex.quote(str(output))}"])


def _trimming_remarks(family: Family, recipe: Recipe, data: TrainingData) -> list[str]:
    """Says what trimming the vocabulary saves, if it was asked for or would be worth asking for."""
    size, is_asked = ModelSize.of(family.config), recipe.model.trim_vocabulary
    if not is_asked and size.embedding_weights < _WORTH_TRIMMING * size.weights:
        return []
    trimmed = size.with_vocabulary(trimmed_vocabulary_size(family, recipe, data))
    saved = 1 - trimmed.weights / size.weights
    effect = f"about {trimmed.vocabulary:,} of {size.vocabulary:,} tokens, which saves {saved:.0%} of the weights"
    if is_asked:
        return [f"Trimming keeps {effect}."]
    return [f"--trim would keep {effect} but loses all other languages."] if saved >= _WORTH_TRIMMING else []


def _known_to(family: Family | None, trained: Sequence[str]) -> Callable[[str], bool]:
    return lambda code: code in trained or (family is not None and family.languages.can_write(code))


def _check_output(output: Path) -> None:
    if os.path.lexists(output):
        raise UsageError(f"{output} exists, and init never overwrites. Choose another --output, or remove it.")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"Can't write {output}: {folder} is not a folder that you may write in. Change --output.")


def _create(output: Path, text: str) -> None:
    # The dry run took a while.
    _check_output(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, text)
