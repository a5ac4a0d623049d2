"""A Celery application. When run as a script, it starts a worker, calls its tasks and stops the worker."""

import os
import subprocess
import sys
import time
from pathlib import Path

from celery import Celery
from celery.exceptions import Ignore

app = Celery("shop", broker=os.environ["LAB_URL"], backend="rpc://")


@app.task(name="shop.add")
def add_numbers(left, right):
    return left + right


@app.task(name="shop.charge", bind=True, acks_late=True)
def charge_amount(task, amount):
    if not task.request.retries:
        task.retry(countdown=1, throw=False)
        raise Ignore  # Raising Retry would send a traceback with local paths over the wire.
    return amount


if __name__ == "__main__":
    command = [sys.executable, "-m", "celery", "-q", "-A", "celery_app", "worker", "-c", "1", "-n", "worker@lab"]
    with subprocess.Popen(command, cwd=Path(__file__).parent, env=os.environ | {"C_FORCE_ROOT": "1"}) as worker:
        try:
            time.sleep(6)
            results = [add_numbers.delay(number, 2) for number in range(5)] + [charge_amount.delay(42)]
            print([result.get(timeout=30) for result in results])
            time.sleep(1)
        finally:
            worker.terminate()
    app.close()
