-- Ends a lease and returns its load, or takes a waiter out of the queue.
-- An unknown id changes nothing.
--
-- Input:  id
--         will_return  whether the request is about to ask again, and so go before the queue;
--                      if it does not, the next request or heartbeat gives its slot away
-- Result: nil
--include requests/queue

local function release(call)
  local id, will_return = call.id, call.will_return
  local stored = redis.call('HGET', key('leases', replica), id)
  local waiter = not stored and has_queue() and queue().read_waiter(replica, id)
  if stored then
    local freed = tally({}, cjson.decode(stored), -1)
    redis.call('HDEL', key('leases', replica), id)
    commit(freed)
    if will_return then
      unsettle()
    else
      offer(freed)
    end
  elseif waiter then
    queue().dequeue(waiter)
    if waiter.due then -- the next one may be smaller, and fit
      unsettle()
    end
  end
end
