"""Stock nginx, with the configuration that the project ships, before gateways on loopback."""

import shutil
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.isolated import running
from tests.support.served import wait_until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
PORT, GATEWAY_PORTS = 8000, (8001, 8002)  # The configuration's own, so run this in `loopback_only`.
_CONFIGURATION = Path(__file__).parents[2] / "examples" / "nginx.conf"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx():
    """Yields its URL."""
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "nginx.log"
        process = stack.enter_context(running([NGINX, "-c", _CONFIGURATION], log))
        wait_until(lambda: is_listening(PORT) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{PORT}"
