-- Replaces the caller's leases with those that it says it holds.
--
-- Input:  leases   id -> lease
--         pending  ids whose reservation the caller has yet to hear of; these stay as they are
-- Result: nil
--include lib/fence
--include lib/queue/admit

replace_leases(replica, input.leases, set_of(input.pending))
admit()
