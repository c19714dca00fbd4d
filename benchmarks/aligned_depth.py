"""At which layer of a decoder-only model the transport distance finds translations best, on Tatoeba's validation data.

This is how `ALIGNED_DEPTH` was chosen.
"""

import argparse
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.tatoeba import write_split
from hf_zeroshot.decoding.engine import ModelEngine
from hf_zeroshot.decoding.translator import open_engine
from hf_zeroshot.losses import state_movers_distance
from hf_zeroshot.models.padding import pad_rows


def states_by_layer(engine: ModelEngine, texts: list[str], language: str, target: str) -> tuple[list[Tensor], Tensor]:
    """Each layer's states (B,n,d) over the sentences' tokens under the final norm, and their mask."""
    family, decoder = engine.family, engine.model.get_decoder()
    rows = [family.encoder_input(sentence, target) for sentence in family.sentences(texts, language)]
    spans = [slice(*family.source_span(row)) for row in rows]
    *lower, last = decoder(input_ids=pad_rows(rows, family.pad_id)[0], output_hidden_states=True).hidden_states[1:]
    layers = [
        pad_sequence([row[span] for row, span in zip(states, spans, strict=True)], batch_first=True)
        for states in (*map(decoder.norm, lower), last)
    ]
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
        sides, target = [], list(entry["files"])[1]
        for language, name in entry["files"].items():
            lines = (options.files / name).read_text(encoding="utf-8").splitlines()
            texts = lines[:: len(lines) // options.pairs][: options.pairs]
            sides.append(states_by_layer(engine, texts, language, target))
        (layers_x, mask_x), (layers_y, mask_y) = sides
        shares = [100 * found_share(x, y, mask_x, mask_y) for x, y in zip(layers_x, layers_y, strict=True)]
        columns["–".join(entry["files"])] = shares
    rows = [[n, *shares, sum(shares) / len(shares)] for n, shares in enumerate(zip(*columns.values(), strict=True), 1)]
    print(tabulate(rows, ["layers", *columns, "mean"], "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
