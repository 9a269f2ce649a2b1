-- Hands the caller what its waiters have been granted since it last asked.
--
-- Input:  none
-- Result: {1 if the caller is to come back, a flat list}. The list has ids and leases as JSON; or 'ID error'
--         and its text, where granting failed; or 'ID full', for one that made room for another tenant's.
local admission = require('queue/admission')

return require('transaction').run(function(tx)
  tx.notified = { [tx.replica] = true }
  admission.resume(tx)
  local granted = redis.call('HGETALL', tx:key('granted', tx.replica))
  redis.call('DEL', tx:key('granted', tx.replica))
  return { admission.has_more(tx) and 1 or 0, granted }
end)
