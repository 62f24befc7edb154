"""Reads a trace with Perfetto's published definitions, and prints its tracks as JSON.

It refuses what Perfetto's importer would drop: unknown fields, events on undeclared tracks, values
on tracks that are not counters, time that runs backward, and slices that do not nest.
"""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path
from typing import Any

# The package has no type information.
protos: Any = importlib.import_module("perfetto.protos.perfetto.trace.perfetto_trace_pb2")

trace = protos.Trace.FromString(Path(sys.argv[1]).read_bytes())
size = trace.ByteSize()
trace.DiscardUnknownFields()
assert trace.ByteSize() == size, "the trace has fields that Perfetto does not define"

processes: dict[int, dict[str, Any]] = {}
tracks: dict[int, dict[str, Any]] = {}
for packet in trace.packet:
    assert packet.trusted_packet_sequence_id
    if packet.HasField("track_descriptor"):
        declared = packet.track_descriptor
        assert declared.uuid and declared.uuid not in tracks.keys() | processes.keys()
        if declared.HasField("process"):
            own = declared.process
            processes[declared.uuid] = {"name": own.process_name, "pid": own.pid, "tracks": {}}
            continue
        in_bytes = declared.counter.unit == protos.CounterDescriptor.UNIT_SIZE_BYTES
        track = {"is_counter": in_bytes, "open": [], "last_ns": -1, "events": []}
        tracks[declared.uuid] = track
        siblings = processes[declared.parent_uuid]["tracks"]
        siblings[declared.name + "'" * (declared.name in siblings)] = track["events"]
        continue
    event, track = packet.track_event, tracks[packet.track_event.track_uuid]
    assert packet.HasField("timestamp") and packet.timestamp > track["last_ns"]
    assert track["is_counter"] == (event.type == event.TYPE_COUNTER)
    track["last_ns"] = packet.timestamp
    if event.type == event.TYPE_COUNTER:
        assert event.HasField("counter_value")
        track["events"].append(event.counter_value)
    elif event.type == event.TYPE_SLICE_END:
        track["open"].pop()["end_us"] = packet.timestamp // 1000
    else:
        args = {note.name: note.string_value or note.uint_value for note in event.debug_annotations}
        entry = {"name": event.name, "us": packet.timestamp // 1000, "depth": len(track["open"])}
        entry |= args
        track["events"].append(entry)
        if event.type == event.TYPE_SLICE_BEGIN:
            track["open"].append(entry)

assert not any(track["open"] for track in tracks.values())
print(json.dumps(list(processes.values())))
