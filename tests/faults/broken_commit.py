"""The `runwatch` command with the commit order broken on purpose: records are acknowledged now, and written later."""

import time
from collections import deque

from runwatch_processors.stream.pipeline import Pipeline
from runwatch_server.__main__ import main

_BEHIND_S = 2
_commit, _unwritten = Pipeline.commit, deque()


def commit_later(pipeline, records, meanwhile=lambda: None):
    while _unwritten and _unwritten[0][0] < time.monotonic():
        _commit(pipeline, _unwritten.popleft()[1])
    _unwritten.append((time.monotonic() + _BEHIND_S, records))
    meanwhile()


if __name__ == "__main__":
    Pipeline.commit = commit_later
    main()
