-- Reads the whole fleet. It changes nothing.
--
-- Result: {{records, other addresses} as in lib/fleet/view.lua, [{replica, description, leases}], 1 if recovering,
--          requests in the queue, the gate's state, each replica's flags as JSON text}
return require('transaction').run_unfenced(function(tx)
  local replicas = {}
  for i, id in ipairs(redis.call('SMEMBERS', tx:key('replicas'))) do
    replicas[i] = { id, redis.call('GET', tx:key('replica', id)), redis.call('HLEN', tx:key('leases', id)) }
  end
  return {
    require('fleet/view').records(tx, redis.call('ZRANGE', tx:key('backends'), 0, -1)), replicas,
    require('fleet/recovery').is_under_way(tx) and 1 or 0, redis.call('ZCARD', tx:key('queue')),
    require('fleet/gate').state(tx), redis.call('HVALS', tx:key('flags')),
  }
end)
