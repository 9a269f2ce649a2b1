local leases, waiters, util = require('queue/leases'), require('queue/waiters'), require('util')

local replicas = {}

-- Removes every trace of a replica, and returns its load. Returns false if time has run out first.
function replicas.deregister(tx, id)
  redis.call('HDEL', tx:key('generations'), id)
  if not (waiters.drop_all(tx, id) and leases.drop_all(tx, id, util.NONE)) then
    return false
  end
  redis.call('SREM', tx:key('replicas'), id)
  for _, name in ipairs({ 'seen', 'flags', 'files' }) do
    redis.call('HDEL', tx:key(name), id)
  end
  redis.call('DEL', tx:key('replica', id), tx:key('declared', id))
  tx:set('review', 1)
  return true
end

return replicas
