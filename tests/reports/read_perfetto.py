"""Reads a trace with Perfetto's own schema, and prints its slices and instants as JSON."""

import collections
import json
import sys
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

names, threads, instants = {}, {}, []
stacks = collections.defaultdict(list)
calls = collections.Counter()
clocks = collections.Counter()
outermost_instructions = 0

for packet in Trace.FromString(Path(sys.argv[1]).read_bytes()).packet:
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
            outermost_instructions += event.debug_annotations[0].uint_value
        stacks[tid].append(names[event.name_iid])
    else:
        calls[stacks[tid].pop()] += 1

assert not any(stacks.values()), "every slice must end"
summary = {"tids": list(threads.values()), "calls": calls, "instants": instants}
json.dump(summary | {"instructions": outermost_instructions}, sys.stdout)
