"""Stops the embedded Redis if its last user is killed before it can. Exits when Redis does.

It runs as a bare script in Redis's directory, and so costs a few megabytes.
"""

import fcntl
import os
import socket
import threading


def run_watchdog() -> None:
    with socket.socket(socket.AF_UNIX) as redis, open("users.lock", "ab") as reference_lock:
        redis.connect("redis.sock")
        if os.fork():
            return

        def stop_when_unused() -> None:
            fcntl.flock(reference_lock, fcntl.LOCK_EX)
            redis.sendall(b"SHUTDOWN\r\n")

        threading.Thread(target=stop_when_unused, daemon=True).start()
        redis.recv(1)  # returns when Redis ends, for whatever reason


if __name__ == "__main__":
    run_watchdog()
