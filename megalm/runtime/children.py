"""Worker processes that must not outlive the process that forked them."""

import multiprocessing
import os
import threading
import time


def exit_with_parent() -> None:
    """Call it in the worker. Else that of a killed job would block on its queue for ever, and hold
    the job's output and locks.

    It asks who its parent is, as every process forked later keeps the parent's pipes open.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        while os.getppid() == parent.pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
