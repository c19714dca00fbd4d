"""What tests of synthetic pairs share."""

from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.models.batch import BATCH_KEY
from hf_zeroshot.recipe.files import load_recipe
from hf_zeroshot.runs.arguments import training_arguments
from hf_zeroshot.runs.train import TrainingJob

ALL_KINDS = [
    "training.back_translation_ratio=0.5",
    "training.distillation_ratio=1.5",
    "training.distillation_teacher_share=0.5",
    "training.denoising_ratio=0.5",
    "training.back_translation_teacher_share=0.5",
    "training.teacher_average_steps=3",
    "training.synthetic_start_step=0",
]


def from_the_baseline(small_demo, output_dir, *overrides):
    return [
        small_demo / "zs" / "recipe.yaml",
        f"model.name_or_path={small_demo}/zs",
        f"training.output_dir={output_dir}",
        "data.stable_splits=false",  # or each run would score the baseline's test set too
        "training.alignment_start_step=0",
        "training.synthetic_start_step=0",
        "training.warmup_steps=0",
        "training.lr_scheduler_type=linear",
        "training.lr_scheduler_kwargs=null",
        *overrides,
    ]


def first_synthetic_batches(path, *overrides):
    """The trainer, and each synthetic batch of its first step with the loss that it gave."""
    recipe = load_recipe(
        path, [*overrides, "training.max_steps=1", "training.learning_rate=0", "training.save_strategy='no'"]
    )
    trainer, seen = TrainingJob(recipe, training_arguments(recipe)).trainer, []
    compute_loss = trainer.compute_loss

    def noting(model, inputs, **keywords):
        loss = compute_loss(model, inputs, **keywords)
        if inputs[BATCH_KEY].origin != "real":
            seen.append((inputs[BATCH_KEY], loss.detach()))
        return loss

    trainer.compute_loss = noting
    trainer.train()
    return trainer, seen


def backwards(_generator, texts, _direction, _formality):
    """Takes the place of `EngineGenerator.generate` for a random model, which writes nothing that selection keeps."""
    return [Translation(" ".join(text.split()[::-1]), frozenset()) for text in texts]
