-- Decides whether the queue is ordered by deadline and size, which the `latency` policy needs.
-- It cannot be while a replica of the first release is alive; those store no flags. With each
-- change, replicas see a new `ordered` in their views, and queue their waiters anew.
--include lib/clock
--include lib/queue/waiter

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

-- The first release may have reaped a replica, and left its waiters in these.
local function clear_ordered_lanes()
  for _, lane in ipairs(redis.call('HKEYS', queue_key(true, 'lanes'))) do
    redis.call('UNLINK', queue_key(true, 'lane', lane))
    list_lane(true, lane)
  end
end

local function update_ordering()
  local is_wanted = not has_first_release() and config.latency
  if is_wanted and not is_ordered then
    clear_ordered_lanes()
    is_ordered = whole(next_version())
    redis.call('HSET', key('meta'), 'ordered', is_ordered)
  elseif is_ordered and not is_wanted then
    is_ordered = false
    redis.call('HDEL', key('meta'), 'ordered')
  end
end
