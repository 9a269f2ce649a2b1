-- Reads the whole fleet at one instant. It changes nothing.
--
-- Input:  none
-- Result: {backend records with `load` added, [{replica, description, leases}], 1 if recovering,
--          requests in the queue, the gate's state, each replica's flags as JSON text}
--include lib/clock

local backends, replicas = {}, {}
for _, role in ipairs({ 'prefill', 'decode', 'mixed' }) do
  local loads = redis.call('ZRANGE', key('load', role), 0, -1, 'WITHSCORES')
  for i = 1, #loads, 2 do
    local record = redis.call('HGETALL', key('backend', loads[i]))
    table.insert(record, 'load')
    table.insert(record, tonumber(loads[i + 1]))
    backends[#backends + 1] = record
  end
end
for i, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
  replicas[i] = { id, redis.call('GET', key('replica', id)), redis.call('HLEN', key('leases', id)) }
end
local queued = redis.call('ZCARD', key('queue'))
return { backends, replicas, is_recovering() and 1 or 0, queued, gate or 'awake', redis.call('HVALS', key('flags')) }
