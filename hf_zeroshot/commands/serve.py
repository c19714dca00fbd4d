"""The `serve` command."""

import os
from typing import Annotated

from typer import Option

from hf_zeroshot.commands.common import ModelName, without_tracebacks
from hf_zeroshot.commands.model_options import (
    MEMORY_ADVICE,
    BatchSize,
    Beams,
    Device,
    Dtype,
    GlossaryPath,
    open_translator,
)
from hf_zeroshot.runtime.errors import require_extra


@without_tracebacks(MEMORY_ADVICE)
def serve(
    model: ModelName,
    host: Annotated[str, Option(help="Any but this machine's own needs a key in HF_ZEROSHOT_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 5000,
    glossary: GlossaryPath = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let the pages of this site call the server. Repeatable.")
    ] = None,
    beams: Beams = None,
    device: Device = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
) -> None:
    """Serve a model with LibreTranslate's API, for Weblate and other tools."""
    require_extra("serve", "The server", ("fastapi", "uvicorn", "python_multipart"))
    from hf_zeroshot.server.access import KEY_VARIABLE, Access
    from hf_zeroshot.server.running import bound_socket, run_server

    access = Access(os.environ.get(KEY_VARIABLE, "").strip(), [origin.rstrip("/") for origin in allow_origin or ()])
    with bound_socket(host, port, access) as listener:
        run_server(open_translator(model, device, dtype, batch_size, glossary, ["auto"], beams=beams), listener, access)
