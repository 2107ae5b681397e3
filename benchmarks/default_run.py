"""The default pipeline as a new user meets it: a first run, a second, and a misspelt key.

    python -m benchmarks.default_run [CHECKOUT]

One peer is an empty Prefect flow on Prefect's own temporary server, which is what any flow pays. The other
is the first run of another checkout, such as the last release's, with the same packages.
"""

import os
import subprocess
import sys
import tempfile
import time

_EMPTY_FLOW = "from prefect import flow; flow(lambda: None, name='empty')()"


def seconds(folder: str, *arguments: str, code: int = 0, checkout: str = "") -> float:
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    env |= {
        "PREFECT_HOME": f"{folder}/prefect",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120",
        "DO_NOT_TRACK": "1",
    }
    env |= {"PYTHONPATH": os.path.abspath(checkout)} if checkout else {}
    began = time.monotonic()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode != code:
        sys.exit(done.stderr)
    return time.monotonic() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        times = {
            "first run": seconds(folder, "-m", "flows.pretrain"),
            "second run": seconds(folder, "-m", "flows.pretrain"),
            "misspelt key": seconds(folder, "-m", "flows.pretrain", "--set", "train.max_step=1", code=1),
            "empty Prefect flow": seconds(folder, "-c", _EMPTY_FLOW),
        }
    for name, taken in times.items():
        print(f"{name:<20}{taken:6.1f} s{taken / times['empty Prefect flow']:7.2f} times the empty flow")
    for checkout in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            theirs = seconds(folder, "-m", "flows.pretrain", checkout=checkout)
        print(f"{checkout}: {theirs:.1f} s, of which our first run takes {times['first run'] / theirs:.2f}")


if __name__ == "__main__":
    main()
