"""A bare hivemind stream, which moves as many bytes each way as the model has, and computes nothing."""

import asyncio
import time
from typing import Any

import uvloop
from hivemind.p2p import P2P, PeerID

from benchmarks.workload import Job

CHUNK = 1 << 20


async def swap(job: Job, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    size = sum(parameter.nbytes for parameter in job.model().parameters())
    outgoing, incoming = memoryview(bytearray(size)), memoryview(bytearray(size))

    async def send() -> None:
        for start in range(0, size, CHUNK):
            writer.write(outgoing[start : start + CHUNK])
            await writer.drain()

    async def receive() -> None:
        for start in range(0, size, CHUNK):
            incoming[start : start + CHUNK] = await reader.readexactly(min(CHUNK, size - start))

    times = job.times
    for step in range(job.total_steps + 1):
        await asyncio.gather(send(), receive())
        times[step] = time.perf_counter()
    job.report(exchange_seconds=[times[step + 1] - times[step] for step in range(job.scenario.warm_up, step)])
    await asyncio.to_thread(job.meet, "done")


async def main(job: Job) -> None:
    addresses: Any = job.wait_for("address") if job.rank else None
    p2p = await P2P.create(addresses, host_maddrs=[job.host_maddr], nat_port_map=False)
    if job.rank:
        _, *stream = await p2p.call_binary_stream_handler(PeerID.from_base58(addresses[0].split("/")[-1]), "swap")
    else:
        opened: asyncio.Queue[Any] = asyncio.Queue()
        await p2p.add_binary_stream_handler("swap", lambda _, *ends: opened.put(ends))
        job.publish("address", [str(address) for address in await p2p.get_visible_maddrs()])
        stream = await asyncio.wait_for(opened.get(), 300)
    await swap(job, *stream)
    await p2p.shutdown()


if __name__ == "__main__":
    uvloop.run(main(Job.from_arguments()))
