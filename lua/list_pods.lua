-- Reads the pods of every selection, also those that have no record. It changes nothing.
--
-- Result: for each selection, its pods as JSON text
return require('transaction').run_unfenced(function(tx)
  local lists = {}
  for i, name in ipairs(redis.call('HKEYS', tx:key('selections'))) do
    lists[i] = require('fleet/selections').read(tx, name).pods
  end
  return lists
end)
