"""What NLLB-600M costs here, whole and trimmed, beside the stock tools: python -m benchmarks.large_model --help

The weights are random. A GPU is used if torch sees one; hide it with CUDA_VISIBLE_DEVICES= to measure the CPU.
"""

import argparse
import logging
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from tabulate import tabulate
from transformers import AutoTokenizer

from benchmarks.random_checkpoints import SHAPES, end_at_source_length, learnt_pieces, write_checkpoint
from benchmarks.shared import in_processes, in_turns, machine, multi30k, now, ratio, validation_lines
from benchmarks.training import SHAPES as TRAINING_SHAPES
from benchmarks.training import draw_sample
from benchmarks.training_systems import timed_pass
from benchmarks.translation import BEAMS, generated
from hf_zeroshot import Translator
from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.shipping.export import export_model

WHOLE = SHAPES["nllb"].vocab_size
PARTS = ("training", "translation", "export", "profile")
# CTranslate2 can't be steered to end, so there every translation has this many tokens.
_EXPORT_TOKENS = 16
_WARM_UP = "Ein Mann in einem Hut steht auf der Straße."

Row = tuple[str, int, list[float], list[float]]  # what is compared, our vocabulary, our figures and the rival's


def _paper_terms(root: str | None) -> dict[str, float]:
    return {key: value for key, value in multi30k(root).training.items() if key.startswith(("ot_", "agreement_"))}


def training_rows(options: argparse.Namespace) -> Iterator[Row]:
    sample = draw_sample(options.root, TRAINING_SHAPES["nllb"], options.scale)
    terms = _paper_terms(options.root)
    systems = {"stock": partial(timed_pass, "stock", {}, sample), "all": partial(timed_pass, "ours", terms, sample)}
    for size in options.kept:
        settings = terms | {"vocab_size": size, "freeze_embeddings": True}
        systems[str(size)] = partial(timed_pass, "ours", settings, sample)
    results = in_turns(systems, options.rounds, options.jobs)
    stock = results.pop("stock")
    for title, runs in results.items():
        trained, size = ("every weight", WHOLE) if title == "all" else ("frozen embeddings", int(title))
        for index, measure in enumerate(("seconds", "peak GB")):
            ours, theirs = ([run[index] for run in side if run] for side in (runs, stock))
            yield f"OT+AT, {trained} ÷ stock cross-entropy: {measure}", size, ours, theirs


def print_profiles(options: argparse.Namespace) -> None:
    sample = draw_sample(options.root, TRAINING_SHAPES["nllb"], 1)
    sample.batches[1:] = []
    whole = _paper_terms(options.root) | {"profile": True}
    for size, settings in ((WHOLE, {}), (options.kept[0], {"freeze_embeddings": True})):
        print(f"One OT+AT step with {size:,} tokens{', and frozen embeddings' if settings else ''}:", flush=True)
        in_processes([partial(timed_pass, "ours", whole | settings | {"vocab_size": size}, sample)])


def timed_translation(folder: Path, lines: list[str], is_stock: bool) -> float:
    """Times beam search in which each translation is as long as its source. Both sides use the same precision."""
    logging.getLogger("hf_zeroshot").setLevel(logging.ERROR)
    engine = open_engine(folder)
    end_at_source_length(engine.model)
    if is_stock:
        run = partial(generated, engine, source="de", target="en", max_new_tokens=128)
    else:
        translate = TextTranslator(engine).translate_checked
        run = partial(translate, src_lang="de", tgt_lang="en", beams=BEAMS, max_new_tokens=128, retries=False)
    run([_WARM_UP])
    began = now()
    run(lines)
    return now() - began


def timed_export(folder: Path, lines: list[str], is_stock: bool) -> float:
    import ctranslate2

    if is_stock:
        tokenizer = AutoTokenizer.from_pretrained(folder.with_name(str(WHOLE)), src_lang="deu_Latn")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = ctranslate2.Translator(str(folder), device, intra_threads=torch.get_num_threads())

        def run(texts: list[str]) -> object:
            sources = list(map(tokenizer.convert_ids_to_tokens, tokenizer(texts)["input_ids"]))
            prefixes, limits = [["eng_Latn"]] * len(texts), {"max_decoding_length": _EXPORT_TOKENS}
            results = model.translate_batch(sources, prefixes, beam_size=BEAMS, max_batch_size=32, **limits)
            return [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]
    else:
        settings = {"beams": BEAMS, "max_new_tokens": _EXPORT_TOKENS, "retries": False}
        run = partial(Translator(folder).translate_checked, src_lang="de", tgt_lang="en", **settings)
    run([_WARM_UP])
    began = now()
    run(lines)
    return now() - began


def _gigabytes(folder: Path) -> list[float]:
    return [sum(path.stat().st_size for path in folder.iterdir()) / 1e9]


def translation_rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    pieces, lines = learnt_pieces(options.root), validation_lines(options.root)[: options.sentences]
    folders = {size: scratch / str(size) for size in (WHOLE, *options.kept)}
    in_processes(
        [partial(write_checkpoint, "nllb", pieces, path, size) for size, path in folders.items()], options.jobs
    )
    for size in options.kept:
        yield "size on disk ÷ the whole model's: GB", size, _gigabytes(folders[size]), _gigabytes(folders[WHOLE])
    if "translation" in options.parts:
        systems = {str(size): partial(timed_translation, path, lines, False) for size, path in folders.items()}
        systems["stock"] = partial(timed_translation, folders[WHOLE], lines, True)
        results = in_turns(systems, options.rounds, options.jobs)
        for size in folders:
            yield "translate ÷ generate: seconds", size, results[str(size)], results["stock"]
    if "export" in options.parts and find_spec("ctranslate2"):
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(folders[WHOLE])).convert(str(scratch / "stock"), quantization="int8")
        systems = {"stock": partial(timed_export, scratch / "stock", lines, True)}
        for size in options.kept:
            export_model(str(folders[size]), scratch / f"int8-{size}", "ctranslate2", "int8")
            systems[str(size)] = partial(timed_export, scratch / f"int8-{size}", lines, False)
        results = in_turns(systems, options.rounds, options.jobs)
        for size in options.kept:
            yield "our int8 export ÷ CTranslate2's own: seconds", size, results[str(size)], results["stock"]


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="Multi30k's folder; by default it is downloaded")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument("--kept", type=int, nargs="+", default=[32_000, 90_000], help="sizes of trimmed vocabularies")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=int, default=6 if on_gpu else 1, help="multiplies the two training steps")
    parser.add_argument("--sentences", type=int, default=256 if on_gpu else 32, help="how many to translate")
    parser.add_argument("--jobs", type=int, default=1, help="processes at once, for a CPU with cores to spare")
    options = parser.parse_args()
    print(machine(), flush=True)
    if "profile" in options.parts:
        print_profiles(options)
    rows = list(training_rows(options)) if "training" in options.parts else []
    if {"translation", "export"} & set(options.parts):
        with tempfile.TemporaryDirectory() as scratch:
            rows += translation_rows(options, Path(scratch))
    table = [
        [
            title,
            f"{size:,}",
            ratio(*sides),
            *(f"{statistics.median(side):.2f}" if side else "no room" for side in sides),
        ]
        for title, size, *sides in rows
    ]
    print(tabulate(table, ["ratio", "our tokens", "median (range)", "ours", "theirs"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
