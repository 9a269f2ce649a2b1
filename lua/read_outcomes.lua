-- Reads what report_outcomes.lua has stored. It changes nothing.
--
-- Result: the JSON text of each replica that has any
return require('transaction').run_unfenced(function(tx)
  local found = {}
  for _, id in ipairs(redis.call('SMEMBERS', tx:key('replicas'))) do
    found[#found + 1] = redis.call('GET', tx:key('outcomes', id)) or nil
  end
  return found
end)
