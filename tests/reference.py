"""The whole loss written plainly, with the stock model's own forward pass and whole logits.

The fast paths are tested against it, and the benchmark times it.
"""

import torch
from torch.nn import functional

from hf_zeroshot.losses import agreement_divergence, mixed_sequence, state_movers_distance
from hf_zeroshot.models.batch import BATCH_KEY, pad_rows
from hf_zeroshot.models.tokenizer import Example


def plain_loss(model, family, batch, args, z=None):
    """`z`, with its mask, fixes the mixed sequence."""
    examples, device = batch[BATCH_KEY].examples, batch["labels"].device
    mask_x, labels = batch["attention_mask"].bool(), batch["labels"]
    real = labels != -100

    def padded(rows):
        return [part.to(device) for part in pad_rows(rows, family.pad_id)]

    def logits_over(states, mask, decoder_input_ids):
        return model(
            encoder_outputs=(states,), attention_mask=mask, decoder_input_ids=decoder_input_ids, use_cache=False
        ).logits

    def pooled(states, mask):
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    y, mask_y = padded([family.template.encoder_input(e.y, e.y.language) for e in examples])
    h_x = model.get_encoder()(input_ids=batch["input_ids"], attention_mask=mask_x)[0]
    with torch.set_grad_enabled(bool(args.cl_weight or args.crossconst_weight)):
        learning_h_y = model.get_encoder()(input_ids=y, attention_mask=mask_y)[0]
    h_y = learning_h_y.detach()
    logits = logits_over(h_x, mask_x, batch["decoder_input_ids"])

    loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=args.label_smoothing_factor)
    if args.ot_weight:
        loss = loss + args.ot_weight * state_movers_distance(h_x, h_y, mask_x, mask_y, args.ot_solver).mean()
    if args.ot_relative_weight:
        units = (h / pooled(h.norm(dim=-1, keepdim=True), mask)[:, None] for h, mask in ((h_x, mask_x), (h_y, mask_y)))
        loss = loss + args.ot_relative_weight * state_movers_distance(*units, mask_x, mask_y, args.ot_solver).mean()
    if args.agreement_weight:
        if z is None:
            (ids_x, real_x), (ids_y, real_y) = (
                padded([family.template.decoder_input(getattr(e, side)) for e in examples]) for side in "xy"
            )
            z = mixed_sequence(ids_x, ids_y, real_x, real_y, pad_id=family.pad_id)
        divergences = agreement_divergence(logits_over(h_x, mask_x, z[0]), logits_over(h_y, mask_y, z[0]), z[1])
        loss = loss + args.agreement_weight * divergences.sum() / real.sum()
    if args.sra_weight:
        loss = (
            loss + args.sra_weight * (1 - functional.cosine_similarity(pooled(h_x, mask_x), pooled(h_y, mask_y))).mean()
        )
    if args.cl_weight:
        cosines = functional.cosine_similarity(pooled(h_x, mask_x)[:, None], pooled(learning_h_y, mask_y)[None], dim=-1)
        loss = loss - args.cl_weight * (cosines / 0.1).log_softmax(1).diagonal().mean()
    if args.crossconst_weight:
        log_p = logits[real].log_softmax(-1)
        log_q = logits_over(learning_h_y, mask_y, batch["decoder_input_ids"])[real].log_softmax(-1)
        loss = loss + args.crossconst_weight * (log_p.exp() * (log_p - log_q)).sum() / real.sum()
    return loss


def target_logits(model, family, examples):
    """(N,V), at the real target tokens, each row by itself through the model's own forward pass."""
    rows = []
    for example in examples:
        source, target = (
            family.template.encoder_input(example.x, example.y.language),
            family.template.decoder_input(example.y),
        )
        source, target = (torch.tensor([ids], device=model.device) for ids in (source, target))
        if model.config.is_encoder_decoder:
            rows.append(model(input_ids=source, decoder_input_ids=target, use_cache=False).logits[0])
        else:
            rows.append(model(input_ids=torch.cat([source, target], 1), use_cache=False).logits[0, source.size(1) :])
    return torch.cat(rows)


@torch.no_grad()
def plain_synthetic_loss(model, teacher, family, batch, teacher_share, smoothing=0.0):
    logits, labels = target_logits(model, family, batch.examples), batch.labels[batch.labels != -100]
    if not batch.teacher_sources:
        return functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing) / batch.share.tokens
    read = [Example(source, example.y) for source, example in zip(batch.teacher_sources, batch.examples, strict=True)]
    taught = target_logits(teacher, family, read).softmax(1)
    target = teacher_share * taught + (1 - teacher_share) * functional.one_hot(labels, logits.size(1))
    return functional.cross_entropy(logits, target, reduction="sum") / batch.share.tokens
