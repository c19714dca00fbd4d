"""The `push` command."""

from typing import Annotated

from typer import Argument, Option

from hf_zeroshot.commands.common import MORE_MEMORY, ModelName, without_tracebacks, working


@without_tracebacks(MORE_MEMORY)
def push(
    model: ModelName,
    repo_id: Annotated[str, Argument(help="Such as my-name/my-model.")],
    private: Annotated[bool, Option("--private", help="Make a new repository private.")] = False,
) -> None:
    """Upload the model, its tokenizer, recipe and results, and a card."""
    from hf_zeroshot.shipping import upload

    with working():
        address = upload.push(model, repo_id, private)
    print(address)
