"""Scores, early stops and batches, for both engines."""

from functools import cache

import pytest
import torch

from hf_zeroshot.common.errors import RunError
from hf_zeroshot.decoding.batching import generate
from hf_zeroshot.decoding.ctranslate2_engine import CTranslate2Engine
from hf_zeroshot.decoding.hypotheses import resolved_config
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.models import memory as footprint
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.shipping.ctranslate2_conversion import write_ctranslate2
from tests.recipes import lines_of
from tests.tiny_models import load

# Changes nothing here, but only `generate` knows it.
THROUGH_GENERATE = {"max_time": 1000.0}


@pytest.fixture(scope="module")
def engine(checkpoint, tmp_path_factory):
    @cache
    def make(name, kind="model"):
        model, tokenizer = load(checkpoint(name))
        family = detect_family(model.config, tokenizer)
        if kind != "export":
            return ModelEngine(model, family)
        folder = tmp_path_factory.mktemp("export") / name
        write_ctranslate2(model, family, folder, None)
        return CTranslate2Engine(folder, family, torch.device("cpu"))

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


@pytest.mark.parametrize("name", ["nllb", "mbart25", "t5", "qwen2"])
@pytest.mark.parametrize("kind", ["model", "generate", "export"])
@pytest.mark.parametrize("n_best", [1, 3])
def test_a_score_is_the_mean_log_probability_of_the_tokens(name, kind, n_best, engine, texts):
    settings = {"max_length": 9, "length_penalty": 0.6} | (THROUGH_GENERATE if kind == "generate" else {})
    for text, found in zip(texts, hypotheses(engine(name, kind), texts, settings, n_best=n_best), strict=True):
        assert len({tuple(hypothesis.ids) for hypothesis in found}) == n_best
        for hypothesis in found:
            expected = mean_log_probability(engine(name), text, hypothesis.ids)
            assert hypothesis.log_probability == pytest.approx(expected, abs=5e-3)
            assert hypothesis.ended == (hypothesis.ids[-1] == engine(name).family.eos_id)


@pytest.mark.parametrize("name", ["nllb", "qwen2"])
@pytest.mark.parametrize("kind", ["model", "generate", "export"])
@pytest.mark.parametrize("beams", [1, 2])
def test_an_output_that_goes_astray_is_stopped(name, kind, beams, engine, texts):
    family = engine(name).family
    # CTranslate2 fills its beams with suppressed tokens if too few are left.
    allowed = {40, 41} if kind == "export" else {40}
    others = sorted(set(range(family.vocabulary_size)) - allowed - set(family.template.prompt("fr")[1:]))
    settings = {"max_length": 60, "num_beams": beams, "suppress_tokens": others}
    settings |= THROUGH_GENERATE if kind == "generate" else {}
    whole = hypotheses(engine(name, kind), texts, settings, stop_early=False)
    stopped = hypotheses(engine(name, kind), texts, settings)
    assert "loop" not in {best.stop for (best,) in whole}
    assert any(best.stop == "loop" and len(best.ids) < 30 for (best,) in stopped)
    if beams == 1:
        assert all(long.ids[: len(short.ids)] == short.ids for (long,), (short,) in zip(whole, stopped, strict=True))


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
    assert [best.ids for (best,) in found] == [best.ids for (best,) in expected]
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
