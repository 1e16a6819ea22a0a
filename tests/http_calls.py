"""A loopback server that answers as a test tells it to, and a GET with each common client."""

import contextlib
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """`/404` gets that status. Any other path gets 200, once `refusals` are used up."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.times, self.refusals = [], []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.times.append(time.monotonic())
        path = self.path[1:].partition("?")[0]
        status, headers = int(path) if path.isdigit() else 200, {"X-Reason": "none"}
        with contextlib.suppress(IndexError):
            status, headers = self.server.refusals.pop(0)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def with_urllib(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.status


def with_requests(url):
    import requests

    with requests.Session() as session:
        session.trust_env = False
        reply = session.get(url)
    reply.raise_for_status()
    return reply.status_code


def with_httpx(url):
    import httpx

    return httpx.get(url, trust_env=False, verify=False).raise_for_status().status_code


async def with_aiohttp(url):
    import aiohttp

    async with aiohttp.ClientSession() as session, session.get(url, raise_for_status=True) as reply:
        return reply.status


CLIENTS = [with_urllib, with_requests, with_httpx, with_aiohttp]
