"""Scores, early stops and batches, for both engines."""

import os
import pty
import shutil
import subprocess
import sys
from functools import cache

import ctranslate2
import pytest
import torch

from hf_zeroshot import Translator
from hf_zeroshot.common.errors import RunError, UsageError
from hf_zeroshot.decoding.batching import generate
from hf_zeroshot.decoding.exported import DESCRIPTION
from hf_zeroshot.decoding.hypotheses import resolved_config
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.models import memory as footprint
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.shipping.export import export_model
from tests.recipes import lines_of
from tests.tiny_models import load

# Changes nothing here, but only `generate` knows it.
THROUGH_GENERATE = {"max_time": 1000.0}


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("export") / name
        export_model(str(checkpoint(name)), folder, "ctranslate2")
        return folder

    return make


@pytest.fixture(scope="module")
def engine(checkpoint, exported):
    @cache
    def make(name, kind="model"):
        if kind == "export":
            return open_engine(exported(name), "cpu")
        model, tokenizer = load(checkpoint(name))
        return ModelEngine(model, detect_family(model.config, tokenizer))

    return make


@pytest.fixture(scope="module")
def texts(corpus):
    return lines_of(corpus / "test.de")[:6]


def hypotheses(engine, texts, settings, **options):
    config = resolved_config(engine.generation_config, engine.family, {"num_beams": 1, **settings})
    config.forced_eos_token_id = None
    return generate(engine, engine.family.text_tokenizer.sentences(texts, "de"), "fr", config, **options)


def mean_log_probability(engine, text, ids):
    family = engine.family
    # Where another token ended the output, the family's own was added.
    ids = ids[:-1] if set(ids[-2:-1]) & set(family.template.end_ids([family.tokenizer.eos_token_id])) else ids
    source, prompt = (
        family.template.encoder_input(family.text_tokenizer.sentences([text], "de")[0], "fr"),
        family.template.prompt("fr"),
    )
    if engine.model.config.is_encoder_decoder:
        inputs = {"input_ids": [source], "decoder_input_ids": [prompt + ids[:-1]]}
    else:
        inputs = {"input_ids": [source + prompt + ids[:-1]]}
    logits = engine.model(**{name: torch.tensor(rows) for name, rows in inputs.items()}).logits[0, -len(ids) :]
    return logits.log_softmax(1)[range(len(ids)), ids].mean().item()


@pytest.mark.parametrize(
    ("name", "beams"), [("nllb", 1), ("nllb", 3), ("mbart25", 3), ("t5", 1), ("qwen2", 1), ("qwen2", 3), ("encoder", 3)]
)
@pytest.mark.parametrize("kind", ["model", "generate", "export"])
def test_a_score_is_the_mean_log_probability_of_the_tokens(name, kind, beams, engine, texts):
    settings = {"max_length": 9, "length_penalty": 0.6, "num_beams": beams}
    settings |= THROUGH_GENERATE if kind == "generate" else {}
    for text, best in zip(texts, hypotheses(engine(name, kind), texts, settings), strict=True):
        assert best.log_probability == pytest.approx(mean_log_probability(engine(name), text, best.ids), abs=5e-3)
        assert (best.stop == "end") == (best.ids[-1] == engine(name).family.eos_id)


@pytest.mark.parametrize(("name", "beams"), [("nllb", 1), ("nllb", 2), ("qwen2", 1)])
@pytest.mark.parametrize("kind", ["model", "generate", "export"])
def test_an_output_that_goes_astray_is_stopped(name, kind, beams, engine, texts):
    family = engine(name).family
    # CTranslate2 fills its beams with suppressed tokens if too few are left.
    allowed = {40, 41} if kind == "export" else {40}
    others = sorted(set(range(family.vocabulary_size)) - allowed - set(family.template.prompt("fr")[1:]))
    settings = {"max_length": 36, "num_beams": beams, "suppress_tokens": others}
    settings |= THROUGH_GENERATE if kind == "generate" else {}
    whole = hypotheses(engine(name, kind), texts, settings, stop_early=False)
    stopped = hypotheses(engine(name, kind), texts, settings)
    assert "loop" not in {best.stop for best in whole}
    assert any(best.stop == "loop" and len(best.ids) < 30 for best in stopped)
    if beams == 1:
        assert all(long.ids[: len(short.ids)] == short.ids for long, short in zip(whole, stopped, strict=True))


