"""Reads a paged API by its cursor, with retries, and resumes without fetching old pages again."""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import headrace as hr

PAGES, PAGE_SIZE = 12, 10
asked = []


class Handler(BaseHTTPRequestHandler):
    """Each page names the next. The first requests for two of them are refused."""

    def do_GET(self):
        page = int(self.path.partition("cursor=")[2] or 0)
        refusal = None if page in asked else {2: 503, 9: 429}.get(page)
        asked.append(page)
        self.send_response(refusal or 200)
        if refusal == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        if not refusal:
            items = list(range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE))
            following = str(page + 1) if page + 1 < PAGES else None
            self.wfile.write(json.dumps({"items": items, "next": following}).encode())

    def log_message(self, *args):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
api = f"http://127.0.0.1:{server.server_port}/items"
client = hr.per_worker(lambda: urllib.request.build_opener(urllib.request.ProxyHandler({})))


def get(cursor):
    with client().open(f"{api}?cursor={cursor}", timeout=10) as response:
        return json.load(response)


class Pages:
    """An iterator whose state is the cursor, so a resume starts there."""

    cursor = ""

    def __iter__(self):
        return self

    def __next__(self):
        if self.cursor is None:
            raise StopIteration
        # A map over one element lends its retries and its rate to a single call.
        [page] = hr.source([self.cursor]).map(get, retries=5, rate=50)
        self.cursor = page["next"]
        return page

    def state_dict(self):
        return {"cursor": self.cursor}

    def load_state_dict(self, state):
        self.cursor = state["cursor"]


items = hr.generate(Pages).flat_map(lambda page: page["items"])

with items.prefetch() as loader:
    before = [item for _, item in zip(range(55), loader, strict=False)]
    checkpoint = json.dumps(loader.state_dict())
print(f"Stopped after item {before[-1]}, in the middle of page {before[-1] // PAGE_SIZE}.")

asked.clear()
with items.prefetch() as loader:
    loader.load_state_dict(json.loads(checkpoint))
    after = list(loader)
server.shutdown()

print(f"After the resume, the server was asked for the pages {asked}.")
assert before + after == list(range(PAGES * PAGE_SIZE))
assert min(asked) == 5 and asked.count(9) == 2
print("Each item came once, and no finished page was fetched again.")
