"""A Celery test suite: starts a real worker, and calls its tasks from several threads.

usage: tasks.py [REGRESSION]
"""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from celery import Celery
from celery.exceptions import Reject

# The worker process imports this file, so REGRESSION is passed to it through the environment.
if __name__ == "__main__":
    os.environ["REGRESSION"] = "".join(sys.argv[1:])
REGRESSION = os.environ["REGRESSION"]

app = Celery("tasks", broker="amqp://app:correct-horse-battery@127.0.0.1", backend="rpc://")
app.conf.update(
    broker_transport_options={"confirm_publish": REGRESSION != "no-confirms"},
    task_acks_late=True,
    task_default_queue="mail",
    worker_prefetch_multiplier=50 if REGRESSION == "large-prefetch" else 2,
)


@app.task(name="send", bind=True)
def send_mail(self, index):
    time.sleep(random.random() / 50)
    if index == 0 and not self.request.retries:
        raise self.retry(countdown=0.1)
    return index


@app.task(name="audit", ignore_result=True)
def run_audit():
    if REGRESSION == "drops-failures":
        raise Reject(requeue=False)


def call_tasks(count):
    run_audit.delay()
    results = [send_mail.delay(index) for index in range(count)]
    assert [result.get(timeout=60) for result in results] == list(range(count))


if __name__ == "__main__":
    command = [sys.executable, "-B", "-m", "celery", "-q", "-A", "tasks", "worker", "-c", "2", "-l", "error"]
    worker_name = f"mailer@runner-{random.choice(['ash', 'birch', 'cedar'])}"
    with subprocess.Popen([*command, "-n", worker_name], cwd=Path(__file__).parent) as worker:
        try:
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(call_tasks, [random.randint(3, 8) for _ in range(3)]))
        finally:
            worker.terminate()
