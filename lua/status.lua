-- Reads the whole fleet. It changes nothing.
--
-- Input:  none
-- Result: {{records, other addresses} as in lib/fleet/view.lua, [{replica, description, leases}], 1 if recovering,
--          requests in the queue, the gate's state, each replica's flags as JSON text}
--include lib/fleet/view

local addresses, replicas = {}, {}
for _, role in ipairs({ 'prefill', 'decode', 'mixed' }) do
  for _, address in ipairs(redis.call('ZRANGE', key('load', role), 0, -1)) do
    addresses[#addresses + 1] = address
  end
end
for i, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
  replicas[i] = { id, redis.call('GET', key('replica', id)), redis.call('HLEN', key('leases', id)) }
end
local queued = redis.call('ZCARD', key('queue'))
return { { records_of(addresses) }, replicas, is_recovering() and 1 or 0, queued, gate or 'awake', redis.call('HVALS', key('flags')) }
