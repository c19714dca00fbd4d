"""What holds for any text, whatever a model writes."""

import random
import re
import string

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hf_zeroshot.decoding.text_translator import TextTranslator
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.text import masking as protection
from hf_zeroshot.text import segments
from tests.scripted import ASCII, Scripted, checked, new_family
from tests.tiny_models import causal_model, causal_tokenizer

LETTERS = new_family(f"{string.ascii_letters} .,!")
DECODER_ONLY = detect_family(causal_model("qwen2", 600).config, causal_tokenizer("qwen2", []))


@pytest.mark.parametrize("unit", ["[", "{", "<", "(", "«", "<b>", "[b]", "a{", "<code>"])
def test_ten_thousand_brackets_come_out_and_reach_the_model_in_bounded_pieces(unit):
    engine, text = Scripted(), f"Go {unit * 10_000} on"
    assert TextTranslator(engine).translate([text], "en", "en") == [text]
    assert max(map(len, engine.seen)) < 1000


def careless(text, config):
    """Drops, repeats and shuffles words, the same way each time."""
    generator = random.Random(text)
    words = [word for word in text.split() for _ in range(generator.choice([0, 1, 1, 1, 2]))]
    return " ".join(generator.sample(words, len(words)) if generator.random() < 0.5 else words)


SPANS = ["%s", "%d", "{name}", "https://a.org/b", "me@a.org", "👍", "Łódź", "KEPT", "<br>", "\n", "\r\n", "\u2028"]
PROSE = st.sampled_from(["The house", "is red.", "Why?", "and,", "12", '"', "(", ")", "-", "[1]", "X1"]) | st.text(
    max_size=5
)
DOCUMENTS = st.recursive(
    st.lists(st.sampled_from(SPANS) | PROSE, max_size=6).map(" ".join),
    lambda inner: st.tuples(inner, st.sampled_from(["<b>{}</b>", "<i>{}</i>", "[u]{}[/u]"]), inner, inner).map(
        lambda parts: f"{parts[0]} {parts[1].format(f' {parts[2]} ')} {parts[3]}"
    ),
    max_leaves=8,
)


def tag_paths(text):
    """For each tag pair, the tags that it lies in. Raises if they cross."""
    paths, stack = [], []
    for slash, name in re.findall(r"[<\[](/?)([biu])[>\]]", text):
        if slash:
            assert stack.pop() == name
        else:
            stack.append(name)
            paths.append(tuple(stack))
    return sorted(paths)


def test_a_pair_does_not_leave_a_tag_that_closes_in_a_later_sentence():
    text = "One <b>two <i>three</i> four. Five</b> six."
    output, _ = checked(text, lambda source, config: "[2] three [3] one [1] two four." if "One" in source else source)
    assert tag_paths(output) == [("b",), ("b", "i")]


@settings(derandomize=True, database=None, deadline=None, max_examples=100, phases=[Phase.generate])
@given(DOCUMENTS, st.sampled_from([ASCII, LETTERS, DECODER_ONLY]), st.sampled_from([None, "fr"]))
def test_every_span_and_line_break_comes_out_once(text, family, via):
    # A byte-level model can spell the name, so there it is a span only on request.
    output, _ = checked(text, careless, family, via=via, keep=["KEPT|Łódź" if family is DECODER_ONLY else "KEPT"])
    assert {span: output.count(span) for span in SPANS} == {span: text.count(span) for span in SPANS}
    assert re.findall("%[sd]", output) == re.findall("%[sd]", text)
    assert tag_paths(output) == tag_paths(text)


@settings(derandomize=True, database=None, deadline=None, max_examples=100, phases=[Phase.generate])
@given(st.lists(st.sampled_from([*"ab1 .!%{}<>[]/\n\r&;@`\\", *SPANS]) | st.characters(), max_size=40).map("".join))
def test_any_text_keeps_its_line_breaks_and_what_was_protected(text):
    output, _ = checked(text, careless)
    breaks = re.compile(f"[{segments.LINE_BREAKS}]")
    assert breaks.findall(output) == breaks.findall(text)
    spans = [span.text for span in protection.protect(text, ASCII.text_tokenizer).spans if span.text.strip()]
    assert all(output.count(span) >= spans.count(span) for span in spans)
