import shutil

import pytest

from hf_zeroshot import Translator, ZeroShotTrainingArguments
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.shipping.export import export_model
from hf_zeroshot.synthetic import teachers as external_teacher
from tests.recipes import assert_same_weights, lines_of
from tests.synthetic_runs import first_synthetic_batches


@pytest.fixture
def teacher(small_demo, tmp_path):
    """A copy with a file of its own, so that nothing has been kept for it yet."""
    copy = shutil.copytree(small_demo / "zs", tmp_path / "teacher", ignore=shutil.ignore_patterns("checkpoint-*"))
    (copy / "origin.txt").write_text(str(tmp_path))
    return copy


@pytest.fixture
def student(small_demo, tmp_path):
    """Random weights and another vocabulary, so only the teacher can write a pair that passes the filters."""
    return [
        small_demo / "zs" / "recipe.yaml",
        f"training.output_dir={tmp_path}/run",
        "model.vocab_size=250",
        "data.test=null",
        "training.eval_strategy=no",
        "training.max_tokens_per_batch=300",
        "training.alignment_start_step=0",
        "training.distillation_ratio=1",
        "training.synthetic_refresh_steps=2",
    ]


@pytest.mark.parametrize("is_export", [False, True])
def test_the_targets_are_the_teachers_translations(is_export, teacher, student, small_demo, tmp_path):
    if is_export:
        export_model(str(teacher), teacher := tmp_path / "export", "ctranslate2", None)
    trainer, [(batch, _)] = first_synthetic_batches(
        *student, f"training.teacher={teacher}", "data.zero_shot_directions=[[qab, qac]]"
    )
    text = trainer.data_module.family.text_tokenizer.detokenize
    real = zip(*(lines_of(small_demo / "data" / f"train.qaa-qab.{side}") for side in ("qab", "qaa")), strict=True)
    pivots = [text(sentence.as_source) for sentence in batch.teacher_sources]
    assert set(zip((text(example.x.as_source) for example in batch.examples), pivots, strict=True)) <= set(real)
    expected = Translator(teacher).translate(pivots, "qaa", "qac", beams=1)
    assert len(expected) > 3 and [text(example.y.as_target) for example in batch.examples] == expected


def test_a_second_run_does_not_open_the_teacher_until_its_files_change(
    teacher, student, command, tmp_path, monkeypatch
):
    opened, open_engine = [], external_teacher.open_engine
    monkeypatch.setattr(external_teacher, "open_engine", lambda *given: opened.append(1) or open_engine(*given))
    train = ["train", *student, f"training.teacher={teacher}", "training.max_steps=3"]
    command(*train)
    command(*train, f"training.output_dir={tmp_path}/second")
    assert len(opened) == 1
    assert_same_weights(tmp_path / "run", tmp_path / "second")
    with (teacher / "generation_config.json").open("a") as settings:
        settings.write("\n")
    command(*train, f"training.output_dir={tmp_path}/third")
    assert len(opened) == 2


def test_the_cache_of_a_hub_teacher_follows_its_commit(teacher, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--us--teacher"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    revisions = []
    for commit in ("a" * 40, "b" * 40):
        shutil.copytree(teacher, repository / "snapshots" / commit)
        (repository / "refs" / "main").write_text(commit)
        revisions.append(external_teacher._revision("us/teacher"))
    assert revisions == [("us/teacher", "a" * 40), ("us/teacher", "b" * 40)]


def test_the_teacher_gets_the_tags_that_the_recipe_chose_and_it_has(checkpoint):
    def teacher(**tags):
        args = ZeroShotTrainingArguments(
            "unused", teacher=str(checkpoint("nllb")), teacher_languages=tags, distillation_ratio=1, use_cpu=True
        )
        return external_teacher.ExternalTeacher(args, [("en", "qaa"), ("en", "fr")])

    with pytest.raises(UsageError, match="qaa"):
        teacher()
    mapped = teacher(qaa="deu_Latn", fr="fr_only_the_student_has")
    assert (
        mapped.generate(["ta na"], ("en", "qaa"), None)[0].text
        == mapped.generate(["ta na"], ("en", "de"), None)[0].text
    )


def test_a_teacher_that_cannot_teach_is_refused_before_the_first_step(teacher, student, recipe, command, tmp_path):
    asked = ["train", recipe, f"training.teacher={teacher}"]
    assert "Set distillation_ratio" in command(*asked, expect=2).err
    assert (
        "training.teacher: This model does not know" in command(*asked, "training.distillation_ratio=1", expect=2).err
    )
    assert not (tmp_path / "run" / "recipe.yaml").exists()
    (teacher / "model.safetensors").write_bytes(b"cut")
    late = ["training.alignment_start_step=2", "training.save_steps=1"]
    assert "training.teacher:" in command("train", *student, *late, f"training.teacher={teacher}", expect=2).err
    assert not list((tmp_path / "run").glob("checkpoint-*"))
