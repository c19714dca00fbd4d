import random
from dataclasses import replace

import langdetect
import pytest
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from hf_zeroshot.data.held_out import TestSet
from hf_zeroshot.decoding.text_translator import Translation
from hf_zeroshot.evaluation.measures import (
    LanguageJudge,
    bleu_tokenizer,
    comparable,
    corpus_scores,
    half_interval,
    identify,
    measure,
    mutual_bleu,
    paired_difference,
)
from hf_zeroshot.evaluation.results import plan_outputs, score_outputs, translate_outputs
from hf_zeroshot.evaluation.verdict import fault_table

TOKENIZERS = {
    "ja-mecab": "ja jpn jpn_Jpan ja_XX ja-JP",
    "zh": "zh zho chi cmn cmn_Hans zho_Hant zh-CN zh_TW zh-hans yue yue_Hant yue-HK wuu nan hak lzh",
    "ko-mecab": "ko kor kor_Hang ko_KR",
    "char": "th tha_Thai th_TH lo lao_Laoo km khm_Khmr km_KH my bur mya_Mymr my_MM bo tib bod_Tibt dz shn_Mymr",
    "13a": "en de vi ar hi ru qaa zh-Latn jpn_Latn",
}
UNSPACED = {
    "ja": "今日は公園で犬と散歩しました。",
    "yue": "我今日喺公園同隻狗散步。",
    "ko": "오늘은 공원에서 산책했습니다.",
    "th": "วันนี้ฉันเดินเล่นในสวน",
    "km": "ខ្ញុំដើរលេងក្នុងសួន",
    "bo": "ང་ལྡུམ་རར་འགྲོ་གི་ཡིན།",
    "qaa": "วันนี้ฉันเดินเล่นในสวน",
    "jp": "今日は公園で犬と散歩しました。",
}


def noisy(lines, share, seed):
    draw = random.Random(seed)
    return [" ".join("zz" if draw.random() < share else word for word in line.split()) for line in lines]


REFERENCES = [" ".join(f"w{(n * k) % 23}" for k in range(1, 6 + n % 5)) for n in range(41)]


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_every_spelling_of_a_code_gets_its_scripts_tokeniser(tokenizer):
    codes = TOKENIZERS[tokenizer].split()
    assert {code: bleu_tokenizer(code, []) for code in codes} == dict.fromkeys(codes, tokenizer)


@pytest.mark.parametrize(("language", "line"), UNSPACED.items())
def test_a_perfect_translation_without_spaces_gets_100(language, line):
    scores = corpus_scores([line], [line], language)
    assert scores["bleu"] == pytest.approx(100) and "tok:13a" not in scores["signature"]
    assert 30 < mutual_bleu([line], [line[:-3]], language) < 100


def test_bleu_is_null_for_a_glossary():
    scores = corpus_scores(["Haus", "rotes Auto"], ["Haus", "rotes Auto"], "de")
    assert (scores["bleu"], scores["signature"], scores["chrf"]) == (None, None, 100)


def test_the_language_is_the_one_that_langdetects_own_loop_finds(monkeypatch):
    monkeypatch.setattr(langdetect.DetectorFactory, "seed", 0)
    sentences = ["Tom ist nicht da.", "No es mi casa, Tom.", "Je ne sais pas où aller.", "Он не знает, где дом."]
    # Single words are close calls, on which the trials disagree.
    texts = [*sentences, *" ".join(sentences).split(), UNSPACED["ja"], "OK a", "Это Linux и только"]
    assert list(map(identify, texts)) == [comparable(langdetect.detect(text)) for text in texts]
    assert identify("12 + 3") is None


def test_langdetect_does_not_judge_a_script_that_it_never_saw():
    def identifier(code):
        return LanguageJudge().judge(["main ghar ja raha hoon"], [], ("en", code))["identifier"]

    assert identifier("hin_Latn") is None
    assert {identifier(code) for code in ("hin_Deva", "zho_Hant", "kor_Hang", "jpn_Jpan", "nob_Latn")} == {"langdetect"}


