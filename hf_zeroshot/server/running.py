"""Opens the port, and runs the server until it is told to stop."""

import logging
import signal
import socket

import uvicorn

from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.server.access import KEY_VARIABLE, Access, is_loopback
from hf_zeroshot.server.offer import Offer
from hf_zeroshot.server.routes import make_app
from hf_zeroshot.server.worker import Worker

logger = logging.getLogger(__name__)


def bound_socket(host: str, port: int, access: Access) -> socket.socket:
    """Takes the port. Call it before the model is loaded, so that a mistake shows at once."""
    try:
        # Clients of `localhost` try IPv4 too, while those of 127.0.0.1 try nothing else.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        if not (access.key or is_loopback(str(address[0]))):
            raise UsageError(
                f"Other machines could reach the server on {host}, so it needs an API key. Set {KEY_VARIABLE} to a "
                "long random text, or leave --host out."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Can't listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    # Otherwise the body of each answer waits for the client to acknowledge its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(translator: MessageTranslator, listener: socket.socket, access: Access) -> None:
    """Serves until SIGTERM or Ctrl-C, and then answers the requests that it has accepted."""
    offer = Offer(translator)
    if not offer.sources:
        logger.warning("This model does not say which languages it has learnt, so /languages is empty.")
    with Worker(translator) as worker:
        # An access log would hold whatever a client puts in an address, a key included.
        config = uvicorn.Config(make_app(worker, offer, access), log_config=None, access_log=False, lifespan="off")
        server = uvicorn.Server(config)
        # uvicorn sends the signal again when it has finished, which would otherwise kill the process.
        previous = signal.signal(signal.SIGTERM, server.handle_exit)
        host, port = listener.getsockname()[:2]
        logger.info(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}. Ctrl-C stops it.")
        try:
            server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous)
