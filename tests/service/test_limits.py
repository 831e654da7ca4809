"""What a client can make a real worker hold: bodies, headers and connections."""

import contextlib
import gzip
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from workers import body_of, eventually, running, targets

ECHO = "/v2/models/echo/infer"
LIMITS = {
    "--max-queue": 3,
    "--max-queue-bytes": 20_000_000,
    "--max-header-seconds": 2,
    "--max-connections": 40,
}


@pytest.fixture(scope="module")
def worker():
    flags = (part for pair in LIMITS.items() for part in pair)
    with running(*targets("echo", "hanging"), *flags) as worker:
        yield worker
        assert "Traceback" not in worker.log


def sending(worker, data):
    client = socket.create_connection(("127.0.0.1", int(worker.address.split(":")[1])), 30)
    with contextlib.suppress(ConnectionError):
        client.sendall(data)
    return client


def answer_on(client):
    with contextlib.closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        return response.status, json.load(response)


def is_closed(client):
    with contextlib.suppress(ConnectionError):
        return client.recv(1) == b""
    return True


def upload(length, sent):
    return f"POST {ECHO} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n".encode() + bytes(sent)


def test_bodies_in_progress_take_places_in_the_queue_and_give_them_back(worker):
    with contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(sending(worker, upload(100, 1)))
        eventually(lambda: worker.metric("queue_depth") == 3)
        assert "3 requests (--max-queue)" in worker.infer("echo")[1]["error"]
        assert worker.infer("hanging", file=".")[0] == 200
    eventually(lambda: worker.infer("echo")[0] == 200)


def test_the_queue_is_limited_by_what_its_requests_hold_once_decoded(worker, tmp_path):
    path, gate = "/v2/models/hanging/infer", tmp_path / "gate"
    body = gzip.compress(json.dumps(body_of(file="x" * 12_000_000)).encode())
    with ThreadPoolExecutor(3) as pool:
        busy = pool.submit(worker.infer, "hanging", file=str(gate))
        eventually(gate.with_suffix(".started").exists)
        both = [pool.submit(worker.request, path, body, {"Content-Encoding": "gzip"}) for _ in "ab"]
        status, answer = next(as_completed(both)).result()
        gate.touch()
    assert (busy.result()[0], status) == (200, 429)
    assert [each.result()[0] for each in both].count(429) == 1
    assert "--max-queue-bytes" in answer["error"]


def test_many_small_bodies_that_expand_are_refused_in_bounded_memory(worker):
    data = b"1," * 8_000_000
    text = b'{"inputs":[{"name":"FP32","datatype":"FP32","shape":[1,3],"data":[%b1]}]}' % data
    body, headers = gzip.compress(text), {"Content-Encoding": "gzip"}
    memory = [worker.metric("process_resident_memory_bytes")]
    with ThreadPoolExecutor(24) as pool:
        sent = [pool.submit(worker.request, ECHO, body, headers) for _ in range(24)]
        while not all(each.done() for each in sent):
            memory.append(worker.metric("process_resident_memory_bytes"))
    assert {each.result()[0] for each in sent} == {400, 429}
    assert max(memory) - memory[0] < 400e6


def test_a_header_is_limited_in_size_on_each_request(worker):
    def request(size):
        return b"GET /v2/health/live HTTP/1.1\r\nA: ".ljust(size - 4, b"a") + b"\r\n\r\n"

    with sending(worker, request(2**16)) as client:
        assert answer_on(client)[0] == 200
        client.sendall(request(2**16 + 1))
        status, answer = answer_on(client)
    assert (status, "--max-header-bytes" in answer["error"]) == (431, True)

    trailer = f"POST {ECHO} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nA: ".encode()
    for start in (b"GET /", b"GET / HTTP/1.1\r\nA: ", trailer):
        with sending(worker, start + b"a" * 2**20):
            pass
    eventually(lambda: worker.metric("dropped_connections_total", reason="header_size") == 4)


def test_a_client_that_stalls_before_its_request_is_closed(worker):
    with (
        sending(worker, b"") as silent,
        sending(worker, b"GET /v2 HTTP/1.1\r\nA") as first,
        sending(worker, b"GET /v2 HTTP/1.1\r\n\r\n") as later,
        sending(worker, upload(10**9, 1)) as refused,
        sending(worker, upload(2, 1)) as uploading,
    ):
        assert (answer_on(later)[0], answer_on(refused)[0]) == (200, 413)
        later.sendall(b"G"), refused.sendall(b"more of the body")
        for client in (first, later):
            status, answer = answer_on(client)
            assert (status, "--max-header-seconds" in answer["error"]) == (408, True)
        assert all(map(is_closed, (silent, first, later, refused)))
        uploading.sendall(b" ")
        assert answer_on(uploading)[0] == 400


def test_stalled_connections_make_way_for_those_that_work(worker):
    with contextlib.ExitStack() as clients:
        uploading = clients.enter_context(sending(worker, upload(2, 1)))
        eventually(lambda: worker.metric("queue_depth") == 1)
        before = worker.metric("process_open_fds")
        for _ in range(150):
            clients.enter_context(sending(worker, b"GET /v2 HT"))
        assert worker.request("/v2/health/live")[0] == 200
        assert worker.metric("process_open_fds") <= before + 40
        assert worker.metric("dropped_connections_total", reason="too_many") > 0
        uploading.sendall(b" ")
        assert answer_on(uploading)[0] == 400
