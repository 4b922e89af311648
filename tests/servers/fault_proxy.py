"""A loopback HTTP server that routes requests to fake services, and injects latency and faults.

Clients with no configurable endpoint use it as their HTTPS proxy. It terminates CONNECT itself,
with a self-signed certificate, and never opens an outgoing connection.
"""

import datetime
import json
import random
import ssl
import threading
import time
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

GOOGLE_HOSTS = ("storage.googleapis.com", "www.googleapis.com", "oauth2.googleapis.com")
KAGGLE_HOSTS = ("api.kaggle.com", "www.kaggle.com")
FAULTS = (429, 503, "drop request", "drop response", "truncate body")


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def create_json_response(content, status=200):
    return Response(status, json.dumps(content).encode(), {"Content-Type": "application/json"})


def flip_bit(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


class FaultInjectingProxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, directory: Path):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.services = {}  # Host -> function from Request to Response.
        self.latency = 0.0
        self.failure_rate = 0.0
        self.intercept = lambda request: None  # May return one of FAULTS, or any status.
        self.requests = []
        self.faults = []
        self.refused_hosts = []
        self.active_request_count = self.max_active_request_count = 0
        self.random = random.Random(0)
        self.lock = threading.Lock()
        self.certificate, self.tls_context = create_certificate(directory)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def get_environment(self):
        return {
            "https_proxy": f"http://{self.address}",
            "CURL_CA_BUNDLE": self.certificate,
            "REQUESTS_CA_BUNDLE": self.certificate,
        }

    def select_fault(self, request):
        """Records and delays the request, and returns the fault to inject, if any."""
        with self.lock:
            self.requests.append(Request(request.method, request.target, request.headers, b""))
            should_fail = self.random.random() < self.failure_rate
            fault = self.random.choice(FAULTS) if should_fail else None
            self.active_request_count += 1
            self.max_active_request_count = max(
                self.max_active_request_count, self.active_request_count
            )
        time.sleep(self.latency)
        with self.lock:
            self.active_request_count -= 1
        if fault := self.intercept(request) or fault:
            self.faults.append(fault)
        return fault

    def handle_error(self, request, client_address):
        try:
            raise
        except OSError:  # A killed client resets its connections.
            pass
        except Exception:
            super().handle_error(request, client_address)

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_CONNECT(self):
        host = self.path.split(":")[0]
        if host not in self.server.services:
            self.server.refused_hosts.append(host)
            self.send_error(403)
            return
        self.send_response(200)
        self.end_headers()
        with self.server.tls_context.wrap_socket(self.connection, server_side=True) as tls_socket:
            Handler(tls_socket, self.client_address, self.server)
        self.close_connection = True

    def handle_request(self):
        length = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(length))
        fault = self.server.select_fault(request) if len(request.body) == length else "drop request"
        self.close_connection |= isinstance(fault, str)
        if fault == "drop request":
            return
        if isinstance(fault, int):
            response = create_json_response(
                {"error": {"code": fault, "message": "Injected"}}, fault
            )
        else:
            response = self.server.services[self.headers["Host"].removesuffix(":443")](request)
        if fault == "drop response":  # The request has taken effect.
            return
        self.send_response(response.status)
        for name, value in (response.headers | {"Content-Length": len(response.body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(
            response.body[: len(response.body) // 2] if fault == "truncate body" else response.body
        )

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def log_message(self, *_):
        pass


def create_certificate(directory):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=loopback")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    hosts = [x509.DNSName(host) for host in GOOGLE_HOSTS + KAGGLE_HOSTS]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    certificate_file, key_file = directory / "certificate.pem", directory / "key.pem"
    certificate_file.write_bytes(certificate.public_bytes(pem))
    key_file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate_file, key_file)
    return str(certificate_file), tls_context