@pytest.mark.parametrize("name", ["nllb", "llama"])
def test_a_batch_that_runs_out_of_memory_is_halved(name, engine, texts):
    engine, sizes = engine(name), []
    expected = hypotheses(engine, texts, {"max_length": 6})

    def run_out_above(rows):
        def hook(module, inputs):
            sizes.append(len(inputs[0]))
            if sizes[-1] > rows:
                raise torch.OutOfMemoryError("CUDA out of memory")

        return engine.model.get_decoder().embed_tokens.register_forward_pre_hook(hook)

    with run_out_above(2):
        found = hypotheses(engine, texts, {"max_length": 6})
    assert [best.ids for best in found] == [best.ids for best in expected]
    assert [size for size in sizes if size > 2] == [6, 3]
    with run_out_above(1), pytest.raises(RunError, match=r"even one sentence.*fewer beams than 2"):
        hypotheses(engine, texts, {"max_length": 6, "num_beams": 2})


def test_a_batch_follows_the_free_memory_and_the_beams_unless_its_size_is_given(engine, texts, monkeypatch):
    engine = engine("nllb")

    def first_batch(free, beams=1, **options):
        monkeypatch.setattr(footprint, "free_bytes", lambda device: free)
        sizes = []
        hook = engine.model.get_decoder().embed_tokens.register_forward_pre_hook
        with hook(lambda module, inputs: sizes.append(len(inputs[0]))):
            hypotheses(engine, texts * 8, {"max_length": 3, "num_beams": beams}, **options)
        return sizes[0]

    assert 48 == first_batch(10**9) > first_batch(2 * 10**6) > first_batch(2 * 10**6, beams=4) > first_batch(0) == 1
    assert first_batch(0, batch_size=5) == 5


@pytest.mark.parametrize(
    "name",
    [
        "nllb",
        "m2m100",
        "small100",
        "marian",
        "mbart25",
        "t5",
        "madlad",
        "qwen2",
        "llama",
        "gemma3_text",
        "gpt2",
        "encoder",
    ],
)
def test_an_exports_own_tokenizer_and_template_equal_those_of_transformers(name, engine, texts):
    ours, stock = engine(name, "export").family, engine(name).family
    texts = [*texts, "It 's a </s> , isn't it ? __fr__ >>de<<", "Łódź, m² 東京 👍", ""]
    sentences = stock.text_tokenizer.sentences(texts, "de")
    assert ours.text_tokenizer.sentences(texts, "de") == sentences
    for sentence in sentences:
        assert ours.template.encoder_input(sentence, "fr") == stock.template.encoder_input(sentence, "fr")
        assert ours.text_tokenizer.detokenize(sentence.as_target) == stock.text_tokenizer.detokenize(sentence.as_target)
    last_row = [stock.vocabulary_size - 1]
    assert ours.text_tokenizer.detokenize(last_row) == stock.text_tokenizer.detokenize(last_row)
    assert ours.template.prompt("fr") == stock.template.prompt("fr")
    assert ours.template.end_ids([]) == stock.template.end_ids([])
    for fact in ("known_languages", "max_positions", "vocabulary_size", "pad_id"):
        assert getattr(ours, fact) == getattr(stock, fact)


def test_an_export_answers_a_terminal_line_by_line_without_torch_or_transformers(exported, texts, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'datasets', 'pandas']));"
        "import hf_zeroshot.documents.server; from hf_zeroshot.cli import main; main()"
    )
    arguments = [sys.executable, "-c", script, "translate", exported("nllb"), "--from", "de", "--to", "fr"]
    # An export of version 0.3 has no description.
    old = Translator(shutil.copytree(exported("nllb"), tmp_path / "old", ignore=shutil.ignore_patterns(DESCRIPTION)))
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(arguments, stdin=terminal, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in texts[:2]:
            os.write(keyboard, f"{line}\n".encode())
            assert process.stdout.readline() == old.translate([line], "de", "fr")[0] + "\n"
        os.write(keyboard, b"\x04")
    assert process.returncode == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that CTranslate2 can't use")
def test_an_export_falls_back_to_the_cpu_unless_the_gpu_was_named(exported, monkeypatch, caplog):
    folder = exported("nllb")
    with pytest.raises(UsageError, match="no device 'cuda'"):
        Translator(folder, "cuda")
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 1)
    assert open_engine(folder).device == "cpu"
    assert len(caplog.messages) == 1 and "pip install nvidia-cublas-cu12" in caplog.text
    with pytest.raises(UsageError, match=r"nvidia-cublas-cu12.*--device cpu"):
        Translator(folder, "cuda")
