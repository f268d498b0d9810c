import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import agent
import checkout
import checkout_service
from trio_durable.testing import crash_test

EXAMPLES = Path(checkout.__file__).parent


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("checkout", ["exit status is -9", "seen before", "Charges for the order that crashed: 1"]),
        (
            "checkout_service",
            [
                "PO Box 9: 422",
                "2 Oak St: no answer",
                "no service up: {'address': '1 Elm St', 'phase': 'awaiting approval'}",
                "2 Oak St: 200",
                '{"address":"2 Oak St","phase":"awaiting approval"',
                "3 Ash St: 409",
                "reserve, charge, refund, release",
                "reserve, charge, quote 2 Oak St, ship to 2 Oak St",
            ],
        ),
        ("agent", ["Refunds: ['order-1']"]),
    ],
)
def test_it_runs_with_no_arguments(name, expected, tmp_path):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert done.returncode == 0, done.stderr
    assert [text for text in expected if text not in done.stdout] == []


@pytest.mark.parametrize(
    ("approved", "ledger"),
    [
        (True, ["reserve", "charge", "ship"]),
        (False, ["reserve", "charge", "refund", "release"]),
        (None, ["reserve", "charge", "refund", "release"]),
    ],
)
async def test_checkout_survives_every_crash(approved, ledger):
    partners = checkout.Simulation()

    async def drive(engine, id):
        if approved is not None:
            await engine.resolve(id, "approval", approved)

    await crash_test(
        checkout.checkout,
        checkout.Order("order-1", "kettle"),
        drive=drive,
        check=lambda result: partners.ledger.pop("order-1") == ledger,
        dependencies=[partners],
    )


async def test_a_change_of_address_survives_every_crash():
    partners = checkout.Simulation()

    async def drive(engine, id):
        await engine.ask(id, "change_address", "2 Oak St")
        assert (await (await engine.get(id)).state())["address"] == "2 Oak St"
        await engine.resolve(id, "approval", True)

    expected = ["charge", "quote 2 Oak St", "reserve", "ship to 2 Oak St"]
    await crash_test(
        checkout_service.fulfil,
        checkout.Order("order-1", "kettle"),
        "1 Elm St",
        drive=drive,
        check=lambda result: sorted(partners.ledger.pop("order-1")) == expected,
        dependencies=[partners],
    )


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://example")


async def test_the_agent_survives_every_crash(autojump_clock):
    shop = agent.Shop()

    async def drive(engine, id):
        seen = 0
        for text in ("Please refund order-1.", "And refund order-2."):
            await engine.send(id, "user", text)
            seen = await agent.follow(engine, id, seen, approve="order-1" in text)
        await engine.send(id, "user", None)

    def check(messages):
        assert [m.text for m in messages if m.role == "tool"] == [
            "order-1 is refunded",
            "not approved",
        ]
        assert list(shop.refunds.values()) == ["order-1"]

    async with client_of(shop.app) as http:
        await crash_test(
            agent.chat,
            [],
            drive=drive,
            setup=shop.refunds.clear,
            check=check,
            dependencies=[agent.ScriptedModel(), http],
        )