@pytest.mark.parametrize(("name", "theirs"), [("bleu", BLEU()), ("chrf", CHRF()), ("chrf++", CHRF(word_order=2))])
def test_scores_intervals_and_p_values_are_sacrebleus(name, theirs):
    systems = {"first": noisy(REFERENCES, 0.2, 1), "second": noisy(REFERENCES, 0.22, 2)}
    _, found = PairedTest(list(systems.items()), {name: theirs}, [REFERENCES], "bs", 1000)()
    expected = list(found.values())[1][1]
    first, second = (measure(name, lines, REFERENCES, "de") for lines in systems.values())
    assert second.score == pytest.approx(expected.score)
    assert half_interval(second.resampled) == pytest.approx(expected.ci, rel=0.02)
    assert paired_difference([(second, first)]).p_value == pytest.approx(expected.p_value) and expected.p_value > 0.01
    assert paired_difference([(first, first)]).p_value == 1


def routes(directions, trained, **more):
    outputs = plan_outputs([TestSet("t", direction, ["x"], ["y"]) for direction in directions], trained, [], **more)
    return [(output.kind, "-".join(output.test_set.direction), *output.via) for output in outputs]


def test_a_joined_direction_has_a_pivot_that_avoids_joined_hops():
    joined = [("de", "fr"), ("fr", "it"), ("de", "it")]
    assert routes([("de", "it")], [("de", "en"), ("en", "it"), *joined], joined=joined) == [
        *[("joined", "de-it"), ("joined", "de-fr")],
        ("pivot", "de-it", "en"),
    ]


def test_a_pretrained_model_pivots_through_english_without_a_trained_route():
    pivoted = [("zero_shot", "de-fr"), ("pivot", "de-fr", "en")]
    assert routes([("de", "fr")], [], english="en") == pivoted
    assert routes([("de", "fr")], [("en", "de"), ("en", "fr")], english="en") == pivoted
    assert routes([("de", "fr")], [("en", "de"), ("en", "fr")]) == pivoted[:1]
    assert routes([("eng_Latn", "fr")], [], english="en") == [("retained", "eng_Latn-fr")]


def test_long_test_sets_keep_their_order():
    sources = [str(7919 * n % 1300) for n in range(1500)]
    (output,) = plan_outputs([TestSet("t", ("de", "en"), sources)], [("de", "en")], [])
    (output,) = translate_outputs([output], lambda lines, *_: [Translation(f"{n}!", frozenset()) for n in lines])
    assert output.lines == [f"{line}!" for line in sources]


def test_a_fault_on_any_hop_counts_once_for_its_line():
    def translate(lines, source, target):
        faults = {"qaa": {"placement", "loop"}, "qac": {"loop"}}[target]
        return [Translation(line, frozenset(faults if line == "bad" else ())) for line in lines]

    test_set = TestSet("t", ("qab", "qac"), ["bad", "good", "bad", "fine"])
    outputs = plan_outputs([test_set], [("qab", "qaa"), ("qaa", "qac")], [])
    texts = score_outputs(translate_outputs(outputs, translate), LanguageJudge())
    counts = [(text.row.faults["loop"], text.row.faults["placement"]) for text in texts]
    assert counts == [(2, 0), (2, 2)]


def test_saved_translations_show_the_faults_that_text_can_show():
    sources = ["It costs 15 euros.", "Hello there.", "Good night.", "Good day."]
    (output,) = plan_outputs([TestSet("t", ("qaa", "qab"), sources)], [("qaa", "qab")], [])
    lines = ["Es kostet 50 Euro.", "", "gute " * 40, "Guten Tag."]
    rows = [text.row for text in score_outputs([replace(output, lines=lines)], LanguageJudge())]
    expected = {"loop": 1, "empty": 1, "length": 1, "numbers": 1, "placement": None}
    assert expected.items() <= rows[0].faults.items()
    assert fault_table(rows).rows == [["supervised", "4", *["1"] * 4]]
