"""What tests that stop a running process share."""

LONG = [
    "training.max_steps=40",
    "training.save_steps=3",
    "training.save_total_limit=2",
    "training.alignment_start_step=20",
    "training.ot_weight=0.1",
    "training.agreement_weight=0.1",
    "training.agreement_fraction=0.5",
    "model.config.encoder_layerdrop=0.2",
]
