"""Speaks as `race_worker.py` does, and notes in a shared file what it holds and when it works."""

import json
import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

race = Connection(int(sys.argv[1]))
case, diary = race.recv(), Path(os.environ["DIARY"])


def note(event):
    with diary.open("a") as file:
        file.write(json.dumps([case.name, event]) + "\n")


def ask(kind, work):
    race.send((kind, None))
    race.recv()
    time.sleep(0.05)  # so that a signal to the others has arrived
    for _ in range(3):
        note(work)
        time.sleep(0.02)


is_first_attempt = case.name not in diary.read_text()
ask("imported", "compiles")
if case.name == "smiles:hf":
    sys.exit("a broken library")
ask("compiled", "warms up")
if case.name == "gpt:hf" or (case.name == "bert:hf" and is_first_attempt):
    note("ends")
    race.send(("failed", {"error": "out of memory", "lacks_memory": True}))
else:
    ask("ready", "is timed")
    note("ends")
    race.send(("timed", {"tokens_per_s": 1}))
    race.send(("profiled", None))
    race.send(("kernels", {}))
time.sleep(60)  # the race must end it
