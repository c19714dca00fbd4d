"""Two real processes against one."""

import json
import socket
import subprocess
import sys

import pytest
import torch

from hf_zeroshot.data.batches import BatchPlan
from tests.recipes import (
    ROOT,
    assert_same_weights,
    fine_tuning,
    history_of,
    largest_difference,
    lines_of,
    results_of,
    tiny_recipe,
    write_recipe,
)
from tests.synthetic_runs import ALL_KINDS, from_the_baseline

SGD = ["training.optim=sgd", "training.learning_rate=0.1", "training.logging_steps=1"]
LAYERDROP = ["model.config.encoder_layerdrop=0.4", "model.config.decoder_layerdrop=0.4"]
TERMS = [f"training.{term}_weight=0.5" for term in ("ot", "ot_relative", "agreement", "sra", "crossconst")]
CASES = {
    "ce": [],
    "terms": [*TERMS, "training.agreement_fraction=0.3", "training.alignment_start_step=1"],
    "layerdrop": [
        "training.ot_weight=0.5",
        "training.agreement_weight=0.5",
        *LAYERDROP,
        "training.activation_checkpointing=true",
        "training.activation_checkpointing_kwargs={use_reentrant: false}",
    ],
    "rows": ["training.ot_weight=0.5", "training.max_tokens_per_batch=null", "training.per_device_train_batch_size=50"],
    "shared": ["training.denoising_ratio=1.5", "training.autoencoding_ratio=0.5", "training.synthetic_start_step=0"],
}
# Settings that DDP's reducer can't follow as they stand.
UNSAFE = ["training.activation_checkpointing_kwargs={use_reentrant: true}", "training.ddp_find_unused_parameters=false"]
# The encoder's top layer has no gradient before the second stage.
TWO_STAGES = [
    "model.config={d_model: 16, decoder_attention_heads: 2}",
    "model.freeze_encoder=1",
    "training.alignment_start_step=2",
    "training.ot_weight=0.5",
]
# An epoch has fewer than 16 steps.
STOPPED = [*SGD, *LAYERDROP, "training.max_steps=19", "training.alignment_start_step=12", "training.ot_weight=0.1"]


