"""Whether the ranks' NCCL calls match: `agree.py PREFIX`, after a run with NULL_NCCL_LOG=PREFIX.

Each communicator's collectives must be the same on all its ranks, and each send must meet a receive
of its size. It does not look for deadlocks between communicators.
"""

import sys
from collections import defaultdict
from pathlib import Path


def calls_in(file):
    """Each call's name and fields."""
    lines = (line.split() for line in file.read_text().splitlines() if "comm=" in line)
    return [(call, dict(field.split("=") for field in fields)) for call, *fields in lines]


def mismatches(prefix):
    """The communicators whose ranks disagree, and the count of all calls."""
    collectives, transfers = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    calls = [call for file in prefix.parent.glob(f"{prefix.name}.*") for call in calls_in(file)]
    for call, f in calls:
        if call in ("send", "recv"):
            ends = (f["rank"], f["peer"]) if call == "send" else (f["peer"], f["rank"])
            transfers[f["comm"], *ends][call].append((f["count"], f["type"]))
        else:
            own = collectives[f["comm"], int(f["size"])][f["rank"]]
            own.append((call, f["count"], f["type"], f["peer"]))
    wrong = [
        comm
        for (comm, size), ranks in collectives.items()
        if len(ranks) != size or len(set(map(tuple, ranks.values()))) > 1
    ]
    wrong += [key for key, sides in transfers.items() if sides["send"] != sides["recv"]]
    return wrong, len(calls)


if __name__ == "__main__":
    wrong, count = mismatches(Path(sys.argv[1]))
    print(f"{count} calls; mismatched: {wrong}")
    sys.exit(bool(wrong) or not count)
