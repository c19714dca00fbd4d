import shutil

import numpy as np
import pytest
import torch

from hf_zeroshot.data.noise import damaged
from hf_zeroshot.models.family import Sentence
from hf_zeroshot.recipe import load_recipe
from hf_zeroshot.training.synthetic import Job, SyntheticData
from hf_zeroshot.training.teacher import AveragedTeacher
from hf_zeroshot.workflows.arguments import training_arguments
from hf_zeroshot.workflows.training_job import build_trainer
from tests.recipes import assert_same_weights, history_of, largest_difference, lines_of, results_of
from tests.stand_ins import FAMILIES

ALL_KINDS = [
    "training.back_translation_ratio=0.5",
    "training.distillation_ratio=1.5",
    "training.distillation_teacher_share=0.5",
    "training.denoising_ratio=0.5",
    "training.back_translation_teacher_share=0.5",
    "training.teacher_average_steps=3",
]


def from_the_baseline(small_demo, output_dir, *overrides):
    return [
        small_demo / "zs" / "recipe.yaml",
        f"model.name_or_path={small_demo}/zs",
        f"training.output_dir={output_dir}",
        "training.alignment_start_step=0",
        "training.warmup_steps=0",
        "training.lr_scheduler_type=linear",
        "training.lr_scheduler_kwargs=null",
        *overrides,
    ]


@pytest.fixture
def pool(small_demo, tmp_path):
    def generate(*overrides):
        path, *rest = from_the_baseline(small_demo, tmp_path, "training.synthetic_refresh_steps=1", *overrides)
        recipe = load_recipe(path, rest)
        trainer = build_trainer(recipe, training_arguments(recipe))[0]
        trainer.get_train_dataloader()
        trainer._synthetic.prepare(0, trainer._decoding_model)
        return trainer._synthetic

    return generate


def test_each_kind_pairs_a_real_sentence_with_a_made_one(pool, small_demo):
    synthetic = pool(*ALL_KINDS, "data.zero_shot_directions=[[qab, qac]]")
    text = synthetic._family.detokenize
    real = {code: set(lines_of(small_demo / "data" / f"train.qaa-{code}.{code}")) for code in ("qab", "qac")}
    back, distilled, denoised = synthetic._pool.values()
    assert {(x.language, y.language, t.language, text(y.as_target) in real["qac"]) for x, y, t in back} == {
        ("qab", "qac", "qaa", True)
    }
    assert {(x.language, y.language, t.language, text(x.as_source) in real["qab"]) for x, y, t in distilled} == {
        ("qab", "qac", "qaa", True)
    }
    assert {(x.language, y.language) for x, y in denoised} == {(code, code) for code in ("qaa", "qab", "qac")}
    assert [kind for kind, _ in synthetic.batches(0, 0)] == [
        "back_translation",
        "distillation",
        "distillation",
        "denoising",
    ]
    assert synthetic.kept_share > 0.9


def test_output_in_the_wrong_language_or_copied_is_dropped(pool):
    # The baseline rarely answers in the language asked for when it translates the target itself.
    synthetic = pool("training.back_translation_ratio=1", "training.back_translation_from=target")
    assert synthetic.kept_share < 0.6
    real, other = synthetic._corpus.language_sample("qab", 2)[0], synthetic._corpus.language_sample("qac", 2)[0]
    assert synthetic._is_usable(real, other, real)
    assert not synthetic._is_usable(real, other, Sentence("qaa", other.as_source, other.as_target))


def test_a_loop_is_dropped_unless_the_real_sentence_has_one_too(pool):
    synthetic = pool("training.distillation_ratio=1")
    real, generated, origin = synthetic._pool["distillation"][0]

    def looping(sentence):
        ids = [*sentence.as_target, *sentence.as_target[-3:]]
        return Sentence(sentence.language, ids, ids)

    assert not synthetic._is_usable(real, looping(generated), origin)
    assert synthetic._is_usable(looping(real), looping(generated), origin)


def test_the_teacher_is_a_mean_and_then_a_moving_average(tmp_path):
    student = torch.nn.Linear(1, 1, bias=False)

    def follow(teacher, steps):
        for step in steps:
            student.weight.data.fill_(step)
            teacher.follow(step, lambda: student)
        return teacher.model and teacher.model.weight.item()

    teacher = AveragedTeacher(span=4, needed_at=10, checkpoint=None)
    assert follow(teacher, range(6)) is None
    assert follow(teacher, [6, 7, 7, 8, 9]) == 7.5
    teacher.save(tmp_path)
    resumed = AveragedTeacher(span=4, needed_at=10, checkpoint=tmp_path)
    assert follow(teacher, [10]) == follow(resumed, [10]) == 0.75 * 7.5 + 0.25 * 10


