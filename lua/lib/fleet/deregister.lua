-- Removes every trace of a replica, and returns its load.
--include lib/queue/lease
--include lib/queue/waiter

local function deregister(id)
  drop_waiters(id)
  replace_leases(id, {}, {})
  redis.call('SREM', key('replicas'), id)
  redis.call('HDEL', key('generations'), id)
  redis.call('HDEL', key('seen'), id)
  redis.call('HDEL', key('flags'), id)
  redis.call('DEL', key('replica', id), key('declared', id))
  request_review()
end
