-- Deregisters the caller. Its backends are left to the next heartbeat of any replica, so a
-- fleet that is stopped and started again keeps its drains and removals.
--
-- Input:  none
-- Result: nil
--include lib/fence
--include lib/queue/admit
--include lib/fleet/deregister

deregister(replica, math.huge)
redis.call('HDEL', key('usage-reports'), replica)
admit()
