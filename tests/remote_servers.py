"""An HTTP server on loopback that counts what it sends of a folder, and misbehaves to order."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import time
from urllib.parse import quote, unquote


class Server(http.server.ThreadingHTTPServer):
    """`fault(name, number)` may say what goes wrong with a request: a status, or a word below."""

    request_queue_size = 128

    def __init__(self, folder, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda name, number: None
        self.serves_ranges = True
        self.token = None
        self.lock = threading.Lock()
        self.requests = self.sent = self.waiting = self.most_waiting = 0

    def handle_error(self, request, client_address):
        """Clients hang up once they have what they need."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        name = unquote(self.path.partition("?")[0].lstrip("/"))
        with server.lock:
            server.requests += 1
            fault = server.fault(name, server.requests)
        if fault in ("delay", "silence"):
            self._wait(0.05 if fault == "delay" else 2)
        if fault in ("hang up", "silence"):
            self.close_connection = True
        elif isinstance(fault, tuple):  # a status and its headers
            self._reply(fault[0], b"", fault[1])
        elif isinstance(fault, int):
            self._reply(fault, b"<html>Something went wrong</html>")
        else:
            self._serve(name, fault)

    def _serve(self, name, fault):
        server = self.server
        if server.token and server.token not in self.path + self.headers.get("Authorization", ""):
            self._reply(403, b"")
        elif (server.folder / name).is_file():
            self._send(server.folder / name, fault)
        elif (server.folder / name).is_dir():
            names = [path.name + "/" * path.is_dir() for path in (server.folder / name).iterdir()]
            page = "".join(f'<a href="{name}">{name}</a>' for name in names)
            self._reply(200, page.encode(), {"Content-Type": "text/html"})
        else:
            self._reply(404, b"")

    do_HEAD = do_GET

    def _wait(self, seconds):
        server = self.server
        with server.lock:
            server.waiting += 1
            server.most_waiting = max(server.most_waiting, server.waiting)
        time.sleep(seconds)
        with server.lock:
            server.waiting -= 1

    def _send(self, path, fault):
        data = path.read_bytes()
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (wanted and self.server.serves_ranges):
            return self._reply(200, data, headers, fault)
        start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
        if start >= len(data):
            return self._reply(416, b"", headers | {"Content-Range": f"bytes */{len(data)}"})
        if fault == "another range" and start:
            start, stop = start - 1, stop - 1
        if fault == "short":
            stop = (start + stop + 1) // 2
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self._reply(206, data[start:stop], headers, fault)

    def _reply(self, status, body, headers=None, fault=None):
        self.send_response(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        if fault != "no length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if fault in ("cut", "no length"):
            body, self.close_connection = body[: len(body) // 2], True
        if self.command == "GET":
            with self.server.lock:
                self.server.sent += len(body)
            self.wfile.write(body)


class HubHandler(_Handler):
    """The Hugging Face Hub, with the folder as its dataset `me/data`. Files come by a redirect."""

    def _serve(self, name, fault):
        folder = self.server.folder
        versions = {path: path.stat().st_mtime_ns for path in sorted(folder.rglob("*"))}
        if name.startswith("files/"):
            return super()._serve(name.removeprefix("files/"), fault)
        if self.server.token and self.server.token not in self.headers.get("Authorization", ""):
            return self._reply(401, b"")
        if re.fullmatch("api/datasets/me/data(/revision/main)?", name):
            return self._reply(200, b'{"id": "me/data"}')
        found = re.fullmatch("(?:api/)?datasets/me/data/(tree|resolve)/main/?(.*)", name)
        if not found or not (path := folder / found[2]).exists():
            code = "EntryNotFound" if found else "RepoNotFound"
            return self._reply(404, b"", {"X-Error-Code": code})
        if found[1] == "resolve":
            place = f"/files/{quote(found[2])}?{self.server.token}"
            return self._reply(302, b"", {"Location": place, "X-Repo-Commit": _hash(versions)})
        if path.is_file():
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        entries = [
            {
                "type": "file" if each.is_file() else "directory",
                "path": str(each.relative_to(folder)),
                "size": each.stat().st_size,
                "oid": _hash(versions[each]),
            }
            for each in path.glob("**/*" if "recursive=true" in self.path.lower() else "*")
        ]
        return self._reply(200, json.dumps(entries).encode())


def _hash(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()


@contextlib.contextmanager
def serving(folder, handler=_Handler):
    with Server(folder, handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
