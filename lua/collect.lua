-- Hands the caller the leases that its waiters have been granted since it last asked.
--
-- Input:  none
-- Result: a flat list of ids and leases as JSON; or of 'ID error' and its text, where granting failed;
--         or of 'ID full', for a waiter that has had to make room for another tenant's
--include lib/fence
--include lib/queue/admit

if is_unsettled then
  admit()
end
local granted = redis.call('HGETALL', key('granted', replica))
redis.call('DEL', key('granted', replica))
return granted
