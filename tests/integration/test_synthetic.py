import shutil

import numpy as np
import pytest
import torch
from sacrebleu import corpus_chrf

from hf_zeroshot import Translator, ZeroShotTrainingArguments
from hf_zeroshot.data.batches import BatchSize
from hf_zeroshot.synthetic.kinds import Autoencoding, Denoising, Distillation, damaged
from hf_zeroshot.synthetic.pool import RealBatches, SyntheticPool
from hf_zeroshot.synthetic.teachers import EngineGenerator
from hf_zeroshot.training.synthetic_data import EmaTeacher, snapshot
from tests.recipes import assert_same_weights, largest_difference, lines_of, results_of
from tests.reference import plain_synthetic_loss
from tests.synthetic_runs import ALL_KINDS, backwards, first_synthetic_batches, from_the_baseline
from tests.tiny_models import load


@pytest.fixture(autouse=True)
def _small_identifier(monkeypatch):
    """Each run fits an identifier to the demo's languages, which a tenth of the usual text tells apart as well."""
    monkeypatch.setattr("hf_zeroshot.synthetic.pool._IDENTIFIER_SENTENCES", 200)


@pytest.fixture
def first_step(small_demo, tmp_path):
    def run(*overrides):
        trainer, seen = first_synthetic_batches(
            *from_the_baseline(small_demo, tmp_path, "training.logging_steps=1", *overrides)
        )
        return trainer, [batch for batch, _ in seen]

    return run


def test_each_kind_pairs_a_real_sentence_with_the_models_translation_of_its_partner(first_step, small_demo):
    trainer, batches = first_step(*ALL_KINDS, "data.zero_shot_directions=[[qab, qac]]")
    assert [batch.origin for batch in batches] == ["back_translation", "distillation", "distillation", "denoising"]
    text, translator = trainer.data_module.family.text_tokenizer.detokenize, Translator(small_demo / "zs")
    for batch, real_side, generated_side, other in ((batches[0], "y", "x", "qac"), (batches[1], "x", "y", "qab")):
        assert {(example.x.language, example.y.language) for example in batch.examples} == {("qab", "qac")}
        real, generated = ([getattr(e, side) for e in batch.examples] for side in (real_side, generated_side))
        partners = [text(sentence.as_source) for sentence in batch.teacher_sources]
        corpus = zip(
            *(lines_of(small_demo / "data" / f"train.qaa-{other}.{side}") for side in ("qaa", other)), strict=True
        )
        assert set(zip(partners, (text(sentence.as_source) for sentence in real), strict=True)) <= set(corpus)
        expected = translator.translate(partners, "qaa", generated[0].language, beams=1)
        assert [text(sentence.as_target) for sentence in generated] == expected
    denoised = batches[3].examples
    assert all(e.x.language == e.y.language for e in denoised) and any(e.x != e.y for e in denoised)
    assert trainer.state.log_history[0]["synthetic_kept"] > 0.9


def test_output_in_a_wrong_language_is_dropped_even_where_no_identifier_knows_it(first_step, small_demo):
    # The baseline rarely answers in the language asked for when it translates the target itself.
    trainer, batches = first_step("training.back_translation_ratio=1", "training.back_translation_from=target")
    logged = trainer.state.log_history[0]
    assert logged["synthetic_kept"] == pytest.approx(
        (logged["synthetic_kept_qab-qac"] + logged["synthetic_kept_qac-qab"]) / 2
    )
    assert logged["synthetic_kept"] < 0.6
    text = trainer.data_module.family.text_tokenizer.detokenize
    words = {
        code: set((small_demo / "data" / f"train.qaa-{code}.{code}").read_text().split()) for code in ("qab", "qac")
    }
    for source in (example.x for batch in batches for example in batch.examples):
        written = text(source.as_source).split()
        assert sum(word in words[source.language] for word in written) > len(written) / 3


def pool_of(corpus, kind, real):
    """Makes a pool for one round of 20 steps."""
    return SyntheticPool(corpus, [kind], ZeroShotTrainingArguments("unused", max_steps=20, seed=0), real)


class MostlySilent:
    """A generator that gives one good sentence in a round, and otherwise nothing."""

    formality = ()

    def __init__(self, translator):
        self.translator = translator

    def generate(self, texts, direction, formality):
        return self.translator.translate_checked([texts[0], *[""] * (len(texts) - 1)], *direction, beams=1)


