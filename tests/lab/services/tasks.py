"""A Celery application. When run as a script, it calls its task twice a second."""

import os
import time

from celery import Celery, signals

MAX_CALL_COUNT = 5_000

app = Celery("reports", broker=os.environ["LAB_URL"])
# A classic queue would be unavailable while its node is down, which depends on HAProxy's choice.
app.conf.update(task_default_queue="reports", task_default_queue_type="quorum", task_acks_late=True)
app.conf.update(broker_transport_options={"confirm_publish": True}, worker_detect_quorum_queues=True)


def log_event(event, message_id=""):
    with open(os.environ["LAB_LOG"], "a") as log:
        log.write(f"{time.time():.6f} {event} {message_id}\n")


@signals.worker_ready.connect
def log_worker_ready(**_):
    log_event("connected")


@app.task(name="reports.render")
def render_report(number):
    log_event("delivered", f"report-{number}")
    time.sleep(0.02)


if __name__ == "__main__":
    log_event("connected")
    for number in range(MAX_CALL_COUNT):
        log_event("published", f"report-{number}")
        try:
            render_report.delay(number)
        except Exception as error:
            print(repr(error), flush=True)
            log_event("failed", f"report-{number}")
        time.sleep(0.5)
