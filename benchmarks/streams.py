"""The built-in models behind a real worker: many streams at once, and short behind long."""

import json
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from shapebuckets_service.client import request_json

from .harness import Comparison, timed
from .serving import worker
from .workloads import paragraphs

ROUNDS, TOKENS, PASSAGES = 3, 64, 64
TOPICS = "lighthouse", "fox", "train", "river", "baker", "comet", "violin", "glacier"


def story(url: str, topic: str, tokens: int) -> int:
    """Streams a greedy reply, and returns its length."""
    body = {
        "model": "generate",
        "messages": [{"role": "user", "content": f"Write a long story about a {topic}."}],
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as events:
        *_, usage, _done = filter(bytes.strip, events)
    return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]


def throughput(url: str) -> Comparison:
    """From the first request to the last token, so the prompts are included."""

    def rate(topics: tuple[str, ...]) -> float:
        with ThreadPoolExecutor(len(topics)) as pool:
            count, seconds = timed(lambda: sum(pool.map(lambda x: story(url, x, TOKENS), topics)))
        return count / seconds

    rounds = [(rate(TOPICS), rate(TOPICS[:1])) for _ in range(ROUNDS)]
    together, alone = map(statistics.median, zip(*rounds, strict=True))
    rates = {f"{len(TOPICS)} streams": together, "1 stream": alone}
    return Comparison("Streaming SmolLM2", "tokens/s", rates, at_least={"1 stream": 2.2})


def short_behind_long(title: str, short: Callable, long: Callable) -> Comparison:
    """The short request's whole time, of which its wait is only a part."""
    rounds = []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(ROUNDS):
            running = pool.submit(timed, long)
            time.sleep(0.2)
            rounds.append((timed(short)[1], running.result()[1]))
    medians = map(statistics.median, zip(*rounds, strict=True))
    seconds = dict(zip(("the short one", "the long one"), medians, strict=True))
    return Comparison(title, "s", seconds, at_most={"the long one": 0.25})


def run() -> Iterator[Comparison]:
    passages = [" ".join(paragraphs(8, seed)) for seed in range(PASSAGES)]
    with worker("--generate") as url:

        def embed(texts: list[str]) -> None:
            request_json(f"{url}/v1/embeddings", {"model": "embed", "input": texts})

        yield throughput(url)
        yield short_behind_long(
            "4 tokens behind 128", lambda: story(url, "fox", 4), lambda: story(url, "train", 128)
        )
        yield short_behind_long(
            f"A query behind {PASSAGES} passages",
            lambda: embed(["A query"]),
            lambda: embed(passages),
        )
