"""Which jobs run inline on the event loop."""

import asyncio
import threading

from pipelines.serving import admission
from pipelines.serving.admission import AdmissionController


def is_inline():
    return threading.current_thread() is threading.main_thread()


def run_sequentially(*connections):
    async def run_jobs():
        controller = AdmissionController()
        return [await controller.run_job(is_inline, connection) for connection in connections]

    return asyncio.run(run_jobs())


def test_only_a_sole_connection_runs_inline(monkeypatch):
    monkeypatch.setattr(admission, "MAX_INLINE_SECONDS", float("inf"))
    assert run_sequentially("a", "a", "b", "a", "a", None, None) == [False, True, False, False, True, False, False]


def test_job_after_a_slow_job_runs_in_a_thread(monkeypatch):
    monkeypatch.setattr(admission, "MAX_INLINE_SECONDS", 0)
    assert run_sequentially("a", "a") == [False, False]


def test_no_job_runs_inline_while_another_is_pending(monkeypatch):
    monkeypatch.setattr(admission, "MAX_INLINE_SECONDS", float("inf"))

    async def run_jobs():
        controller, release = AdmissionController(), threading.Event()
        slow_task = asyncio.create_task(controller.run_job(release.wait, "b"))
        await asyncio.sleep(0)
        inline_flags = [await controller.run_job(is_inline, "a") for _ in range(2)]
        release.set()
        await slow_task
        return inline_flags

    assert asyncio.run(run_jobs()) == [False, False]
