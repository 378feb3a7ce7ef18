"""An HTTPS proxy on 127.0.0.1 that passes nothing on, and answers a CLI's refresh of its login."""

import json
import ssl
import subprocess
import threading
from http.server import ThreadingHTTPServer

from mock_model import Handler


class Proxy(Handler):
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
            Proxy(inner, self.client_address, self.server)

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        tokens = {"access_token": "fresh", "refresh_token": "fresh", "expires_in": 3600, "scope": "user:inference"}
        self.reply(200, "application/json", json.dumps(tokens if self.path.endswith("/token") else {}))


def serve(rig):
    """Returns the variables that lead to it."""
    key, certificate = rig.root / "key.pem", rig.root / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mock -addext subjectAltName=DNS:platform.claude.com"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], capture_output=True, check=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
    server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.tls.load_cert_chain(certificate, key)
    # A request for any other host fails its handshake.
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    rig.cleanup.callback(server.shutdown)
    proxy = f"http://127.0.0.1:{server.server_port}"
    return {
        "HTTPS_PROXY": proxy,
        "NO_PROXY": "127.0.0.1",
        "NODE_EXTRA_CA_CERTS": str(certificate),
        "CODEX_REFRESH_TOKEN_URL_OVERRIDE": f"{proxy}/token",
    }
