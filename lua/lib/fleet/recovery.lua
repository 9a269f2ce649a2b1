-- The recovery window, in which missing heartbeats and leases may only mean that their owners are not back.
local recovery = {}

local function is_silent(tx)
  return tx:now_ms() > tx:number('silent_after')
end

function recovery.is_under_way(tx)
  return is_silent(tx) or tx:now_ms() < tx:number('recovering_until')
end

function recovery.start(tx, ttl)
  tx:set('recovering_until', tx:now_ms() + ttl)
  tx:set('uncertain', 1)
  tx:set('review', 1)
end

function recovery.note_heartbeat(tx, ttl, description)
  if is_silent(tx) then
    recovery.start(tx, ttl)
  end
  -- Half a TTL, so that a shorter outage leaves everyone time to come back before their key ends.
  tx:set('silent_after', tx:now_ms() + math.floor(ttl / 2))
  redis.call('SET', tx:key('replica', tx.replica), description, 'PX', ttl)
end

return recovery
