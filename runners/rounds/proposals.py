"""The sampler's answers to budgeted searches: from the store if they are there, or else from workers.

They are stored so that a search replays alike on another machine, or with another version of Optuna.
"""

import queue
from concurrent.futures import ThreadPoolExecutor

from psgd_bench.results.storage import parsing
from psgd_bench.results.storage.records import digest
from psgd_bench.results.storage.store import Store
from psgd_bench.runners.planning.plan import Question
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.worker import Worker

Answer = list[list[float]]


def _key(question: Question) -> str:
    return digest(vars(question))


def _stored(question: Question, store: Store | None) -> Answer | None:
    answer = store.memo(_key(question), parsing.points) if store else None
    return answer if answer and [len(point) for point in answer] == [len(question.axes)] * question.count else None


def _proposed(questions: list[Question], workers: list[Worker]) -> list[Answer]:
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers[: len(questions)]:
        worker.start()  # A process ends with the thread that started it.
        idle.put(worker)

    def propose(question: Question) -> Answer:
        worker = idle.get()
        try:
            return worker.call(calls.propose, question)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        return list(threads.map(propose, questions))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # An interrupt must not wait for the rest.


def answers(
    questions: list[Question], store: Store | None, others: list[Store], workers: list[Worker], keep: bool
) -> list[Answer]:
    """The workers must have no trials to run."""
    by_key = {_key(question): question for question in questions}
    found = {key: answer for key, question in by_key.items() if (answer := _stored(question, store))}
    missing = [key for key in by_key if key not in found]
    for other in others:
        found |= {key: answer for key in missing if key not in found and (answer := _stored(by_key[key], other))}
    new = [key for key in missing if key not in found]
    found.update(zip(new, _proposed([by_key[key] for key in new], workers)))
    if store and keep:
        for key in missing:
            store.add_memo(key, found[key])
    return [found[_key(question)] for question in questions]
