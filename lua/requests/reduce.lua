-- Lowers what one leg of a lease charges. It never raises it, so a repeat changes nothing.
-- A prefill leg that is reduced has done its work, and no longer counts against the cap.
--
-- Input:  id, leg, load (0 ends the leg)
-- Result: nil
--include requests/queue

local function reduce(call)
  local id, leg, load = call.id, call.leg, call.load
  local stored = redis.call('HGET', key('leases', replica), id)
  local lease = stored and cjson.decode(stored)
  local charge = lease and lease[leg]
  if not charge then
    return nil
  end

  local changes = tally({}, { charge }, -1)
  if load > 0 then
    charge.load, charge.is_holding = math.min(load, charge.load), leg == 'prefill' or nil
    charge.work = nil
    tally(changes, { charge }, 1)
  else
    lease[leg] = nil
  end
  redis.call('HSET', key('leases', replica), id, cjson.encode(lease))
  commit(changes)
  if is_ordered or cap_of(charge.role, config) then
    offer(changes)
  end
end
