"""How a serial segment's stages find the job that they are part of: by their thread."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.scheduler.job import Job
    from headrace.scheduler.pool import ThreadHandle


class _Hosting(threading.local):
    job: Job
    host: ThreadHandle | None = None


hosting = _Hosting()
