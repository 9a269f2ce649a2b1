-- Ends a lease and returns its load. An unknown id changes nothing.
--
-- Input:  id
-- Result: nil
--include fence
--include lease

local id = input.id

local stored = redis.call('HGET', key('leases', replica), id)
if stored then
  redis.call('HDEL', key('leases', replica), id)
  commit(tally({}, cjson.decode(stored), -1))
end
