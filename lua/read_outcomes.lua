-- Reads what report_outcomes.lua has stored. It changes nothing.
--
-- Input:  none
-- Result: the JSON text of each replica that has any
--include lib/call

local found = {}
for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
  found[#found + 1] = redis.call('GET', key('outcomes', id)) or nil
end
return found
