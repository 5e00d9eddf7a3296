"""A replica logs each new cause of a problem, but not every poll that meets the same one."""

import asyncio

from simulation.world import Settings, simulate


def test_a_backup_that_is_unreachable_and_then_has_a_full_disk_is_logged_for_both():
    async def story(world):
        def logged_problems():
            return [line for line in world.history if "the backup is out of sync" in line]

        await world.until_whole()
        primary = world.primary_of(0)
        backup = world.pairs[0][primary.replica - 1]
        world.history.clear()
        world.network.cuts.append((primary.name, backup.name))
        await asyncio.sleep(60)
        while_unreachable = len(logged_problems())
        assert 1 <= while_unreachable <= 2  # the live stream and the probes may fail differently
        backup.drive.fault = "full"
        world.network.cuts.clear()
        await asyncio.sleep(60)
        assert sum("No space left" in line for line in logged_problems()[while_unreachable:]) == 1

    simulate(story, Settings(shards=1, has_replicas=True))
