"""Recognising what version 0.1 wrote, which kept no record. Its names and forms are history, and do not change."""

import json
import re
from pathlib import Path

from hf_zeroshot.storage.written_files import files_in

WEIGHT_FILES = ("model.safetensors", "model-[0-9]*-of-[0-9]*.safetensors", "model.safetensors.index.json")
MODEL_FILES = (
    *WEIGHT_FILES,
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "target_vocab.json", "source.spm", "target.spm", "sentencepiece.bpe.model"),
    "spiece.model",
)
CHECKPOINT_FILES = (
    *MODEL_FILES,
    *("adapter_config.json", "adapter_model.safetensors", "trainer_state.json", "zeroshot_state.json", "teacher.pt"),
    *("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state.pth", "rng_state_[0-9]*.pth"),
    *("training_args.bin", "pytorch_model_fsdp.bin", "*_[0-9]/*.distcp", "*_[0-9]/.metadata"),
)
_PAGE = r"\s*<!doctype html>.*content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\".*</html>\s*"
_CARD_LINE = re.compile(
    r"""|---|(base_model|language|library_name|pipeline_tag|tags|model-index):.*
    |-\ ([a-z]{2,3}|'no'|translation|zero-shot-translation|hf-zeroshot|name:\ .*)
    |\ +(-\ )?(results|task|type|dataset|name|config|split|metrics|value):.*
    |A\ multilingual\ translation\ model\ made\ with\ hf-zeroshot\.|-\ \*\*(Trained|Zero-shot)\ directions.*(→\S+|none)
    |\#\#\ (Use|Scores|Citations)|With\ (stock\ transformers|hf-zeroshot\ installed),\ .*:|```(python|bibtex)?
    |from\ transformers\ import\ .*|import\ hf_zeroshot\.pipeline|print\(.*\)
    |(tokenizer|tokenizer\.src_lang|model|inputs|output|translate)\ =\ .*[)"]
    |Means\ over\ the\ directions\ .*\ goes\ through|trained\ directions\ with\ this\ .*\ signatures\.
    |\|\ (directions\ \|\ BLEU\ \|\ chrF\ \|\ on\ target\ %\ \||[\w -]+(\ \|\ [-–:\d.]+){3}\ \|)
    |hf-zeroshot's\ optimal-transport\ .*\ scorer:|@inproceedings\{(gu-feng-2022-improving|post-2018-call),
    |\ \ (title|author|booktitle|year)\ =\ \{.*\},?|\}""",
    re.VERBOSE,
)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _having_form(folder: Path, forms: dict[str, str]) -> list[str]:
    return [name for name, form in forms.items() if re.fullmatch(form, _text(folder / name), re.DOTALL)]


def run_files(folder: Path) -> list[str]:
    """A run's model, recipe and log, and its card unless that has a line which we never wrote."""
    has_log = _text(folder / "training_log.json").startswith('{"seed": ')
    if not (has_log or ((folder / ".unfinished").exists() and (folder / "recipe.yaml").exists())):
        return []
    other_lines = [line for line in _text(folder / "README.md").splitlines() if not _CARD_LINE.fullmatch(line)]
    only_the_title = len(other_lines) == 1 and other_lines[0].startswith("# ")
    return files_in(folder, *MODEL_FILES, "recipe.yaml", "training_log.json", *["README.md"] * only_the_title)


def checkpoint_files(folder: Path) -> list[str]:
    """Nothing for a checkpoint of another trainer."""
    return files_in(folder, *CHECKPOINT_FILES) if (folder / "zeroshot_state.json").exists() else []


def evaluation_files(folder: Path) -> list[str]:
    """The results, the report, and the text of each direction that the results list."""
    try:
        results = json.loads(_text(folder / "results.json"))
        if results["format"] != 1:
            return []
        # Without beams, the translations came from another tool.
        roles = ["sources", "references", *["translations"] * bool(results["decoding"]["beams"])]
        texts = [
            f"{role}/{row['test_set']}/{row['source']}-{row['target']}"
            + (".pivot.txt" if (role, row["kind"]) == ("translations", "pivot") else ".txt")
            for row in results["directions"]
            for role in roles
        ]
    except (ValueError, KeyError, TypeError):
        return []
    return ["results.json", *_having_form(folder, {"report.html": _PAGE}), *texts]


def comparison_files(folder: Path) -> list[str]:
    """Those of the three that begin and end as `compare` wrote them."""
    forms = {
        "comparison.html": _PAGE,
        "comparison.md": r"\| system \| seeds \|.*\|\n\n± is half of[^\n]*\n",
        "comparison.tex": r"% Needs \\usepackage\{booktabs\}\n\n\\begin\{table\*\}.*\\end\{table\*\}\n",
    }
    return _having_form(folder, forms)


def demo_corpus_files(folder: Path) -> list[str]:
    """The made-up corpus, where the demo's first run is beside it."""
    is_demo = "train.qaa-qab.qaa" in _text(folder.parent / "zs" / "recipe.yaml")
    return files_in(folder, "test.qa[a-d]", "train.qaa-qa[b-d].qa[a-d]") if is_demo else []
