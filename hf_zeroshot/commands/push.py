"""The `push` command."""

from typing import Annotated

from typer import Argument, Option

from hf_zeroshot.commands.common import MORE_MEMORY, ModelName, without_tracebacks, working


@without_tracebacks(MORE_MEMORY)
def push(
    model: ModelName,
    repo_id: Annotated[str, Argument(help="Such as my-name/my-model.")],
    private: Annotated[
        bool | None,
        Option(
            "--private/--public",
            help="--private refuses a repository that is public. By default, the run's hub_private_repo.",
        ),
    ] = None,
    revision: Annotated[str | None, Option(metavar="BRANCH", help="The branch to commit to.")] = None,
    license: Annotated[str | None, Option(metavar="ID", help="For the card. By default, the base model's.")] = None,
) -> None:
    """Upload the model, its tokenizer, recipe and results, and a card."""
    from hf_zeroshot.shipping import upload

    with working():
        commit = upload.push(model, repo_id, private, revision=revision, license=license)
    print(commit.repo_url)
