"""Holding the effect log against what the store says in the end."""

from collections import defaultdict


def audit(events, calls, *, has_leases):
    """Yield each violation. ``calls`` has the recorded steps, by order and then by label."""
    ended, compensating, recorded, keys = set(), set(), set(), {}
    # For each process that was resumed, the threads that have logged anything since.
    awake = {}
    for event in events:
        # The one race that is allowed: a thread is paused between the check of its lease and the
        # step's first line. Then that step is the first thing that the thread logs on waking.
        racing = event.pid in awake and event.thread not in awake[event.pid]
        awake.get(event.pid, set()).add(event.thread)
        if event.kind == "resumed" and has_leases:
            awake[event.worker] = set()
        elif event.kind == "ended":
            ended.add(event.order)
        if event.kind != "step":
            continue
        step, name = (event.order, event.label), f"{event.label!r} of {event.order!r}"
        call = calls.get(event.order, {}).get(event.label)

        if keys.setdefault(step, event.key) != event.key:
            yield f"a step keeps its key: {name} had two"
        if event.strict and call is None:
            yield f"no effect precedes its flush: {name} ran, and is not in the history"
        elif event.strict and call.arguments["after"] != event.after:
            yield f"an execution has one history: {name} ran on a result that was not kept"

        if not racing:
            if step in recorded:
                yield f"no recorded step runs again: {name} did"
            if event.order in ended:
                yield f"no step starts after the end: {name} did"
            if event.order in compensating and not _is_undo(event.label):
                yield f"no step starts after compensation: {name} did"

        if _is_undo(event.label):
            compensating.add(event.order)
        if call is not None and call.result == event.stamp:
            recorded.add(step)

    for order, by_label in calls.items():
        for label, call in by_label.items():
            if call.state == "resolved" and (order, label) not in recorded:
                yield f"a recorded step has run: {label!r} of {order!r} has not"
    yield from _audit_endings(events)


def _audit_endings(events):
    done, outcomes = defaultdict(set), {}
    for event in events:
        if event.kind == "step":
            done[event.order].add(event.label)
        elif event.kind == "ended":
            outcomes[event.order] = event.outcome
    for event in events:
        if event.kind == "acknowledged" and event.order not in outcomes:
            yield f"everything finishes: {event.order!r} did not"
    for order, outcome in outcomes.items():
        undone = set(filter(_is_undo, done[order]))
        owed = {f"undo {label}" for label in done[order] & {"reserve", "charge"}}
        if outcome == "resolved" and undone:
            yield f"only a failure compensates: {order!r} succeeded, and ran {sorted(undone)}"
        elif outcome != "resolved" and owed - undone:
            yield f"compensation finishes: {order!r} never ran {sorted(owed - undone)}"


def _is_undo(label):
    return label.startswith("undo")
