-- Reads the pods of every selection, also those that have no record. It changes nothing.
--
-- Input:  none
-- Result: for each selection, its pods as JSON text
--include lib/fleet/selection

local lists = {}
for i, name in ipairs(redis.call('HKEYS', key('selections'))) do
  lists[i] = read_selection(name).pods
end
return lists
