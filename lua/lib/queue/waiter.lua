-- The queue's bookkeeping. `queue` orders all waiters, by their `order` and then by their tickets,
-- which begin with the time of arrival. Waiters that could use the same backends share a lane.
-- The head of each lane is listed under what it awaits, so a release looks at no others.
--include lib/call
--include lib/scheduling/order

local may_have_queue -- read at most once in a script

local function has_queue()
  if may_have_queue == nil then
    may_have_queue = redis.call('EXISTS', key('queue')) == 1
  end
  return may_have_queue
end

-- Lists a lane's head anew: under `awaited`, or else where it was.
local function list_lane(lane, awaited)
  local ticket, before = string.match(redis.call('HGET', key('lanes'), lane) or '', '(.-),(.*)')
  if ticket then
    redis.call('ZREM', key('awaiting', before), ticket)
    if redis.call('EXISTS', key('awaiting', before)) == 0 then
      redis.call('SREM', key('awaited'), before)
    end
  end
  local head = redis.call('ZRANGE', key('lane', lane), '0', '0', 'WITHSCORES')
  if head[1] then
    awaited = awaited or before
    redis.call('ZADD', key('awaiting', awaited), head[2], head[1])
    redis.call('SADD', key('awaited'), awaited)
    redis.call('HSET', key('lanes'), lane, head[1] .. ',' .. awaited)
  else
    redis.call('HDEL', key('lanes'), lane)
  end
end

local function enter_lane(waiter, lane, awaited)
  waiter.lane, may_have_queue = lane, true
  redis.call('ZADD', key('lane', lane), waiter.priority, waiter.ticket)
  redis.call('HSET', key('waiting', waiter.owner), waiter.id, cjson.encode(waiter))
  list_lane(lane, awaited)
end

local function leave_lane(waiter)
  redis.call('ZREM', key('lane', waiter.lane), waiter.ticket)
  list_lane(waiter.lane)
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
