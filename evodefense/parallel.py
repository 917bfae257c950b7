"""Many slow calls at once, in order, with progress on standard error."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")

WORKERS = 16  # as many as a local model generates in one batch


def _submitted(
    pool: ThreadPoolExecutor, work: Callable[[T], R], items: Iterable[T]
) -> Iterator[Future[R]]:
    """An item that cannot be read fails in its turn, after the results before it."""
    try:
        for item in items:
            yield pool.submit(work, item)
    except Exception as error:
        failed: Future[R] = Future()
        failed.set_exception(error)
        yield failed


def each(
    work: Callable[[T], R], items: Iterable[T], what: str, workers: int = WORKERS
) -> Iterator[R]:
    """Reads only a little ahead, so a file of any size takes the same memory."""
    total = len(items) if isinstance(items, Sized) else None
    pool = ThreadPoolExecutor(workers)
    ahead: deque[Future[R]] = deque()
    try:
        with tqdm(total=total, desc=what, unit=" rows", mininterval=1) as bar:
            for job in _submitted(pool, work, items):
                ahead.append(job)
                ahead[-1].add_done_callback(lambda _: bar.update())
                if len(ahead) > 8 * workers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