def test_a_round_is_not_filled_by_repeating_the_few_rows_that_were_kept(first_step, small_demo, caplog):
    corpus = first_step()[0].data_module.corpus
    translator = Translator(small_demo / "zs")

    kind = Distillation(1, directions=[("qab", "qac")])
    pool = pool_of(corpus, kind, RealBatches(BatchSize(None, 4), 4))
    pool.renew(0, MostlySilent(translator), ())
    assert pool.kept == {"": 1 / 80, "_qab-qac": 1 / 80} and "only 1 of 80" in caplog.text
    assert [step for step in range(20) for _ in pool.batches(step, 0)] == [0, 10]


def test_the_teacher_is_a_mean_and_then_a_moving_average(tmp_path):
    student = torch.nn.Linear(1, 1, bias=False)

    def follow(teacher, steps):
        for step in steps:
            student.weight.data.fill_(step)
            teacher.follow(step, student, lambda: snapshot(student))
        return teacher.model and teacher.model.weight.item()

    teacher = EmaTeacher(span=4, needed_at=10, checkpoint=None)
    assert follow(teacher, range(6)) is None
    assert follow(teacher, [6, 7, 7, 8, 9]) == 7.5
    teacher.save(tmp_path)
    resumed = EmaTeacher(span=4, needed_at=10, checkpoint=tmp_path)
    assert follow(teacher, [10]) == follow(resumed, [10]) == 0.75 * 7.5 + 0.25 * 10


def test_a_teacher_of_one_step_is_the_model_itself_and_a_slower_one_is_not(small_demo, command, tmp_path):
    for span in (0, 1, 3):
        settings = [*ALL_KINDS, f"training.teacher_average_steps={span}", "training.synthetic_refresh_steps=2"]
        settings += ["training.max_tokens_per_batch=200", "training.eval_strategy=no"]
        command(
            "train",
            *from_the_baseline(small_demo, tmp_path / str(span), *settings, "training.max_steps=3", "data.test=null"),
        )
    assert_same_weights(tmp_path / "0", tmp_path / "1")
    assert largest_difference(tmp_path / "0", tmp_path / "3") > 1e-4


def test_under_lora_the_teacher_shares_the_base_weights_and_averages_only_the_adapter():
    student = torch.nn.ModuleDict(
        {"base": torch.nn.Linear(2, 2).requires_grad_(False), "adapter": torch.nn.Linear(2, 2)}
    )
    teacher = EmaTeacher(span=4, needed_at=0, checkpoint=None)
    teacher.follow(0, student, lambda: snapshot(student))
    assert teacher.model["base"].weight is student["base"].weight
    assert teacher.model["adapter"].weight.data_ptr() != student["adapter"].weight.data_ptr()


@pytest.mark.parametrize(
    "setting", ["training.bf16=true", "model.lora={r: 2}", "training.activation_checkpointing=true"]
)
def test_the_teacher_gives_the_plain_loss_with(setting, small_demo, tmp_path):
    settings = [*ALL_KINDS, setting, "training.use_cpu=true", "model.config={dropout: 0}"]
    trainer, seen = first_synthetic_batches(*from_the_baseline(small_demo, tmp_path, *settings))
    model = load(small_demo / "zs")[0]
    assert len(seen) == 4
    for batch, loss in seen:
        expected = plain_synthetic_loss(model, model, trainer.data_module.family, batch, 0.5, smoothing=0.1)
        assert loss.item() == pytest.approx(expected.item(), rel=0.05 if "bf16" in setting else 1e-4)


def test_autoencoding_takes_each_language_but_the_pivot_as_its_own_target(first_step):
    trainer, batches = first_step("training.autoencoding_ratio=2", "training.max_tokens_per_batch=null")
    examples = [example for batch in batches for example in batch.examples]
    assert [batch.origin for batch in batches] == ["autoencoding"] * 2
    assert all(example.x == example.y for example in examples)
    assert {example.y.language for example in examples} == {"qab", "qac"}
    assert trainer.state.log_history[0]["autoencoding_loss"] > 0


