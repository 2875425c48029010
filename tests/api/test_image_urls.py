"""Fetching. Every URL here names one of these tests' own loopback servers, whichever way it is read."""

import gzip
import hashlib
import logging
import socket
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from glm_ray.api import limits
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from tests.api.helpers import CHAT, HELLO, MESSAGES, shown
from tests.support.images import image_part, picture, saved

FILE, OTHER_FILE = (saved(picture(56, 56, seed)) for seed in range(2))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(self.server.status)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            for part in self.server.parts():
                self.wfile.write(part)

    def log_message(self, *_):
        pass


@contextmanager
def serving(certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            certificate.configure_cert(tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.paths, server.status, server.headers, server.parts = [], 200, {}, lambda: [FILE]
        server.place = f"127.0.0.1:{server.server_port}"
        server.url = f"{'https' if certificate else 'http'}://{server.place}/a.png?token=hush"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def allow(seer, *hosts):
    seer.serve(replace(seer.model, allowed_media_domains=list(hosts)))


@pytest.fixture
def listed(seer):
    with serving() as server:
        allow(seer, server.place)
        yield server


@pytest.fixture
def unlisted():
    with serving() as server:
        yield server
        assert not server.paths


def asking(*urls):
    return {"messages": [{"role": "user", "content": list(map(image_part, urls))}]}


def refusal(seer, *urls, status=400):
    response = seer.http.post(CHAT, json=asking(*urls))
    assert response.status_code == status and "hush" not in response.text
    return response.text


def test_content_counts_and_not_the_url(seer, listed):
    as_block = {"type": "image", "source": {"type": "url", "url": listed.url}}
    for file in (FILE, OTHER_FILE):
        listed.parts = lambda file=file: [file]
        shown(seer, MESSAGES, {"messages": [{"role": "user", "content": [as_block, as_block]}]})
        assert [image.digest for image in seer.last_request.images] == 2 * [hashlib.sha256(file).digest()]
    assert listed.paths == 2 * ["/a.png?token=hush"]


def test_a_host_without_a_port_allows_every_port(seer, listed):
    allow(seer, "127.0.0.1")
    assert seer.http.post("/tokenize", json=asking(listed.url)).status_code == 200


def test_https_needs_a_trusted_certificate_for_that_host(seer, monkeypatch):
    authority = trustme.CA()
    authority.configure_trust(trusting := ssl.create_default_context())
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)  # it reads $SSL_CERT_FILE on import
    allow(seer, "127.0.0.1")
    with serving(authority.issue_cert("127.0.0.1")) as server:
        shown(seer, CHAT, asking(server.url))
        assert seer.last_request.images[0].digest == hashlib.sha256(FILE).digest()
    for certificate in (trustme.CA().issue_cert("127.0.0.1"), authority.issue_cert("another.example")):
        with serving(certificate) as server:
            assert "CertificateError" in refusal(seer, server.url) and not server.paths


def test_by_default_nothing_is_fetched(seer, unlisted):
    assert "allowed_media_domains" in refusal(seer, unlisted.url)


@pytest.mark.parametrize(
    "form",
    [
        "http://{unlisted}/",
        "http://{listed}@{unlisted}/",
        "http://{unlisted}\\@{unlisted}/",
        "http://{unlisted}#@{listed}/",
        "http://{unlisted}?@{listed}/",
        "http://{unlisted}/{listed}",
        "http://localhost:{port}/",
        "ftp://{listed}/",
        "ws://{listed}/",
    ],
)
def test_only_a_listed_host_is_asked(seer, listed, unlisted, form):
    url = form.format(listed=listed.place, unlisted=unlisted.place, port=listed.server_port)
    assert "its URL is not" in refusal(seer, url) and not listed.paths


def test_no_redirect_is_followed(seer, listed, unlisted):
    listed.status, listed.headers = 302, {"Location": unlisted.url}
    assert "status 302, and no redirect is followed" in refusal(seer, listed.url)


def test_the_environments_proxy_is_not_used(seer, listed, unlisted, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, f"http://{unlisted.place}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    shown(seer, CHAT, asking(listed.url))


def test_nothing_is_decompressed(seer, listed):
    listed.headers, listed.parts = {"Content-Encoding": "gzip"}, lambda: [gzip.compress(FILE)]
    assert "no PNG" in refusal(seer, listed.url)


def endless(pause_s):
    while True:
        yield bytes(2**16)
        time.sleep(pause_s)


def test_time_and_bytes_are_bounded(seer, listed, monkeypatch):
    listed.parts = lambda: endless(0)
    assert "larger than 20 MiB" in refusal(seer, listed.url)
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 2**20)
    listed.parts = lambda: [bytes(2**19)]
    assert "body is larger than 1 MiB" in refusal(seer, listed.url, listed.url + "2", status=413)
    monkeypatch.setattr(limits, "MAX_FETCH_S", 0.2)
    listed.parts = lambda: endless(0.1)
    assert "not fetched within 0.2 s" in refusal(seer, listed.url)


def test_a_failed_fetch_is_named_but_its_url_is_never_logged(seer, listed, caplog):
    caplog.set_level(logging.INFO)
    listed.status = 404
    assert "status 404" in refusal(seer, listed.url)
    assert "can't perceive: its host" in shown(seer, CHAT, {"messages": [*asking(listed.url)["messages"], HELLO]})
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        allow(seer, place := f"127.0.0.1:{deaf.getsockname()[1]}")
        assert "failed with ClientConnectorError" in refusal(seer, f"http://{place}/?hush")
    assert caplog.text and "hush" not in caplog.text


def test_the_setting_takes_hosts_and_nothing_else():
    settings = Settings.parse({"model": "m", "allowed_media_domains": "A.example, b.example:8080,[::1]"})
    assert settings.allowed_media_domains == ["a.example", "b.example:8080", "[::1]"]
    for host in ("*", "*.example", "https://a.example", "a.example/images", ""):
        with pytest.raises(DeploymentError, match=r"allowed_media_domains: .* a host's whole name"):
            Settings.parse({"model": "m", "allowed_media_domains": [host]})
