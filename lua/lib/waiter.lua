-- The queue's bookkeeping. `queue` orders all waiters, by priority and then by their tickets,
-- which begin with the time of arrival. Waiters that could use the same backends also share a
-- lane, so that one which cannot be placed holds up only its own kind.
--include call

local may_have_queue -- read at most once in a script

local function has_queue()
  if may_have_queue == nil then
    may_have_queue = redis.call('EXISTS', key('queue')) == 1
  end
  return may_have_queue
end

local function enter_lane(waiter, lane, awaited)
  waiter.lane, may_have_queue = lane, true
  redis.call('ZADD', key('lane', lane), waiter.priority, waiter.ticket)
  redis.call('HSET', key('lanes'), lane, awaited)
  redis.call('HSET', key('waiting', waiter.owner), waiter.id, cjson.encode(waiter))
end

local function leave_lane(waiter)
  redis.call('ZREM', key('lane', waiter.lane), waiter.ticket)
  if redis.call('EXISTS', key('lane', waiter.lane)) == 0 then
    redis.call('HDEL', key('lanes'), waiter.lane)
  end
end

local function read_waiter(owner, id)
  local stored = redis.call('HGET', key('waiting', owner), id)
  return stored and cjson.decode(stored)
end

local function dequeue(waiter)
  leave_lane(waiter)
  redis.call('ZREM', key('queue'), waiter.ticket)
  redis.call('HDEL', key('waiting', waiter.owner), waiter.id)
end

local function drop_waiters(owner)
  for _, stored in ipairs(redis.call('HVALS', key('waiting', owner))) do
    dequeue(cjson.decode(stored))
  end
  redis.call('DEL', key('granted', owner))
end
