"""Fetches pages from a slow, unreliable server on this machine: many at once, with retries."""

import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import headrace as hr

PAGES, DELAY = 1000, 0.05
refused = set()


class Handler(BaseHTTPRequestHandler):
    """Answers late, and refuses the first request for every tenth page."""

    def do_GET(self):
        time.sleep(DELAY)
        if self.path.endswith("7") and self.path not in refused:
            refused.add(self.path)
            self.send_error(503)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"This is {self.path}.".encode())

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # The default of 5 would turn most of a burst away.


server = Server(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
urls = [f"http://127.0.0.1:{server.server_port}/page/{number}" for number in range(PAGES)]

# Each worker makes one client, which its calls share. This one bypasses any proxy.
client = hr.per_worker(lambda: urllib.request.build_opener(urllib.request.ProxyHandler({})))


def get(url):
    with client().open(url, timeout=10) as response:
        return response.read().decode()


start = time.perf_counter()
with hr.source(urls).map(get, concurrency=64, retries=3).prefetch() as loader:
    pages = list(loader)
seconds = time.perf_counter() - start
server.shutdown()

print(f"First: {pages[0]!r}  Last: {pages[-1]!r}")
print(f"{len(pages)} pages in {seconds:.1f} s; one at a time would take {PAGES * DELAY:.0f} s.")
print(f"{len(refused)} requests failed and were tried again.")
