"""What the steps of every version really did, kept outside the store."""

import os
import uuid

import trio

from tests.storm.effects import EffectLog


async def perform(order: str, what: str) -> str:
    """Log one run of a step, and give a receipt that tells it from any other run."""
    log, receipt = EffectLog(os.environ["EFFECTS"]), uuid.uuid4().hex
    log.add("step", order=order, what=what, receipt=receipt)
    log.close()
    await trio.sleep(0.02)
    return receipt
