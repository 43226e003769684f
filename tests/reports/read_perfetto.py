"""Reads a trace with Perfetto's own schema, and prints its slices and instants as JSON."""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent


def summarise(content: bytes) -> dict[str, object]:
    names: dict[int, str] = {}
    threads: dict[int, int] = {}
    instants: list[str] = []
    stacks: defaultdict[int, list[str]] = defaultdict(list)
    calls: Counter[str] = Counter()
    clocks: Counter[int] = Counter()
    instructions = 0
    for packet in Trace.FromString(content).packet:
        names.update({name.iid: name.name for name in packet.interned_data.event_names})
        if packet.HasField("track_descriptor"):
            threads[packet.track_descriptor.uuid] = packet.track_descriptor.thread.tid
        if not packet.HasField("track_event"):
            continue
        event = packet.track_event
        tid = threads[event.track_uuid]
        if event.type == TrackEvent.TYPE_INSTANT:
            instants.append(event.name)
            continue
        assert packet.timestamp >= clocks[tid], "slices must nest in time"
        clocks[tid] = packet.timestamp
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            if not stacks[tid]:
                instructions += event.debug_annotations[0].uint_value
            stacks[tid].append(names[event.name_iid])
        else:
            calls[stacks[tid].pop()] += 1
    assert not any(stacks.values()), "every slice must end"
    return {
        "tids": list(threads.values()),
        "calls": calls,
        "instants": instants,
        "instructions": instructions,
    }


if __name__ == "__main__":
    json.dump(summarise(Path(sys.argv[1]).read_bytes()), sys.stdout)
