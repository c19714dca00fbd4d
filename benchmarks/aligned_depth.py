"""At which layer of a decoder-only model the transport distance finds translations best, on Tatoeba's validation data.

This is how `ALIGNED_DEPTH` was chosen.
"""

import argparse
import copy
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.tatoeba import write_split
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.losses import state_movers_distance
from hf_zeroshot.models.batch import by_length, pad_rows

_BATCH_TOKENS = 200
_LONGEST_LINE = 60


def states_by_layer(engine: ModelEngine, texts: list[str], language: str, target: str) -> tuple[list[Tensor], Tensor]:
    """Each layer's states (B,n,d) over the sentences' tokens under the final norm, and their mask."""
    family, decoder = engine.family, engine.model.get_decoder()
    rows = [
        family.template.encoder_input(sentence, target) for sentence in family.text_tokenizer.sentences(texts, language)
    ]
    spans = [slice(*family.template.source_span(row)) for row in rows]
    shared = min(span.start for span in spans)
    opening = decoder(input_ids=torch.tensor([rows[0][:shared]]), use_cache=True).cache
    states = {}
    for batch in by_length([span.stop - shared for span in spans], _BATCH_TOKENS, len(rows)):
        ids = pad_rows([rows[n][shared : spans[n].stop] for n in batch], family.pad_id)[0]
        cache = copy.deepcopy(opening)
        cache.batch_repeat_interleave(len(batch))
        *lower, last = decoder(input_ids=ids, cache=cache, output_hidden_states=True).hidden_states[1:]
        for n, row in zip(batch, torch.stack([*map(decoder.norm, lower), last], 2), strict=True):
            states[n] = row[spans[n].start - shared : spans[n].stop - shared]
    layers = list(pad_sequence([states[n] for n in range(len(rows))], batch_first=True).unbind(2))
    return layers, pad_rows([row[span] for row, span in zip(rows, spans, strict=True)], 0)[1]


def found_share(x: Tensor, y: Tensor, mask_x: Tensor, mask_y: Tensor) -> float:
    """How often a sentence's nearest one in the other language is its translation, both ways."""
    distances = torch.stack(
        [
            state_movers_distance(row.expand(len(y), -1, -1), y, mask.expand(len(y), -1), mask_y)
            for row, mask in zip(x, mask_x, strict=True)
        ]
    )
    return float(torch.stack([distances.argmin(axis) == torch.arange(len(x)) for axis in (0, 1)]).float().mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tatoeba", type=Path, required=True, help="The folder of deu-eng/ and the rest.")
    parser.add_argument("--files", type=Path, required=True, help="Gets the split's files.")
    parser.add_argument("--pairs", type=int, default=50, help="Of each pair of languages.")
    options = parser.parse_args()
    engine, columns = open_engine(options.model, "cpu"), {}
    assert isinstance(engine, ModelEngine)
    for entry in write_split(options.tatoeba, options.files)["validation"]:
        languages = list(entry["files"])
        lines = [(options.files / name).read_text(encoding="utf-8").splitlines() for name in entry["files"].values()]
        pairs = [pair for pair in zip(*lines, strict=True) if max(map(len, pair)) <= _LONGEST_LINE]
        sides = zip(*pairs[:: len(pairs) // options.pairs][: options.pairs], strict=True)
        (layers_x, mask_x), (layers_y, mask_y) = (
            states_by_layer(engine, list(texts), language, languages[1])
            for texts, language in zip(sides, languages, strict=True)
        )
        shares = [100 * found_share(x, y, mask_x, mask_y) for x, y in zip(layers_x[1::2], layers_y[1::2], strict=True)]
        columns["–".join(languages)] = shares
    by_depth = enumerate(zip(*columns.values(), strict=True), 1)
    rows = [[2 * n, *shares, sum(shares) / len(shares)] for n, shares in by_depth]
    print(tabulate(rows, ["layers", *columns, "mean"], "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
