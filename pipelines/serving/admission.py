"""Admission control: bounded job queues that answer 503 when full, and a bounded in-memory upload parser."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from fire_core.vision.images import open_header
from pipelines.serving.schemas import DetectRequest

MAX_PENDING_JOBS = 128  # queued or running
MAX_HELD_BYTES = 512 * 1024**2  # of all uploads together
MAX_WAIT_SECONDS = 20
MAX_INLINE_SECONDS = 0.05
# Threads and no batches: a batch is no faster on a CPU, and threads also decode in parallel.
THREAD_COUNT = min(max(len(os.sched_getaffinity(0)), 2), 8)
LARGE_IMAGE_SIDE = 4096  # px; a longer side selects the queue that decodes one image at a time
MAX_QUEUE_BYTES = MAX_HELD_BYTES // 4  # for each of the two queues, which leaves half for untiled requests
MAX_UPLOAD_BYTES = 32 * 1024**2
UPLOAD_TIMEOUT_SECONDS = 60
IMAGE_FIELD = "image"
_MAX_PARTS = 32
_UPLOAD_HINT = f"send one image file as the multipart/form-data field '{IMAGE_FIELD}'; URLs and paths are never read"


class AdmissionController:
    """Limits the number, age and bytes of pending jobs. Used only from the event loop, so it needs no lock."""

    def __init__(self, thread_count: int = THREAD_COUNT, max_held_bytes: int = MAX_HELD_BYTES) -> None:
        self._thread_count, self._max_held_bytes = thread_count, max_held_bytes
        self._executor = ThreadPoolExecutor(thread_count, "detect")
        self._arrival_times: dict[object, float] = {}  # oldest first
        self._held_bytes = 0
        self._inline_connection: object = None

    @contextmanager
    def admit_upload(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that reserves an upload's bytes as they arrive, so that a stalled upload blocks no other."""
        self._check_queue()
        reserved_bytes = 0

        def reserve_bytes(byte_count: int) -> None:
            nonlocal reserved_bytes
            if self._held_bytes + byte_count > self._max_held_bytes:
                raise _build_overload_error(f"it holds {self._max_held_bytes // 1024**2} MiB of uploads")
            self._held_bytes += byte_count
            reserved_bytes += byte_count

        try:
            yield reserve_bytes
        finally:
            self._held_bytes -= reserved_bytes

    async def run_job[Result](self, job: Callable[[], Result], connection: object = None) -> Result:
        """Return `job()`, run in a thread unless `connection` is the only client and its last job was fast.

        The thread switch costs a sixth of a small frame's time, and gains nothing while no other job is pending.
        """
        self._check_queue()
        is_inline = connection is not None and connection == self._inline_connection and not self._arrival_times
        job_id, self._inline_connection = object(), None
        self._arrival_times[job_id] = start_time = time.monotonic()
        # The executor keeps a cancelled job queued until a thread is free, and must not keep its upload alive.
        pending_jobs = [job]
        try:
            if is_inline:
                return job()
            return await asyncio.get_running_loop().run_in_executor(self._executor, lambda: pending_jobs.pop()())
        finally:
            pending_jobs.clear()
            del self._arrival_times[job_id]
            if not self._arrival_times and time.monotonic() - start_time < MAX_INLINE_SECONDS:
                self._inline_connection = connection

    def _check_queue(self) -> None:
        if len(self._arrival_times) >= MAX_PENDING_JOBS:
            raise _build_overload_error(f"{MAX_PENDING_JOBS} images are waiting")
        # The first thread_count jobs are running, and one slow job among them is not an overload.
        if len(self._arrival_times) > self._thread_count:
            oldest_arrival_time = list(self._arrival_times.values())[self._thread_count]
            if time.monotonic() - oldest_arrival_time > MAX_WAIT_SECONDS:
                raise _build_overload_error(f"images have been waiting for over {MAX_WAIT_SECONDS} s")


def _build_overload_error(reason: str) -> HTTPException:
    return HTTPException(503, f"the service is overloaded: {reason}; try again shortly", {"Retry-After": "1"})


class TiledQueue:
    """Runs tiled jobs, which can take minutes, in two cancellable queues: for frames and for large images."""

    def __init__(self) -> None:
        self._frames = AdmissionController(thread_count=2, max_held_bytes=MAX_QUEUE_BYTES)
        self._large_images = AdmissionController(thread_count=1, max_held_bytes=MAX_QUEUE_BYTES)

    async def run_job[Result](self, job: Callable[[threading.Event], Result], image: bytes, receive: Receive) -> Result:
        """Return `job(cancel_event)`. If the client disconnects first, set the event and raise ClientDisconnect."""
        long_side = await asyncio.to_thread(lambda: max(open_header(image, "image").size))
        controller = self._large_images if long_side > LARGE_IMAGE_SIDE else self._frames
        cancel_event = threading.Event()
        with controller.admit_upload() as reserve_bytes:
            reserve_bytes(len(image))
            job_task = asyncio.create_task(controller.run_job(partial(job, cancel_event)))
            disconnect_task = asyncio.create_task(_wait_for_disconnect(receive))
            try:
                await asyncio.wait([job_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
                if not job_task.done():
                    raise ClientDisconnect
                return job_task.result()
            finally:  # also reached when the server shuts down
                job_task.cancel()
                disconnect_task.cancel()
                cancel_event.set()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class _InMemoryParser(MultiPartParser):
    spool_max_size = MAX_UPLOAD_BYTES


async def read_detect_request(request: Request, reserve_bytes: Callable[[int], None]) -> DetectRequest:
    """Parse the form and the query in memory, calling `reserve_bytes` with the size of each body chunk.

    BentoML's parser accepts uploads of any size, fetches a URL given in place of a file, and writes files to disk.
    """
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, _UPLOAD_HINT)
    _check_size(int(request.headers.get("content-length", 0)))
    parser = _InMemoryParser(
        request.headers, _stream_body(request, reserve_bytes), max_files=_MAX_PARTS, max_fields=_MAX_PARTS
    )
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            form = await parser.parse()
    except TimeoutError:
        raise HTTPException(408, f"the upload took over {UPLOAD_TIMEOUT_SECONDS} s") from None
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"the form cannot be read: {error}") from error
    try:
        uploads = form.getlist(IMAGE_FIELD)
        if len(uploads) != 1 or not isinstance(uploads[0], UploadFile):
            raise HTTPException(400, _UPLOAD_HINT)
        # An HTML form sends an unset field empty, and BentoML's client sends None as null.
        fields = [*request.query_params.multi_items(), *form.multi_items()]
        options = {name: value for name, value in fields if value not in ("", "null")}
        return DetectRequest.model_validate({**options, IMAGE_FIELD: await uploads[0].read()})
    except ValidationError as error:
        raise HTTPException(400, "; ".join(f"{item['loc'][0]}: {item['msg']}" for item in error.errors())) from error
    finally:
        await form.close()


async def _stream_body(request: Request, reserve_bytes: Callable[[int], None]) -> AsyncGenerator[bytes]:
    received_bytes = 0
    async for chunk in request.stream():
        received_bytes += len(chunk)
        _check_size(received_bytes)
        reserve_bytes(len(chunk))
        yield chunk


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_UPLOAD_BYTES:
        raise HTTPException(413, f"the request is over the limit of {MAX_UPLOAD_BYTES // 1024**2} MiB")
