"""What cleaning gains on damaged training pairs, and what it costs on sound ones: python -m benchmarks.cleaning

Each call trains and scores recipes/tatoeba/zs.yaml in one of four arms. Validation and test data are never damaged.
"""

import argparse
import json
import random
import re
from collections import Counter
from pathlib import Path

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.train import train

RECIPE = Path(__file__).parent.parent / "recipes" / "tatoeba" / "zs.yaml"
DAMAGED_FRACTION = 0.2
# No filter of single pairs can see the last kind. It is here because real corpora have it.
DAMAGES = ("mojibake", "entities", "lost characters", "merged verses", "other language", "copy", "other sentence")
# The filters for empty, uneven, untranslated, repeated and held-out pairs stay on in every arm.
WITHOUT_CLEANING = [f"data.filters.{key}=false" for key in ("repair", "damaged", "wrong_language")]
SHORT = [
    *("training.max_steps=400", "training.warmup_steps=50", "training.lr_scheduler_kwargs.num_decay_steps=120"),
    *("training.alignment_start_step=0", "training.eval_strategy=no", "decoding.beams=1"),
    *("evaluation.max_sentences=250", "evaluation.representation_sentences=0"),
]

Corpora = dict[str, list[list[str]]]  # for each language, its pairs: the English, and then the translation


def sound_pairs(overrides: list[str]) -> Corpora:
    """Reads the recipe's training pairs. Those that are held out go first, so that no damaged copy of one can leak."""
    data = TrainingData(load_recipe(RECIPE, [*overrides, *WITHOUT_CLEANING]))
    return {
        part.direction[1]: [[pair.source, pair.target] for pair in part.text_pairs()]
        for part in data.pairs
        if part.direction[0] == "en"
    }


def damaged(corpora: Corpora, seed: int) -> tuple[Corpora, Counter[str]]:
    """Damages a fifth of the pairs, each in one way that changes it, and counts the ways."""
    generator, counts = random.Random(seed), Counter()
    result = {language: [list(pair) for pair in pairs] for language, pairs in corpora.items()}
    for language, pairs in result.items():
        others = [pair[1] for other in corpora if other != language for pair in corpora[other]]
        untouched, wanted = set(range(len(pairs))), counts.total() + DAMAGED_FRACTION * len(pairs)
        for row in generator.sample(range(len(pairs) - 1), len(pairs) - 1):
            kind, (english, text) = generator.choice(DAMAGES), pairs[row]
            if counts.total() >= wanted or row not in untouched:
                continue
            if kind == "mojibake":
                pairs[row] = [side.encode().decode("sloppy-windows-1252") for side in (english, text)]
            elif kind == "entities":
                pairs[row] = [re.sub(r"[\"'&¡-ÿ]", lambda c: f"&#{ord(c[0])};", side) for side in (english, text)]
            elif kind == "lost characters":
                pairs[row] = [side.encode().decode("ascii", "replace") for side in (english, text)]
            elif kind == "merged verses" and row + 1 in untouched:
                pairs[row][1], pairs[row + 1][1] = f"{text} {pairs[row + 1][1]}", "<range>"
                untouched.remove(row + 1)
                counts[kind] += 1
            elif kind == "other language":
                pairs[row][1] = generator.choice(others)
            elif kind == "copy":
                pairs[row][1] = re.sub(r"([.,!?])", r" \1", english.lower())
            elif kind == "other sentence":
                pairs[row][1] = generator.choice(corpora[language])[1]
            if pairs[row] != [english, text]:
                untouched.remove(row)
                counts[kind] += 1
    return result, counts


def write_entries(corpora: Corpora, folder: Path, verify: bool) -> list[dict[str, object]]:
    folder.mkdir(parents=True, exist_ok=True)
    entries: list[dict[str, object]] = []
    for language, pairs in corpora.items():
        files = {code: folder.resolve() / f"train.en-{language}.{code}" for code in ("en", language)}
        for side, path in enumerate(files.values()):
            path.write_text("".join(f"{pair[side]}\n" for pair in pairs), encoding="utf-8")
        entries.append({"files": {code: str(path) for code, path in files.items()}, "verify": verify})
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", choices=["damaged", "clean"])
    parser.add_argument("cleaning", choices=["with", "without"])
    parser.add_argument("overrides", nargs="*", help="of the recipe, such as training.seed=2")
    parser.add_argument("--root", help="Tatoeba's folder, if it is not to be downloaded")
    parser.add_argument("--output", type=Path, default=Path("runs/cleaning"), help="gets a folder for each arm")
    parser.add_argument("--short", action="store_true", help="400 steps, and greedy scores of the trained directions")
    parser.add_argument("--count", action="store_true", help="only count what is repaired and dropped")
    options = parser.parse_intermixed_args()
    overrides = [*([f"data.root={options.root}"] if options.root else []), *SHORT * options.short, *options.overrides]
    arm = options.output / f"{options.pairs}-{options.cleaning}"

    corpora, damage = sound_pairs(overrides), Counter()
    if options.pairs == "damaged":
        corpora, damage = damaged(corpora, seed=0)
    entries = write_entries(corpora, arm / "data", verify=options.cleaning == "with")
    overrides += [f"data.train={json.dumps(entries)}", f"training.output_dir={arm / 'run'}"]
    if options.short:
        tested = [entry for entry in load_recipe(RECIPE, overrides).data.test if "en" in entry.files]
        scored = json.dumps([entry.model_dump(exclude_defaults=True) for entry in tested])
        overrides += [f"data.test={scored}", "data.validation=null", "data.zero_shot_directions=[]"]
    recipe = load_recipe(RECIPE, [*overrides, *(WITHOUT_CLEANING if options.cleaning == "without" else [])])
    parts = [part for part in TrainingData(recipe).pairs if part.direction[0] == "en"]
    report = {
        "arm": arm.name,
        "pairs": sum(map(len, corpora.values())),
        "damaged": damage,
        "repaired": sum((Counter({n: len(r) for n, r in part.stored.repaired.items()}) for part in parts), Counter()),
        "dropped": sum((part.dropped for part in parts), Counter()),
    }
    if not options.count:
        train(recipe)
        summary = json.loads((arm / "run" / "results.json").read_text(encoding="utf-8"))["summary"]
        report["scores"] = {kind: {m: summary[kind][m] for m in ("bleu", "chrf", "on_target")} for kind in summary}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
