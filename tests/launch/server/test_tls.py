"""TLS, with Python's own client and certificates from the `openssl` program."""

import contextlib
import json
import ssl
import subprocess

import pytest

from tests.support.program import lockstep
from tests.support.server import Response, Server, http_bytes, wait_for

BODY = {"prompt": "Hello", "max_tokens": 40, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A `ca` that signs a `middle` one and a `client`; `middle` signs `server`."""
    folder = tmp_path_factory.mktemp("pem")

    def make(name, *more, issuer=None, key="ec -pkeyopt ec_paramgen_curve:P-256 -nodes"):
        words = f"req -x509 -newkey {key} -subj /CN={name} -keyout {name}.key -out {name}.crt"
        words += f" -CA {issuer}.crt -CAkey {issuer}.key" if issuer else ""
        subprocess.run(["openssl", *words.split(), *more], cwd=folder, check=True)

    make("ca", "-addext", "keyUsage=keyCertSign")
    make("middle", "-addext", "keyUsage=keyCertSign", issuer="ca")
    make("server", "-addext", "subjectAltName=IP:127.0.0.1", issuer="middle")
    make("client", issuer="ca")
    make("stranger", key="ed25519 -nodes")
    make("locked", key="ed25519 -passout pass:word")
    chain = "".join((folder / name).read_text() for name in ("server.crt", "middle.crt"))
    (folder / "chain.crt").write_text(chain)
    whole = (folder / "server.key").read_text() + chain
    (folder / "whole.pem").write_text(whole, encoding="utf-16", newline="\r\n")
    return folder


class SecureServer(Server):
    def __init__(self, model, pem, *flags):
        super().__init__(model, *flags, processes=0)
        self.context = ssl.create_default_context(cafile=pem / "ca.crt")

    def connect(self, **options):
        plain = super().connect()
        options |= {"server_hostname": "127.0.0.1", "suppress_ragged_eofs": False}
        return self.context.wrap_socket(plain, **options)


@pytest.fixture(scope="module")
def secure(tiny_model, pem):
    flags = ["--ssl-certfile", pem / "chain.crt", "--ssl-keyfile", pem / "server.key"]
    with SecureServer(tiny_model, pem, *flags, "--dtype", "float32") as server:
        yield server


def test_the_official_client_gets_the_same_answer(secure, server):
    import openai

    assert secure.url.startswith("https://")
    expected = server.complete(**BODY)["choices"][0]["text"]
    http = openai.DefaultHttpxClient(verify=secure.context, trust_env=False)
    with secure.client().with_options(http_client=http) as client:
        ask = {"model": "", "prompt": "Hello", "extra_body": BODY}
        assert client.completions.create(**ask).choices[0].text == expected
        chunks = client.completions.create(**ask, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_large_and_pipelined_requests_and_a_clean_end(secure):
    text = "Hello there. " * 5000
    tokens = secure.json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    requests = http_bytes("POST", "/v1/completions", BODY)
    requests += http_bytes("POST", "/detokenize", {"tokens": tokens}, {"Connection": "close"})
    with secure.connect() as connection:
        connection.sendall(requests)
        # This raises if the socket closes without TLS's own closing alert.
        replies = b"".join(iter(lambda: connection.recv(65536), b""))
    assert replies.count(b"HTTP/1.1 200 OK") == 2
    assert json.loads(replies.rpartition(b"\r\n\r\n")[2]) == {"prompt": text}


def test_a_refusal_reaches_a_client_that_is_still_sending(secure):
    reply = secure.json("/tokenize", b" " * (17 << 20), status=413)
    assert reply["error"]["code"] == "body_too_large"


@pytest.mark.parametrize("politely", [False, True])
def test_a_client_that_leaves_cancels_its_request(secure, politely):
    aborted = secure.metric("request_success_total", finished_reason="abort")
    with secure.send("/v1/completions", BODY | {"max_tokens": 8000, "n": 32}) as connection:
        wait_for(lambda: secure.metric("num_requests_running") > 0)
        if politely:  # It sends the closing alert, and keeps its socket open.
            connection.setblocking(False)
            with contextlib.suppress(ssl.SSLError):
                connection.unwrap()
        else:
            connection.close()
        wait_for(lambda: secure.metric("request_success_total", finished_reason="abort") > aborted)


def test_plain_http_is_told_why_not_and_other_bytes_harm_nobody(secure):
    with Server.connect(secure) as silent, Server.connect(secure) as plain:
        silent.sendall(b"\x16\x03\x01")
        plain.sendall(http_bytes("POST", "/v1/completions", BODY))
        assert Response(plain).json()["error"]["code"] == "tls_required"
        assert secure.json("/health") == {"status": "ok"}


def test_the_servers_own_page_is_under_https(secure):
    secure.json("/version", headers={"Origin": "https://localhost"})
    secure.json("/version", headers={"Origin": "http://localhost"}, status=403)


def test_clients_certificates_and_one_file_as_windows_saves_it(tiny_model, pem):
    flags = ["--ssl-certfile", pem / "whole.pem", "--ssl-ca-certs", pem / "ca.crt"]
    flags += ["--ssl-cert-reqs", 2, "--ssl-ciphers", "ECDHE+CHACHA20", "--idle-timeout", 2]
    with SecureServer(tiny_model, pem, *flags) as server, Server.connect(server) as silent:
        for name in (None, "stranger"):
            if name:
                server.context.load_cert_chain(pem / f"{name}.crt", pem / f"{name}.key")
            with pytest.raises((ssl.SSLError, ConnectionError)):
                server.json("/health")

        server.context = ssl.create_default_context(cafile=pem / "ca.crt")
        server.context.load_cert_chain(pem / "client.crt", pem / "client.key")
        assert server.json("/health") == {"status": "ok"}
        server.context.maximum_version = ssl.TLSVersion.TLSv1_2
        with server.connect() as first, server.connect(session=first.session) as second:
            assert "CHACHA20" in first.cipher()[0]
            assert second.session_reused
        assert silent.recv(1) == b""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("keyfile=server.key", "need --ssl-certfile"),
        ("certfile=absent.crt", "--ssl-certfile: "),
        ("certfile=server.key", "must hold the server's certificate"),
        ("certfile=server.crt", "with no --ssl-keyfile"),
        ("certfile=server.crt keyfile=client.key", "must hold the certificate's private key"),
        ("certfile=server.crt keyfile=stranger.key", "is not the key of"),
        ("certfile=locked.crt keyfile=locked.key", "no passphrase"),
        ("certfile=whole.pem cert-reqs=2", "needs --ssl-ca-certs"),
        ("certfile=whole.pem cert-reqs=3", "--ssl-cert-reqs is 3"),
        ("certfile=whole.pem ciphers=ROT13", "selects none"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(pem, monkeypatch, flags, message):
    monkeypatch.chdir(pem)
    words = [f"--ssl-{flag}" for flag in flags.split()]
    assert message in lockstep("serve", ".", "--port", 0, *words, status=2).stderr
