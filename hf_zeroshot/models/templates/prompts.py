"""The wording that a decoder-only model is asked in."""

from dataclasses import dataclass
from string import Formatter

from transformers import PreTrainedTokenizerBase

from hf_zeroshot.runtime.errors import UsageError

# Stands for the user's text while templates are filled, so that none of them ever reads it.
SLOT = "\ue000"
_FIELDS = {"text", "source_language", "target_language", "target_code"}


@dataclass(frozen=True)
class Prompt:
    """A request for a translation.

    Attributes:
        template: Its wording. None leaves that to the chat template, which is given the two languages' codes.
        chat: Whether it is the user's turn in the chat template.
    """

    template: str | None
    chat: bool

    @property
    def names_source(self) -> bool:
        return self.template is None or "{source_language}" in self.template

    def rendered(
        self, tokenizer: PreTrainedTokenizerBase, source: str, target: str, target_code: str, answer: str | None = None
    ) -> str:
        """Writes the prompt for two tags, with `SLOT` for the text, and for a chat model the answer's turn if given."""
        request: object
        if self.template is None:
            request = [{"type": "text", "source_lang_code": source, "target_lang_code": target, "text": SLOT}]
        else:
            names = {"source_language": source, "target_language": target, "target_code": target_code}
            request = self.template.format(text=SLOT, **names)
        if not self.chat:
            return str(request)
        turns = [{"role": "user", "content": request}] + [{"role": "assistant", "content": answer}] * bool(answer)
        try:
            return tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=not answer, enable_thinking=False
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise UsageError(f"This model's chat template refuses the request {request!r}: {error}") from None

    def around_answer(self, tokenizer: PreTrainedTokenizerBase, english: str) -> tuple[str, int]:
        """Returns the space before an answer, if there is one, and the token that ends the answer."""
        ending = self.rendered(tokenizer, english, english, "en").rpartition(SLOT)[2]
        if not self.chat:
            return " " * (not ending[-1:].isspace()), tokenizer.eos_token_id
        before, _, after = self.rendered(tokenizer, english, english, "en", SLOT).rpartition(SLOT)
        added, ids = tokenizer.added_tokens_decoder, tokenizer.encode(after, add_special_tokens=False)
        ends = [token for token in ids if token in added and added[token].content.strip()]
        return " " * before.endswith(ending + " "), ends[0] if ends else tokenizer.eos_token_id


CHAT_PROMPT = Prompt("Translate from {source_language} to {target_language}:\n{text}", chat=True)
PLAIN_PROMPT = Prompt(
    "Translate this from {source_language} to {target_language}:\n{source_language}: {text}\n{target_language}:",
    chat=False,
)


def checked_prompt(template: str, chat: bool) -> Prompt:
    """Validates the recipe's prompt. Without a chat template, one that ends in `{text}` gains a line after it."""
    try:
        fields = [(field, spec, how) for _, field, spec, how in Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise UsageError(f"model.prompt: {error}. Write a brace that is only text twice.") from None
    names = [field for field, spec, how in fields if not spec and not how]
    is_known = len(names) == len(fields) and set(names) <= _FIELDS
    if not is_known or names.count("text") != 1 or "target_language" not in names:
        raise UsageError(
            "model.prompt needs {text} once and {target_language}, and may have {source_language} and {target_code}. "
            "Write any other brace twice."
        )
    return Prompt(template + "\n{target_language}:" * (not chat and template.rstrip(" ").endswith("{text}")), chat)
