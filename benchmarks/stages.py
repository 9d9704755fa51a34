"""Where the time goes: a sampling profiler that gives each moment to the stage whose code is running."""

import collections
import signal
import time
from pathlib import Path

import turnpack

STAGES = {  # the longest of these starts that a file's path has is the one that counts
    "Read": ["read/", "stores/"],
    "Normalise": ["formats/", "coerce", "limits", "recurring"],
    "Template": ["template/compiled", "template/codegen", "template/sandbox", "template/fast_paths/guards"],
    "Find spans": ["chat/", "template/"],
    "Tokenize": ["chat/tokenize", "tokens/"],
    "Keys, mask, store": ["tokens/mask", "tokens/truncate", "corpus/"],
    "Plan, collate": ["batching/"],
}
_ROOT = f"{Path(turnpack.__file__).parent}/"
_STARTS = sorted(((_ROOT + start, stage) for stage, starts in STAGES.items() for start in starts), reverse=True)


def seconds_by_stage(function, *arguments):
    """A signal waits for native code to return, so each sample weighs as much as the time since the last."""
    spent, last = collections.Counter(), time.process_time()

    def sample(_, frame):
        nonlocal last
        spent[_stage(frame)] += time.process_time() - last
        last = time.process_time()

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        function(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return spent


def _stage(frame):
    """That of the innermost caller that has one. Outside the library, batches are being read."""
    while frame is not None:
        for start, stage in _STARTS:
            if frame.f_code.co_filename.startswith(start) and frame.f_code.co_name != "parse_json":
                return stage
        frame = frame.f_back
    return "Plan, collate"
