"""No work of its own: the lists and counts that the others' work leaves must agree with it."""

from collections import Counter
from datetime import UTC, datetime

from trio_durable._records import indexes, keys

from ..faults import EPOCH
from ..scenario import Scenario

BEFORE = datetime.fromtimestamp(EPOCH - 3600, UTC)


class Totals(Scenario):
    async def judge(self):
        client, expect = self.client, self.expect
        records = self.simulation.writer.store.read(lambda view: view.executions(limit=10_000))

        lists = self.simulation.writer.store.read(lambda view: view.scan(keys.INDEX))
        wanted = {key: each.id.encode() for each in records for key in indexes.keys_of(each)}
        stored = {keys.INDEX + key: id for key, id in lists}
        expect(
            stored == wanted, "the lists hold what belongs in them", stored.items() ^ wanted.items()
        )

        ended = sorted((each.updated_at, each.serial, each.id) for each in records)
        listed = [each.id async for each in client.executions(finished_since=BEFORE)]
        expect(listed == [id for *_, id in ended], "each ending is listed once", listed)

        rejected = Counter((it.function, it.error) for it in records if it.status == "rejected")
        groups = {(each.function, each.error): each.count for each in await client.failures()}
        expect(groups == rejected, "each failure is listed once", groups, rejected)

        minutes = await client.activity(since=BEFORE)
        begun = sum(each.started for each in minutes) + sum(it.mending.retries for it in records)
        endings = sum(each.resolved + each.rejected + each.cancelled for each in minutes)
        # The length of the queue is worked out backwards, so any slip shows at the beginning.
        adds_up = begun == endings and minutes[0].queued == 0
        expect(adds_up, "activity adds up", begun, endings, minutes[0])
