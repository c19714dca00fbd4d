"""Lets one command at a time write to a folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hf_zeroshot.runtime.errors import UsageError, is_full_disk
from hf_zeroshot.storage.written_files import PREFIX


@contextmanager
def writing_alone(folder: Path, setting: str) -> Iterator[None]:
    """Makes the folder and keeps other commands out. If nothing gets written, no trace is left.

    The lock is the operating system's, so it ends with the process, however that ends.

    Args:
        folder: Where the command will write.
        setting: What the user named it with, such as `--output-dir`.
    """
    lock_file = folder / f"{PREFIX}lock"
    with ExitStack() as held:
        try:
            if blocking := next((path for path in (folder, *folder.parents) if path.is_file()), None):
                where = "which" if blocking == folder else f"but {blocking}"
                raise UsageError(f"{setting} is {folder}, {where} is a file. Name a folder.")
            for path in (*reversed(folder.parents), folder):
                if not path.exists():
                    path.mkdir(exist_ok=True)
                    held.callback(_remove_if_empty, path)
            held.enter_context(FileLock(lock_file, timeout=0))
        except Timeout:
            raise UsageError(
                f"{folder} is in use: another hf-zeroshot command is running and writing to it. "
                f"Wait for that one, stop it, or choose another {setting}."
            ) from None
        except OSError as error:
            if is_full_disk(error):
                raise
            raise UsageError(f"Can't write to {folder}: {error.strerror}. Choose another {setting}.") from None
        try:
            yield
        finally:
            # While still held: after the release it may be the next writer's.
            with suppress(OSError):
                lock_file.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
