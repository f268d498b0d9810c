from datetime import timedelta

import pytest

import trio_durable.django as workflows

from .workflows import write_to_customer

pytestmark = pytest.mark.django_db


def place(client, cents):
    id = client.post("/orders", {"email": "ann@example.com", "cents": cents}).json()["id"]
    return id, f"/orders/{id}"


def test_an_order_is_charged_and_followed_up(client, mailoutbox):
    id, url = place(client, 2500)
    workflows.run_pending()
    assert client.get(url).json() == {"status": "paid", "charges": [2500]}
    assert [mail.subject for mail in mailoutbox] == ["Thank you for your order", "How was it?"]
    assert workflows.client().result(f"order-{id}") == "paid"


def test_a_large_order_waits_for_approval(client):
    _, url = place(client, 500_000)
    workflows.run_pending()
    assert client.get(url).json() == {"status": "placed", "charges": []}
    client.post(f"{url}/approval")
    workflows.run_pending()
    assert client.get(url).json() == {"status": "paid", "charges": [500_000]}


def test_it_is_declined_after_three_days(client):
    _, url = place(client, 500_000)
    workflows.run_pending(advance=timedelta(days=2))
    assert client.get(url).json()["status"] == "placed"
    workflows.run_pending(advance=timedelta(days=1))
    assert client.get(url).json() == {"status": "declined", "charges": []}


def test_mail_that_fails_is_sent_again_and_the_charge_is_not(client):
    outcomes = [ConnectionRefusedError(), ConnectionRefusedError(), None, None]

    def flaky(order_id, subject):
        if error := outcomes.pop(0):
            raise error

    _, url = place(client, 2500)
    workflows.run_pending(replace={write_to_customer: flaky})
    assert (outcomes, client.get(url).json()["charges"]) == ([], [2500])
