-- Replaces the caller's leases with those that it says it holds. Many take several calls.
--
-- Input:  leases  id -> lease
--         spared  in the last call: the ids of all its leases, and those whose reservation it has
--                 yet to hear of
-- Result: nil
--include lib/fence
--include lib/queue/admit

put_leases(replica, input.leases or NONE)
if input.spared then
  drop_leases(replica, set_of(input.spared), math.huge)
  admit()
end
