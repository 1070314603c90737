"""The process that parses large bodies, one at a time, and the format in which the router talks to it.

Each message is a length, a pickled header, and then as many bytes as the header says. The router sends a `Job` with the
body, and gets a `Result` with the fields that the legs share. The process ends when its input does.
"""

import os
import pickle
import struct
import sys
from dataclasses import dataclass
from typing import BinaryIO

from kvpush_router.codecs.base import Codec
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.parsing import Summary, encode_fields, parse_body
from kvpush_router.errors import BadRequest

LENGTH = struct.Struct("!I")


@dataclass
class Job:
    codec: Codec
    envelope: Envelope
    size: int


@dataclass
class Result:
    summary: Summary | BadRequest
    size: int = 0


def pack(header: Job | Result) -> bytes:
    pickled = pickle.dumps(header)
    return LENGTH.pack(len(pickled)) + pickled


def main() -> None:
    os.nice(10)  # if CPU is short, the router's streams come first
    jobs, results = sys.stdin.buffer, sys.stdout.buffer
    while length := jobs.read(LENGTH.size):
        job = pickle.loads(jobs.read(*LENGTH.unpack(length)))
        _parse(job, jobs.read(job.size), results)
        results.flush()


def _parse(job: Job, raw: bytes, results: BinaryIO) -> None:
    try:
        summary, shared = parse_body(job.codec, raw, job.envelope)
    except BadRequest as error:
        results.write(pack(Result(error)))
        return
    results.write(pack(Result(summary, sum(map(len, encode_fields(shared))))))
    results.writelines(encode_fields(shared))