def test_a_teacher_of_one_step_is_the_model_itself_and_a_slower_one_is_not(small_demo, command, tmp_path):
    for span in (0, 1, 3):
        settings = [*ALL_KINDS, f"training.teacher_average_steps={span}", "training.synthetic_refresh_steps=2"]
        command(
            "train",
            *from_the_baseline(small_demo, tmp_path / str(span), *settings, "training.max_steps=3", "data.test=null"),
        )
    assert_same_weights(tmp_path / "0", tmp_path / "1")
    assert largest_difference(tmp_path / "0", tmp_path / "3") > 1e-4


@pytest.mark.parametrize("setting", ["training.bf16=true", "model.lora={r: 2}", "training.gradient_checkpointing=true"])
def test_the_teacher_works_with(setting, small_demo, command, tmp_path):
    steps = ["training.max_steps=2", "training.logging_steps=2", "training.synthetic_refresh_steps=1"]
    command(
        "train",
        *from_the_baseline(
            small_demo, tmp_path, *ALL_KINDS, *steps, setting, "training.use_cpu=true", "data.test=null"
        ),
    )
    assert history_of(tmp_path)[0]["distillation_loss"] > 0


def test_on_a_chain_generation_follows_trained_directions(pool):
    synthetic = pool("training.distillation_ratio=1")
    links = [("cs", "en"), ("en", "de"), ("de", "fr")]
    synthetic._corpus = type("Chain", (), {"directions": links + [link[::-1] for link in links]})
    assert synthetic._job("distillation", ("cs", "fr")) == Job("cs", "en", ("en", "de", "fr"))
    assert synthetic._job("back_translation", ("fr", "en")) == Job("en", "de", ("de", "fr"))


def test_monolingual_text_is_denoised(pool, small_demo, tmp_path):
    line = lines_of(small_demo / "data" / "train.qaa-qab.qab")[0].rstrip(".")
    (tmp_path / "mono.qab").write_text(f"{line}\n" * 4000, encoding="utf-8")
    synthetic = pool("training.denoising_ratio=1", f"data.monolingual=[{{files: {{qab: {tmp_path}/mono.qab}}}}]")
    assert line in {synthetic._family.detokenize(y.as_target) for _, y in synthetic._pool["denoising"]}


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


def test_a_resume_in_the_middle_of_a_round_is_exact(small_demo, command, tmp_path):
    settings = [
        *ALL_KINDS,
        "training.max_steps=6",
        "training.save_steps=2",
        "training.synthetic_refresh_steps=4",
        "data.test=null",
    ]
    command("train", *from_the_baseline(small_demo, tmp_path / "unbroken", *settings))
    shutil.copytree(tmp_path / "unbroken", tmp_path / "run", ignore=lambda folder, _: ["checkpoint-4", "checkpoint-6"])
    (tmp_path / "run" / "model.safetensors").unlink()
    assert "checkpoint-2" in command("train", *from_the_baseline(small_demo, tmp_path / "run", *settings)).err
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("name", [*FAMILIES, "target_tag"])
def test_every_kind_runs_in_every_family(name, checkpoint, recipe, command, tmp_path, monkeypatch):
    # A random model writes nothing that the filters would keep.
    monkeypatch.setattr(SyntheticData, "_is_usable", lambda *_: True)
    model = (
        ["model.encoder_tag=target"]
        if name == "target_tag"
        else [f"model.name_or_path={checkpoint(name)}", "model.config={}"]
    )
    command(
        "train",
        recipe,
        *model,
        *ALL_KINDS,
        "training.agreement_weight=0.1",
        "training.max_steps=2",
        "training.logging_steps=2",
        "training.synthetic_refresh_steps=2",
    )
    assert all(
        history_of(tmp_path / "run")[0][f"{kind}_loss"] > 0
        for kind in ("back_translation", "distillation", "denoising")
    )


def test_generating_without_an_untrained_direction_is_refused(recipe, command):
    assert (
        "no untrained direction"
        in command("train", recipe, "data.zero_shot_directions=[]", "training.distillation_ratio=1", expect=2).err
    )
