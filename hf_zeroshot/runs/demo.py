"""Trains two small systems on made-up languages, with and without the paper's losses."""

import logging
import random
from pathlib import Path
from typing import NamedTuple

from hf_zeroshot.common.files import WrittenFiles, writing_alone
from hf_zeroshot.evaluation.measures import METRICS
from hf_zeroshot.evaluation.records import KIND_NAMES, RowKey
from hf_zeroshot.evaluation.results import ON_TARGET
from hf_zeroshot.evaluation.results_file import Run
from hf_zeroshot.evaluation.verdict import Table, figure, sample_text
from hf_zeroshot.recipe.files import parse_recipe
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.runs.dry_run import only_errors_logged
from hf_zeroshot.runs.folder import RunFolder
from hf_zeroshot.runs.train import train

logger = logging.getLogger(__name__)

# ISO 639 keeps qaa to qtz for private use.
HUB = "qaa"
_LEXICON = {"noun": 50, "adjective": 16, "verb": 20, "place": 6}
_GENDERS = 2


class Grammar(NamedTuple):
    """Gives a made-up language its sounds and its word order."""

    consonants: str
    vowels: str
    order: str  # of Subject, Verb, Object and Place
    adjective_first: bool
    postpositions: bool


GRAMMARS = {
    HUB: Grammar("bdghlnrstw", "aeio", "SVOP", adjective_first=True, postpositions=False),
    "qab": Grammar("kmnprstvz", "aiuy", "SPOV", adjective_first=True, postpositions=True),
    "qac": Grammar("cdfjlmpqx", "eouè", "SVOP", adjective_first=False, postpositions=False),
    "qad": Grammar("bčghkšvžř", "aeíů", "VSOP", adjective_first=False, postpositions=False),
}


class _Phrase(NamedTuple):
    noun: int
    adjective: int | None
    definite: bool


class _Meaning(NamedTuple):
    subject: _Phrase
    verb: int
    object: _Phrase | None
    place: tuple[int, _Phrase] | None


def _meaning(generator: random.Random) -> _Meaning:
    def word(kind: str) -> int:
        # A few words are common and most are rare, as in real text.
        return generator.choices(range(_LEXICON[kind]), [1 / (rank + 4) for rank in range(_LEXICON[kind])])[0]

    def phrase() -> _Phrase:
        return _Phrase(word("noun"), word("adjective") if generator.random() < 0.5 else None, generator.random() < 0.5)

    return _Meaning(
        phrase(),
        word("verb"),
        phrase() if generator.random() < 0.8 else None,
        (word("place"), phrase()) if generator.random() < 0.5 else None,
    )


class _MadeUpLanguage:
    """Coins a lexicon, and says any meaning with it in the grammar's word order."""

    def __init__(self, grammar: Grammar, generator: random.Random) -> None:
        self._grammar = grammar
        taken: set[str] = set()

        def coin(syllables: int) -> str:
            while True:
                word = "".join(
                    generator.choice(grammar.consonants) + generator.choice(grammar.vowels) for _ in range(syllables)
                )
                if word not in taken:
                    taken.add(word)
                    return word

        self._words = {kind: [coin(1 if kind == "place" else 2) for _ in range(n)] for kind, n in _LEXICON.items()}
        self._genders = [generator.randrange(_GENDERS) for _ in range(_LEXICON["noun"])]
        self._articles = [[coin(1), coin(1)] for _ in range(_GENDERS)]

    def _phrase(self, phrase: _Phrase) -> list[str]:
        words = [self._words["noun"][phrase.noun]]
        if phrase.adjective is not None:
            words.insert(0 if self._grammar.adjective_first else 1, self._words["adjective"][phrase.adjective])
        return [self._articles[self._genders[phrase.noun]][phrase.definite], *words]

    def say(self, meaning: _Meaning) -> str:
        parts = {"S": self._phrase(meaning.subject), "V": [self._words["verb"][meaning.verb]], "O": [], "P": []}
        if meaning.object:
            parts["O"] = self._phrase(meaning.object)
        if meaning.place:
            relation, where = [self._words["place"][meaning.place[0]]], self._phrase(meaning.place[1])
            parts["P"] = where + relation if self._grammar.postpositions else relation + where
        return " ".join(word for part in self._grammar.order for word in parts[part]) + "."


