-- Removes every trace of a replica, and returns its load.
--include lease

local function deregister(id)
  replace_leases(id, {}, {})
  redis.call('SREM', key('replicas'), id)
  redis.call('HDEL', key('generations'), id)
  redis.call('DEL', key('replica', id), key('declared', id))
  request_review()
end
