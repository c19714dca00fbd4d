"""The ids that a decoder-only model gets without this package."""

NAMES = {"en": "English", "de": "German", "fr": "French"}


def stock_ids(tokenizer, text, source="de", target="fr", answer=None):
    """Of the default prompt, and of the answer if there is one."""
    source, target = NAMES[source], NAMES[target]
    if not tokenizer.chat_template:
        prompt = f"Translate this from {source} to {target}:\n{source}: {text}\n{target}:"
        return tokenizer.encode(prompt + (f" {answer}<eos>" if answer else ""))
    turn = [{"role": "user", "content": f"Translate from {source} to {target}:\n{text}"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(prompt + (f"{answer}<|end|>" if answer else ""), add_special_tokens=False)
