"""Files behind a URL.

`remote` decides which byte ranges to fetch, and when. `stores` makes each request through fsspec
and retries it. `servers` and `hub` are the stores for HTTP, S3 and the Hugging Face Hub.
`replies` reads what a server's error says, and `credentials` keeps secrets out of messages.
`local_cache/` keeps what was fetched on a local disk.
"""