def write_corpus(folder: Path, seed: int, pairs: int, test_sentences: int) -> None:
    """Writes `train.X-Y.{X,Y}` for the hub with each other language, on different sentences, and `test.X` in all."""
    generator = random.Random(seed)
    languages = {code: _MadeUpLanguage(grammar, generator) for code, grammar in GRAMMARS.items()}
    folder.mkdir(parents=True, exist_ok=True)

    def write(stem: str, codes: list[str], count: int) -> None:
        meanings = [_meaning(generator) for _ in range(count)]
        for code in codes:
            text = "".join(f"{languages[code].say(meaning)}\n" for meaning in meanings)
            (folder / f"{stem}.{code}").write_text(text, encoding="utf-8")

    write("test", list(languages), test_sentences)
    for code in languages:
        if code != HUB:
            write(f"train.{HUB}-{code}", [HUB, code], pairs)


SYSTEMS = {"zs": "ZS", "ot_at": "OT+AT"}
_STAGE_STEPS = (700, 400)
_PAIRS = 4000
_TEST_SENTENCES = 100
_EXAMPLES = 3


def demo_recipes(folder: Path, seed: int, languages: list[str], stage_steps: tuple[int, int]) -> dict[str, Recipe]:
    """Returns the recipes of two systems that share stage one and differ only in the loss of stage two."""
    first, second = stage_steps
    shape = {"layers": 2, "ffn_dim": 128, "attention_heads": 4}
    config = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in shape.items()}
    shared = {
        "model": {"vocab_size": 700, "config": {"d_model": 64, "init_std": 0.06, "dropout": 0.1, **config}},
        "data": {
            "root": str(folder / "data"),
            "train": [{"files": {code: f"train.{HUB}-{other}.{code}" for code in (HUB, other)}} for other in languages],
            "test": [{"files": {code: f"test.{code}" for code in (HUB, *languages)}, "name": "synthetic"}],
        },
        "evaluation": {"representation_sentences": 50},
    }
    training = {
        "seed": seed,
        "max_steps": first + second,
        "alignment_start_step": first,
        "max_tokens_per_batch": 600,
        "learning_rate": 5e-3,
        "warmup_steps": 100,
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": second, "decay_type": "linear"},
        "adam_beta2": 0.98,
        "label_smoothing_factor": 0.1,
        "save_steps": first,
    }
    terms = {"ot_weight": 0.5, "agreement_weight": 0.5, "agreement_fraction": 0.5}
    systems = {"zs": training, "ot_at": {**training, **terms, "continue_from": f"{folder}/zs/checkpoint-{first}"}}
    return {
        name: parse_recipe({"name": name, **shared, "training": {**keys, "output_dir": str(folder / name)}}, "the demo")
        for name, keys in systems.items()
    }


def run_demo(folder: Path, seed: int, overwrite: bool) -> str:
    """Writes the corpus, trains both systems, and returns their scores and some examples as text.

    Args:
        folder: Gets `data/`, `zs/` and `ot_at/`.
        seed: For the corpus and the training.
        overwrite: Replace an earlier demo.
    """
    others = [code for code in GRAMMARS if code != HUB]
    recipes = demo_recipes(folder, seed, others, _STAGE_STEPS)
    with writing_alone(folder, "--output-dir"), writing_alone(folder / "data", "--output-dir"):
        for name, recipe in recipes.items():
            RunFolder(folder / name).checkpoint_to_resume(recipe, overwrite)
        corpus = WrittenFiles(folder / "data", "corpus")
        corpus.refuse_replacing(
            [name for entry in recipes["zs"].data.entries for name in entry.file_names], "--output-dir"
        )
        with corpus.staging() as staged:
            write_corpus(staged, seed, _PAIRS, _TEST_SENTENCES)
        for name, recipe in recipes.items():
            logger.info(f"Training {SYSTEMS[name]}.")
            with only_errors_logged():
                train(recipe, overwrite)
    runs = {title: Run(folder / name) for name, title in SYSTEMS.items()}
    scores = [
        [KIND_NAMES[kind], metric.label, *(figure(run.results.summary[kind][metric.name]) for run in runs.values())]
        for kind in ("supervised", "zero_shot", "pivot")
        for metric in (*METRICS, ON_TARGET)
    ]
    texts = {title: run.texts[RowKey("synthetic", others[0], others[1])] for title, run in runs.items()}
    blocks = [
        f"This corpus is synthetic: {len(GRAMMARS)} made-up languages with their own words and word orders. "
        f"Training pairs {', '.join(others)} only with {HUB}.",
        f"Both systems trained for {sum(_STAGE_STEPS)} steps. OT+AT adds its two terms in the second stage.",
        str(Table(["", "", *runs], scores, 2)),
        f"The first test sentences from {others[0]} to {others[1]}, which were never paired:",
        *(sample_text(texts["ZS"].sample(line, "source", texts)) for line in range(_EXAMPLES)),
        f"The models and their reports are in {folder / 'zs'} and {folder / 'ot_at'}.",
    ]
    return "\n\n".join(blocks)
