import subprocess
import sys

import pytest

import pydantic_agent as example
from tests.programs import environment
from trio_durable.testing import crash_test

pytestmark = [pytest.mark.slow]


def test_an_approved_refund_runs_once_across_a_real_kill(tmp_path):
    command = [sys.executable, example.__file__]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment())
    assert done.returncode == 0, done.stderr
    assert "exit status is -9" in done.stdout
    assert "The agent says: Your parcel was lost. order-17 is refunded" in done.stdout
    assert "Requests to the shop: ['look_up', 'refund']" in done.stdout


@pytest.mark.parametrize("approved", [True, False])
async def test_it_survives_every_crash(approved, tmp_path):
    shop = example.Shop(tmp_path / "shop.log")

    async def drive(engine, id):
        entry = await anext(engine.subscribe(id))
        await engine.resolve(id, entry.value["promise"], approved)

    def check(answer):
        refunds = {each["key"] for each in shop.requests() if each["action"] == "refund"}
        assert len(refunds) == approved
        assert ("is refunded" in answer) == approved

    await crash_test(
        example.support,
        "Where is order-17?",
        drive=drive,
        setup=lambda: shop.log.write_text(""),
        check=check,
        dependencies=[example.make_agent(example.scripted_model()), shop],
    )
