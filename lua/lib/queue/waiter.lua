-- The queue's bookkeeping. `queue` has all waiters, by their `order` and then by their tickets,
-- which begin with the time of arrival. Waiters that could use the same backends share a lane.
-- The head of each lane is listed under what it awaits, so a release looks at no others.
--
-- In an ordered queue a waiter's `due` stands in for its ticket, and the lanes are under keys of
-- their own, which the scripts of the first release do not read.
--include lib/queue/tenants
--include lib/scheduling/order

local function queue_key(ordered, name, id)
  return key(ordered and 'ordered:' .. name or name, id)
end

-- How a lane's head compares with those of other lanes: by `priority`, and then by `ticket`.
-- Between tenants, their own priority and their turn come before what their requests say.
local function listing_of(ordered, lane, priority, place)
  local name, its_priority, scope = string.match(lane, '^([%w_.-]+) (%-?%d+) (%x+)>')
  if not (ordered and name) or priority == RESUMED then
    return { priority = priority, ticket = place }
  end
  local turn = string.format('%020.3f %016d ', virtual_time(name, its_priority, scope), priority + 2e15)
  return { priority = tonumber(its_priority), ticket = turn .. place }
end

-- Lists a lane's head anew: under `awaited`, or else where it was.
local function list_lane(ordered, lane, awaited)
  local lanes = queue_key(ordered, 'lanes')
  local listed, before = string.match(redis.call('HGET', lanes, lane) or '', '(.-),(.*)')
  if listed then
    redis.call('ZREM', queue_key(ordered, 'awaiting', before), listed)
    if redis.call('EXISTS', queue_key(ordered, 'awaiting', before)) == 0 then
      redis.call('SREM', queue_key(ordered, 'awaited'), before)
    end
  end
  local head = redis.call('ZRANGE', queue_key(ordered, 'lane', lane), '0', '0', 'WITHSCORES')
  if head[1] then
    awaited = awaited or before
    head = listing_of(ordered, lane, tonumber(head[2]), head[1])
    redis.call('ZADD', queue_key(ordered, 'awaiting', awaited), whole(head.priority), head.ticket)
    redis.call('SADD', queue_key(ordered, 'awaited'), awaited)
    redis.call('HSET', lanes, lane, head.ticket .. ',' .. awaited)
  else
    redis.call('HDEL', lanes, lane)
  end
end

-- Returns how many are ahead of it in its lane.
local function enter_lane(waiter, lane, awaited)
  local members, place = queue_key(waiter.due, 'lane', lane), waiter.due or waiter.ticket
  waiter.lane, may_have_queue = lane, true
  redis.call('ZADD', members, waiter.priority, place)
  redis.call('HSET', key('waiting', waiter.owner), waiter.id, cjson.encode(waiter))
  local ahead = waiter.due and redis.call('ZRANK', members, place) or 0
  if ahead == 0 then
    list_lane(waiter.due, lane, awaited)
  end
  return ahead
end

local function leave_lane(waiter)
  redis.call('ZREM', queue_key(waiter.due, 'lane', waiter.lane), waiter.due or waiter.ticket)
  list_lane(waiter.due, waiter.lane)
end

local function read_waiter(owner, id)
  local stored = redis.call('HGET', key('waiting', owner), id)
  return stored and cjson.decode(stored)
end

local function dequeue(waiter)
  leave_lane(waiter)
  redis.call('ZREM', key('queue'), waiter.ticket)
  redis.call('HDEL', key('waiting', waiter.owner), waiter.id)
  if waiter.tenant then
    count_waiter(waiter, -1)
  end
end

-- Drops up to `most`, and returns whether that was all.
local function drop_waiters(owner, most)
  local ids = redis.call('HKEYS', key('waiting', owner))
  for i = 1, math.min(most, #ids) do
    dequeue(read_waiter(owner, ids[i]))
  end
  redis.call('DEL', key('granted', owner))
  return #ids <= most
end