@pytest.mark.parametrize("kind", ["autoencoding", "denoising"])
def test_monolingual_text_is_used_for(kind, first_step, small_demo, tmp_path):
    # No training sentence has two words only.
    line = " ".join(lines_of(small_demo / "data" / "train.qaa-qab.qab")[0].split()[:2])
    (tmp_path / "mono.qab").write_text(f"{line}\n" * 4000, encoding="utf-8")
    for entries, expected in (("null", False), (f"[{{files: {{qab: {tmp_path}/mono.qab}}}}]", True)):
        trainer, (batch,) = first_step(
            f"training.{kind}_ratio=1",
            "training.synthetic_refresh_steps=1",
            "training.max_tokens_per_batch=null",
            "training.per_device_train_batch_size=60",
            f"data.monolingual={entries}",
            "data.filters.duplicates=false",
        )
        assert (
            line
            in {trainer.data_module.family.text_tokenizer.detokenize(example.y.as_target) for example in batch.examples}
        ) == expected


def test_a_language_with_only_monolingual_text_is_translated_and_trained_in_reverse(small_demo, tmp_path):
    settings = [
        "data.train=[{files: {qaa: train.qaa-qab.qaa, qab: train.qaa-qab.qab}}]",
        "data.monolingual=[{files: {qac: train.qaa-qac.qac}}]",
        *("data.test=null", "data.validation=null", "training.eval_strategy=no", "training.method=auto"),
        *(f"model.name_or_path={small_demo}/ot_at", "evaluation.baseline=false"),
    ]
    trainer, [(batch, _)] = first_synthetic_batches(*from_the_baseline(small_demo, tmp_path, *settings))
    text, translator = trainer.data_module.family.text_tokenizer.detokenize, Translator(small_demo / "ot_at")
    assert batch.origin == "back_translation" and not batch.teacher_sources
    assert {example.x.language for example in batch.examples} == {"qaa", "qab"}
    for example in batch.examples[:4]:
        real = text(example.y.as_target)
        assert real in lines_of(small_demo / "data" / "train.qaa-qac.qac")
        assert [text(example.x.as_source)] == translator.translate([real], "qac", example.x.language, (), beams=1)
    assert trainer.model.config.zeroshot["monolingual"] == ["qac"]


def test_synthetic_batches_have_the_length_of_the_real_ones_that_they_go_with(first_step):
    corpus, kind = first_step()[0].data_module.corpus, Autoencoding(1)
    real_lengths = np.random.default_rng(0).permutation(20).tolist()
    pool = pool_of(corpus, kind, RealBatches(BatchSize(200, 8), 20, real_lengths.__getitem__))
    pool.renew(0, None)
    batches = [pool.batches(step, 0)[0] for step in np.argsort(real_lengths).tolist()]
    lengths = [max(batch.input_ids.size(1), batch.labels.size(1)) for batch in batches]
    assert lengths == sorted(lengths) and lengths[0] < lengths[-1]


@pytest.mark.parametrize("kind", [Autoencoding(1), Denoising(1)])
def test_a_rounds_rows_do_not_depend_on_how_processes_divide_it(kind, first_step):
    corpus = first_step()[0].data_module.corpus
    route = kind.routes(corpus)[0]
    whole, first, second = (list(kind.real_rows(corpus, route, range(*ends), 0)) for ends in ((2, 9), (2, 5), (5, 9)))
    assert whole == first + second and len(whole) == 7


def test_retain_keeps_a_language_that_plain_fine_tuning_forgets(small_demo, command, tmp_path):
    only_qab = "data.train=[{files: {qaa: train.qaa-qab.qaa, qab: train.qaa-qab.qab}}]"
    settings = [only_qab, "data.test=null", "training.max_steps=50", "training.learning_rate=5e-3"]
    sources, agreement = lines_of(small_demo / "data" / "test.qaa"), {}
    before = Translator(small_demo / "zs").translate(sources, "qaa", "qac", beams=1)
    for retained in ("[]", "[qac]"):
        folder = tmp_path / str(len(retained))
        command("train", *from_the_baseline(small_demo, folder, *settings, f"data.retain={retained}"))
        after = Translator(folder).translate(sources, "qaa", "qac", beams=1)
        agreement[retained] = corpus_chrf(after, [before]).score
    assert agreement["[]"] < 50 and agreement["[qac]"] > 75


