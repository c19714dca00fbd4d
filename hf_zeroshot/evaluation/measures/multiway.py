"""Sentences present in three or more languages, found from the sentences that test sets share."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from scipy.cluster.hierarchy import DisjointSet

from hf_zeroshot.data.entries import TestSet
from hf_zeroshot.evaluation.measures.scores import mutual_bleu
from hf_zeroshot.evaluation.records import PairwiseRow
from hf_zeroshot.evaluation.results import ScoredText


def multiway_sentences(test_sets: Sequence[TestSet]) -> list[dict[str, str]]:
    """Links the sentences that translate each other, and returns each group as {language: sentence}."""
    linked = DisjointSet()
    for test_set in test_sets:
        for pair in zip(test_set.sources, test_set.references, strict=False):
            source, reference = zip(test_set.direction, pair, strict=True)
            linked.add(source)
            linked.add(reference)
            linked.merge(source, reference)
    meanings: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for language, sentence in linked:
        meanings[linked[language, sentence]].setdefault(language, sentence)
    return [meaning for meaning in meanings.values() if len(meaning) >= 3]


def pairwise_bleu(texts: Sequence[ScoredText], meanings: Sequence[dict[str, str]]) -> list[PairwiseRow]:
    """Measures how alike the direct translations from two sources into one target are."""
    by_target: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for text in texts:
        if text.row.kind != "pivot":
            by_target[text.row.target][text.row.source].update(zip(text.sources, text.translations, strict=True))
    rows: list[PairwiseRow] = []
    for target, translations in sorted(by_target.items()):
        for sources in combinations(sorted(translations), 2):
            shared = [meaning for meaning in meanings if all(meaning.get(s) in translations[s] for s in sources)]
            if shared:
                first, second = ([translations[s][meaning[s]] for meaning in shared] for s in sources)
                bleu = mutual_bleu(first, second, target)
                rows.append(PairwiseRow(sources=list(sources), target=target, bleu=bleu, sentences=len(shared)))
    return rows
