"""Decides who may use the server."""

import hmac
import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

KEY_VARIABLE = "HF_ZEROSHOT_API_KEY"


@dataclass(frozen=True)
class Access:
    """The API key, which is empty if none is needed, and the web origins whose pages may call the server."""

    key: str = field(repr=False)
    origins: Sequence[str] = ()

    def check_key(self, given: object) -> None:
        if self.key and not hmac.compare_digest(str(given).encode(errors="replace"), self.key.encode(errors="replace")):
            raise HTTPException(403, "The API key is wrong or missing. Send it as api_key.")

    def check_headers(self, headers: Mapping[str, str]) -> None:
        """Refuses what a foreign web page can make a browser on this machine send.

        Such a page names itself in Origin, or has pointed its own host name at this machine.
        """
        origin = headers.get("origin")
        if origin and origin not in self.origins and "*" not in self.origins:
            raise HTTPException(403, "Pages of this origin may not use the server. Start it with --allow-origin.")
        host = headers.get("host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not (self.key or name == "localhost" or is_loopback(name)):
            raise HTTPException(403, f"Without a key, the server answers only as localhost. Set {KEY_VARIABLE}.")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