@pytest.mark.parametrize(("language", "cause"), [("qab", "training data has too"), ("fi", "can't write")])
def test_a_language_that_can_not_be_retained_is_refused(language, cause, small_demo, command, tmp_path):
    assert (
        cause
        in command("train", *from_the_baseline(small_demo, tmp_path / "run", f"data.retain=[{language}]"), expect=2).err
    )
    assert not list(tmp_path.glob("run/*"))


def test_noise_keeps_most_tokens_near_their_places():
    noisy = damaged(list(range(1, 2001)), 0, np.random.default_rng(0))
    kept = [token for token in noisy if token]
    assert len(kept) == pytest.approx(1400, rel=0.05) and kept != sorted(kept) and np.diff(kept).min() >= -2


def test_distillation_teaches_an_untrained_direction(small_demo, command, tmp_path):
    settings = [
        "training.max_steps=60",
        "training.learning_rate=2e-3",
        "training.distillation_ratio=1",
        "training.distillation_teacher_share=0.8",
        "training.synthetic_refresh_steps=30",
    ]
    command(
        "train",
        *from_the_baseline(
            small_demo, tmp_path, *settings, "decoding.beams=1", "evaluation.representation_sentences=0"
        ),
    )
    assert (
        results_of(tmp_path)["summary"]["zero_shot"]["bleu"]
        > results_of(small_demo / "zs")["summary"]["zero_shot"]["bleu"] + 10
    )


def test_a_resume_in_the_middle_of_a_round_is_exact(small_demo, command, tmp_path, monkeypatch):
    settings = [
        *ALL_KINDS,
        "training.autoencoding_ratio=0.5",
        "training.max_tokens_per_batch=200",
        "training.eval_strategy=no",
        "training.max_steps=6",
        "training.save_steps=2",
        "training.synthetic_refresh_steps=4",
        "data.test=null",
    ]
    command("train", *from_the_baseline(small_demo, tmp_path / "unbroken", *settings))
    shutil.copytree(tmp_path / "unbroken", tmp_path / "run", ignore=lambda folder, _: ["checkpoint-4", "checkpoint-6"])
    (tmp_path / "run" / "model.safetensors").unlink()
    # Two steps barely change the model, so writing the first round again would give the same pairs.
    renewed, renew = [], SyntheticPool.renew
    monkeypatch.setattr(SyntheticPool, "renew", lambda pool, step, *by: renewed.append(step) or renew(pool, step, *by))
    assert "checkpoint-2" in command("train", *from_the_baseline(small_demo, tmp_path / "run", *settings)).err
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert renewed == [2, 4, 4]  # only the real rows of autoencoding are drawn again at step 2


@pytest.mark.parametrize("name", ["marian", "mbart25", "nllb", "t5", "llama", "gemma2", "target_tag", "encoder"])
def test_every_kind_gives_the_plain_loss_in_each_kind_of_model(name, checkpoint, recipe, monkeypatch):
    # A random model writes nothing that selection would keep, so each sentence backwards stands in for that.
    monkeypatch.setattr(EngineGenerator, "generate", backwards)
    model = (
        ["model.encoder_tag=target"]
        if name == "target_tag"
        else [f"model.name_or_path={checkpoint(name)}", "model.config={}"]
    )
    kinds = ["back_translation", "distillation", "distillation", "denoising", "autoencoding"]
    if name not in ("target_tag", "encoder"):
        model.append("data.retain=[it]")
        kinds.append("retention")
    settings = [*model, *ALL_KINDS, "training.autoencoding_ratio=1", "training.disable_dropout=true"]
    trainer, seen = first_synthetic_batches(recipe, *settings)
    assert [batch.origin for batch, _ in seen] == kinds
    trainer.model.eval()  # A new model is left in training mode, with its dropout back.
    for batch, loss in seen:
        share = 1.0 if batch.origin == "retention" else 0.5
        expected = plain_synthetic_loss(trainer.model, trainer.model, trainer.data_module.family, batch, share)
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)


def test_generating_without_an_untrained_direction_is_refused(recipe, command):
    assert (
        "no untrained direction"
        in command("train", recipe, "data.zero_shot_directions=[]", "training.distillation_ratio=1", expect=2).err
    )
