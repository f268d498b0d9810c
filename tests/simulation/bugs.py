"""Bugs that the simulation must catch. Each changes what a part does, whatever its source says."""

import attrs
import pytest
from msgspec.structs import replace

from trio_durable._core.journal import Journal
from trio_durable._records import keys, requests
from trio_durable._steps.attempt import Attempt
from trio_durable._steps.steps import Steps
from trio_durable._stores.interface import Transaction
from trio_durable._transitions import asks, lifecycle, limiters, rerun, schedules, signals
from trio_durable._transitions.append import append
from trio_durable._transitions.basics import existing
from trio_durable._transitions.sweep import sweep
from trio_durable._worker import appends, sweeper
from trio_durable._worker.worker import Claim

from .scenarios import SCENARIOS
from .scenarios.pauses import Pauses
from .scenarios.threads import Threads

# By name: the function that plants it, the guarantee that it breaks, and the scenarios to run.
BUGS = {}


def breaks(guarantee, only=None):
    """A bug that few seeds show names the one scenario that it needs, which makes seeds quick."""

    def register(plant):
        BUGS[plant.__name__] = plant, guarantee, [only] if only else SCENARIOS
        return plant

    return register


def change_commands(patch, change):
    """Have the store apply ``change(txn, execution, command)`` in place of each command."""

    def changed(txn, request):
        execution = txn.execution(request.id) or request.create
        commands = [change(txn, execution, each) for each in request.commands]
        return append(txn, replace(request, commands=[each for each in commands if each]))

    patch.setattr(appends, "append", changed)


@breaks("only the owner writes")
def a_skipped_epoch_check(patch):
    def unchecked(txn, request):
        stored = txn.execution(request.id)
        return append(txn, replace(request, epoch=stored.epoch) if stored else request)

    patch.setattr(appends, "append", unchecked)


@breaks("only the owner starts a step", only=Threads)
def a_lease_that_is_never_checked(patch):
    patch.setattr(Claim, "is_owner", lambda claim: True)


@breaks("only the owner starts a step", only=Threads)
def a_lease_that_is_checked_before_the_queue_for_threads(patch):
    start, may_start, allowed = Attempt.start, Steps.may_start, {}

    def check_and_start(attempt):
        allowed[attempt.steps] = may_start(attempt.steps)
        start(attempt)

    patch.setattr(Attempt, "start", check_and_start)
    patch.setattr(Steps, "may_start", lambda steps: allowed[steps])


@breaks("no effect precedes its flush")
def an_early_acknowledgement(patch):
    patch.setattr(Journal, "write_needed", lambda journal, deferred=False: 0)


@breaks("everything finishes")
def suspending_without_a_last_look(patch):
    def blindly(txn, request):
        with pytest.MonkeyPatch.context() as blind:
            if isinstance(request.exit_reason, requests.Suspend):
                blind.setattr(signals, "fetch", lambda *_: [])
            return append(txn, request)

    patch.setattr(appends, "append", blindly)


@breaks("each message arrives once")
def a_message_that_is_never_deleted(patch):
    change_commands(patch, lambda txn, _, each: not isinstance(each, requests.Consume) and each)


@breaks("each message arrives once")
def a_send_that_is_repeated_on_recovery(patch):
    def forget_the_answer(txn, execution, command):
        if isinstance(command, requests.Send):
            txn.delete(keys.of(execution.serial, command.key))
        return command

    change_commands(patch, forget_the_answer)


@breaks("each request is applied once")
def a_request_that_is_never_deleted(patch):
    def keep_requests(txn, execution, command):
        taken = isinstance(command, requests.Consume) and command.key.startswith(keys.REQUEST)
        return not taken and command

    change_commands(patch, keep_requests)


@breaks("each request is applied once")
def a_key_that_is_forgotten(patch):
    patch.setattr(
        asks,
        "_look_up",
        lambda reader, asked, look_up=asks._look_up: (
            None if isinstance(reader, Transaction) else look_up(reader, asked)
        ),
    )


@breaks("no asker waits for ever")
def an_end_that_tells_no_asker(patch):
    patch.setattr(asks, "turn_away", lambda txn, execution: None)


@breaks("each message is read or shown as unread")
def a_closed_mailbox_that_swallows_messages(patch):
    send = signals.send

    def swallowing(txn, id, topic, data, key=None):
        if txn.get(keys.of(existing(txn, id).serial, keys.closed(topic))) is None:
            send(txn, id, topic, data, key)

    patch.setattr(signals, "send", swallowing)


@breaks("reuse leaves no message unread")
def a_return_that_ignores_unread_messages(patch):
    patch.setattr(lifecycle, "restart_for_unread", lambda txn, execution: None)


@breaks("input that doesn't fit is shown")
def a_misfit_that_is_thrown_away(patch):
    def discard(txn, execution, command):
        is_message = isinstance(command, requests.SetAside) and command.key.startswith(keys.MAIL)
        return requests.Consume(command.key) if is_message else command

    change_commands(patch, discard)


@breaks("a paused execution starts no step", only=Pauses)
def a_pause_that_does_not_reach_the_children(patch):
    patch.setattr(lifecycle, "_pass_down", lambda *_: False)


@breaks("a tick starts or is counted")
def a_dropped_tick_that_leaves_no_sign(patch):
    patch.setattr(schedules, "_count_dropped", lambda *_: None)


@breaks("the lists hold what belongs in them")
def a_retry_that_leaves_its_failure_listed(patch):
    patch.setattr(rerun, "unlist_ending", lambda *_: None)


@breaks("a limit holds")
def one_permit_too_many(patch):
    def enlarge(txn, execution, command):
        is_limit = isinstance(command, requests.Acquire) and command.per is None
        return replace(command, capacity=2) if is_limit else command

    change_commands(patch, enlarge)


@breaks("everything finishes")
def forgetting_a_failed_write(patch):
    patch.setattr(
        sweeper, "sweep", lambda txn, request: sweep(txn, attrs.evolve(request, in_memory=None))
    )


@breaks("a lock holds up only its own", only=Pauses)
def a_limit_that_waits_for_a_locked_waiter(patch):
    patch.setattr(limiters, "is_locked", lambda txn, id: False)


@breaks("everything finishes", only=Pauses)
def a_reply_that_never_reaches_a_workflow_that_was_locked(patch):
    patch.setattr(signals, "move_alarm", lambda *_: None)
