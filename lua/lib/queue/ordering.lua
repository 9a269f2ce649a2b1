-- Decides whether the queue is ordered by more than arrival, for `latency` or for tenants.
-- It cannot be while a replica of the first release is alive; those store no flags. With each
-- change, replicas see a new `ordered` in their views, and queue their waiters anew.
--include lib/clock
--include lib/queue/waiter
--export has_first_release, update_ordering

local function has_first_release()
  local is_registered = set_of(redis.call('SMEMBERS', key('replicas')))
  for _, id in ipairs(redis.call('HKEYS', key('flags'))) do
    if not is_registered[id] then
      redis.call('HDEL', key('flags'), id)
    end
    is_registered[id] = nil
  end
  return next(is_registered) ~= nil
end

-- The first release may have reaped a replica, and left it in the keys that it does not know.
local function repair_own_keys()
  for _, lane in ipairs(redis.call('HKEYS', queue_key(true, 'lanes'))) do
    redis.call('UNLINK', queue_key(true, 'lane', lane))
    list_lane(true, lane)
  end
  for _, name in ipairs(redis.call('ZRANGE', key('tenants', 'queued'), 0, -1)) do
    redis.call('UNLINK', key('tenants', 'queue:' .. name))
  end
  redis.call('DEL', key('tenants', 'queued'))
  if redis.call('DEL', key('tenants', 'inflight')) == 1 then
    for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
      for _, stored in ipairs(redis.call('HVALS', key('leases', id))) do
        local tenant = (cjson.decode(stored).decode or {}).tenant
        if tenant then
          count_inflight(tenant, 1)
        end
      end
    end
  end
end

local function update_ordering()
  local are_all_new = not has_first_release()
  if are_all_new ~= (adapters_lag and true) then
    adapters_lag = are_all_new
    redis.call('HDEL', key('meta'), 'adapters_lag')
    if are_all_new then
      redis.call('HSET', key('meta'), 'adapters_lag', '1')
    end
  end
  local is_wanted = are_all_new and (config.latency or config.has_tenants)
  if is_wanted and not is_ordered then
    repair_own_keys()
    is_ordered = whole(next_version())
    redis.call('HSET', key('meta'), 'ordered', is_ordered)
  elseif is_ordered and not is_wanted then
    is_ordered = false
    redis.call('HDEL', key('meta'), 'ordered')
  end
end
