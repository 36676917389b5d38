import asyncio
from contextlib import aclosing

from agentenv_gym.host.iteration import BothWays


async def counting(events):
    try:
        for number in range(3):
            yield number
    finally:
        await asyncio.sleep(0)
        events.append("cleaned up")


def test_next_and_for_draw_on_the_same_items():
    items = BothWays(counting([]))
    assert (next(items), list(items), list(items)) == (0, [1, 2], [])


def test_plain_items_are_cleaned_up_when_they_are_closed_or_dropped():
    events = []
    items = BothWays(counting(events))
    assert (next(items), events) == (0, [])
    items.close()
    assert events == ["cleaned up"]
    for _ in BothWays(counting(events)):
        break
    assert events == ["cleaned up"] * 2


def test_aclosing_waits_for_the_clean_up():
    async def take_one():
        events = []
        async with aclosing(BothWays(counting(events))) as items:
            events.append(await anext(items))
        return list(events)

    assert asyncio.run(take_one()) == [0, "cleaned up"]
