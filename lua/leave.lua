-- Deregisters the caller. Its backends are left to the next heartbeat of any replica, so a
-- fleet that is stopped and started again keeps its drains and removals.
--
-- Input:  none
-- Result: nil
--include fence
--include admit
--include deregister

deregister(replica)
admit()
