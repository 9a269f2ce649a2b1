-- Lowers what one leg of a lease charges. It never raises it, so a repeat changes nothing.
--
-- Input:  id, leg, load (0 ends the leg)
-- Result: nil
--include fence
--include lease

local id, leg, load = input.id, input.leg, input.load

local stored = redis.call('HGET', key('leases', replica), id)
local lease = stored and cjson.decode(stored)
local charge = lease and lease[leg]
if not charge or load >= charge.load then
  return nil
end

local changes = tally({}, { charge }, -1)
if load > 0 then
  charge.load = load
  tally(changes, { charge }, 1)
else
  lease[leg] = nil
end
redis.call('HSET', key('leases', replica), id, cjson.encode(lease))
commit(changes)