def launch(config, *arguments):
    """Runs `accelerate launch`, and returns what it printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        ROOT / "recipes" / "accelerate" / f"{config}.yaml",
    ]
    command = [*launcher, "--main_process_port", str(port), *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


CONTRASTIVE = [
    *SGD,
    "training.cl_weight=1",
    "training.max_tokens_per_batch=null",
    "model.config.dropout=0",
    "training.max_steps=2",
]
SYNTHETIC = [
    *SGD,
    *ALL_KINDS,
    "training.max_steps=3",
    "training.synthetic_refresh_steps=2",
    "decoding.beams=1",
    "data.test.0.lines=:7",
]
DECODER_ONLY = [
    *(f"training.{term}_weight=0.5" for term in ("ot", "agreement", "crossconst")),
    *(f"training.{kind}_ratio=0.25" for kind in ("distillation", "denoising")),
    "data.retain=[it]",
    "evaluation.validation_sentences=2",
    "training.max_steps=2",
    "training.learning_rate=0.01",
]


def evaluating(model, output):
    return [
        "evaluate",
        model,
        model / "recipe.yaml",
        "decoding.beams=1",
        "data.test.0.lines=:7",
        "--output-dir",
        output,
    ]


@pytest.fixture(scope="module")
def in_two_processes(made_once, corpus, checkpoint, small_demo, trained):
    def build(folder):
        recipe = write_recipe(folder / "tiny.yaml", tiny_recipe(corpus, folder))
        cases = {name: [*SGD, *settings] for name, settings in CASES.items()} | {"cl": CONTRASTIVE, "stopped": STOPPED}
        cases["layerdrop"] += UNSAFE
        cases["two_stages"] = [*SGD, *fine_tuning(checkpoint("xlm-roberta")), *TWO_STAGES]
        cases["unequal"] = [*SGD, *CASES["shared"], *LAYERDROP, "training.ddp_bucket_cap_mb=1"]
        cases["decoder_only"] = [*SGD, *fine_tuning(checkpoint("qwen3")), *DECODER_ONLY]
        runs = [[recipe, *settings, f"training.output_dir={folder / name}"] for name, settings in cases.items()]
        runs.append(from_the_baseline(small_demo, folder / "synthetic", *SYNTHETIC))
        (folder / "runs.json").write_text(json.dumps(runs, default=str))
        printed = launch(
            "cpu", "-m", "tests.launched", folder / "runs.json", *evaluating(trained, folder / "evaluated")
        )
        (folder / "printed.txt").write_text(printed, encoding="utf-8")

    return made_once("two-processes", build)


@pytest.mark.parametrize("name", CASES)
def test_two_processes_equal_one_with_twice_the_accumulation(name, in_two_processes, recipe, command, tmp_path):
    command("train", recipe, *SGD, *CASES[name], "training.gradient_accumulation_steps=2")
    assert_same_weights(tmp_path / "run", in_two_processes / name, tolerance=1e-6)
    for ours, theirs in zip(history_of(tmp_path / "run"), history_of(in_two_processes / name), strict=True):
        assert {key: theirs[key] for key in ours if "loss" in key} == pytest.approx(
            {key: ours[key] for key in ours if "loss" in key}, rel=1e-4
        )
    assert name == "ce" or largest_difference(tmp_path / "run", in_two_processes / "ce") > 1e-4


def test_the_reducer_runs_once_a_step_with_its_hook_though_processes_make_unequal_passes(in_two_processes):
    first, second = (json.loads((in_two_processes / f"unequal-{rank}.json").read_bytes()) for rank in (0, 1))
    assert first["passes"] < second["passes"]
    assert first["reductions"] == second["reductions"] == 4 and first["bucket_bytes"] == 2**20
    assert first["weights"] == second["weights"]


def test_weights_that_wait_for_a_second_stage_join_as_in_one_process(
    in_two_processes, checkpoint, recipe, command, tmp_path
):
    start = fine_tuning(checkpoint("xlm-roberta"))
    command("train", recipe, *SGD, *start, *TWO_STAGES, "training.gradient_accumulation_steps=2")
    assert_same_weights(tmp_path / "run", in_two_processes / "two_stages", tolerance=1e-5)


def test_two_processes_train_a_decoder_only_model_as_one_does(in_two_processes, checkpoint, recipe, command, tmp_path):
    start = checkpoint("qwen3")
    command("train", recipe, *SGD, *fine_tuning(start), *DECODER_ONLY, "training.gradient_accumulation_steps=2")
    assert_same_weights(tmp_path / "run", in_two_processes / "decoder_only", tolerance=1e-6)
    assert largest_difference(tmp_path / "run", start) > 1e-4


def test_the_contrastive_term_takes_negatives_from_all_processes(
    in_two_processes, recipe, command, tmp_path, monkeypatch
):
    single = BatchPlan.batch
    monkeypatch.setattr(
        BatchPlan, "batch", lambda plan, number: single(plan, 2 * number) + single(plan, 2 * number + 1)
    )
    command("train", recipe, *CONTRASTIVE)
    assert_same_weights(tmp_path / "run", in_two_processes / "cl", tolerance=1e-6)


def test_generating_and_evaluating_are_shared_and_count_each_sentence_once(
    in_two_processes, small_demo, command, tmp_path
):
    command("train", *from_the_baseline(small_demo, tmp_path, *SYNTHETIC, "training.gradient_accumulation_steps=2"))
    assert_same_weights(tmp_path, in_two_processes / "synthetic", tolerance=1e-5)
    assert results_of(tmp_path)["directions"] == results_of(in_two_processes / "synthetic")["directions"]
    assert len(lines_of(in_two_processes / "synthetic" / "translations" / "synthetic" / "qab-qac.pivot.txt")) == 7


def test_a_launched_evaluate_writes_once_what_one_process_writes(in_two_processes, trained, command, tmp_path):
    printed = (in_two_processes / "printed.txt").read_text(encoding="utf-8")
    # Each process wraps the verdict at its own terminal's width.
    assert printed.split() == command(*evaluating(trained, tmp_path)).out.split()
    assert results_of(in_two_processes / "evaluated")["directions"] == results_of(tmp_path)["directions"]


def test_fsdp_equals_one_process_with_twice_the_accumulation(recipe, checkpoint, small_demo, command, tmp_path):
    def cases(side):
        # FSDP can't load an optimiser without state. A large epsilon keeps Adam from magnifying rounding errors.
        shared = [recipe, "training.adam_epsilon=1", "training.learning_rate=0.1", "training.save_steps=2"]
        adapted = [*fine_tuning(checkpoint("gemma2")), "model.lora={r: 2}", *DECODER_ONLY, "training.save_steps=1"]
        return {
            "first": [*shared, *CASES["layerdrop"]],
            "continued": [*shared, TERMS[3], f"training.continue_from={tmp_path}/{side}/first/checkpoint-2"],
            "two_stages": [*shared, *fine_tuning(checkpoint("xlm-roberta")), *TWO_STAGES],
            "muon": [*shared, "training.muon=true", "training.learning_rate=0.003"],
            "lora": [*shared, *adapted, "training.average_checkpoints=2"],
            # Passes are not shared under FSDP, so dropout would draw other masks.
            "synthetic": from_the_baseline(small_demo, tmp_path, *SYNTHETIC, "training.disable_dropout=true"),
        }

    runs = [[*settings, f"training.output_dir={tmp_path}/two/{name}"] for name, settings in cases("two").items()]
    (tmp_path / "runs.json").write_text(json.dumps(runs, default=str))
    launch("fsdp", "--gpu_ids=-1,-1", "-m", "tests.launched", tmp_path / "runs.json")
    for name, settings in cases("one").items():
        command(
            "train", *settings, "training.gradient_accumulation_steps=2", f"training.output_dir={tmp_path}/one/{name}"
        )
        # A sharded encoder keeps no states, so it does not round them to half precision.
        tolerance = 1e-4 if name == "two_stages" else 1e-5
        assert_same_weights(tmp_path / "one" / name, tmp_path / "two" / name, tolerance)
        assert any((tmp_path / "two" / name).glob("checkpoint-*/*fsdp*"))


def test_a_signal_to_one_process_stops_both_and_they_resume_exactly(in_two_processes, recipe, command, tmp_path):
    command("train", recipe, *STOPPED, "training.gradient_accumulation_steps=2")
    assert history_of(tmp_path / "run")[15]["epoch"] > 1
    assert_same_weights(tmp_path / "run", in_two_processes / "stopped", tolerance=1e-5)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("config", ["ddp", "fsdp"])
def test_two_gpus_equal_one_with_twice_the_accumulation(config, recipe, command, tmp_path):
    launch(config, "-m", "hf_zeroshot", "train", recipe, *SGD, *CASES["layerdrop"])
    command(
        "train",
        recipe,
        *SGD,
        *CASES["layerdrop"],
        "training.gradient_accumulation_steps=2",
        f"training.output_dir={tmp_path}/one",
    )
    assert_same_weights(tmp_path / "run", tmp_path / "one", tolerance=1e-4)
