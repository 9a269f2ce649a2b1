-- Removes every trace of a replica, and returns its load. Of one that has over `most` waiters or
-- leases it removes only those, and returns false.
--include lib/queue/lease
--include lib/queue/waiter

local function deregister(id, most)
  redis.call('HDEL', key('generations'), id)
  if not (drop_waiters(id, most) and drop_leases(id, NONE, most)) then
    return false
  end
  redis.call('SREM', key('replicas'), id)
  redis.call('HDEL', key('seen'), id)
  redis.call('HDEL', key('flags'), id)
  redis.call('HDEL', key('files'), id)
  redis.call('DEL', key('replica', id), key('declared', id))
  request_review()
  return true
end
