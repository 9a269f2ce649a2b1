-- Gives free slots to waiters, in order, and tells their replicas to collect them.
--include lib/queue/awaited
--include lib/queue/grant
--include lib/queue/waiter
--export due_for, awaited_by_earlier, admit

-- Grants and moves in one script, so that Redis is never held up. `collect` goes on from there.
local steps_left = 200

local function is_serving_and_full(address)
  return stats_of(address).state == 'serving' and is_full(stats_of(address), config)
end

local function has_any_room(freed)
  for address in pairs(freed) do
    if stats_of(address).state == 'serving' and not is_full(stats_of(address), config) then
      return true
    end
  end
end

local function head_at(awaited, rank)
  local head = redis.call('ZRANGE', queue_key(is_ordered, 'awaiting', awaited), whole(rank), whole(rank), 'WITHSCORES')
  return head[1] and { ticket = head[1], priority = tonumber(head[2]), rank = rank }
end

local function precedes(head, other)
  return head.priority < other.priority or (head.priority == other.priority and head.ticket < other.ticket)
end

local function first_of(heads)
  local first, best
  for awaited, head in pairs(heads) do
    if not best or precedes(head, best) then
      first, best = awaited, head
    end
  end
  return first, best
end

local function due_for(request, owner, id)
  return due_of(request) .. ' ' .. owner .. ' ' .. id
end

-- What a request with room must await all the same, because one that goes before it is held there.
local function awaited_by_earlier(request, placement, own)
  for _, picked in ipairs(request.may_hold and { placement.decode, placement.prefill } or NONE) do
    local awaited = room_in(picked.pools[1])
    local head = head_at(awaited, 0)
    if head and precedes(head, own) then
      return awaited
    end
  end
end

-- Grants a waiter its lease, or lists it under what it awaits now. Returns 'granted' or 'moved';
-- or else 'stuck', and 'all stuck' if the others that await the same are sure to be.
local function advance(waiter, awaited, head, freed)
  -- Its tenant has had a grant from another lane meanwhile.
  if waiter.tenant and listing_of(true, waiter.lane, tonumber(waiter.priority), waiter.due).ticket ~= head.ticket then
    list_lane(true, waiter.lane)
    return 'moved'
  end
  local json = cjson.decode(waiter.demand)
  json.arrived = waiter.arrived
  local request, placement = try_to_place(json, freed)
  local lane = lane_of(request)
  if waiter.due and has_become_late(request) then
    leave_lane(waiter)
    json.is_late, request.is_late = true, true
    waiter.demand, waiter.due = cjson.encode(json), due_for(request, waiter.owner, waiter.id)
    enter_lane(waiter, lane, awaited)
    return 'moved'
  end

  local now_awaited, are_all_stuck
  if can_grant(request, placement) then
    now_awaited = awaited_by_earlier(request, placement, head)
  else
    now_awaited, are_all_stuck = awaited_by(request, placement)
  end
  if not now_awaited then
    local lease = grant(waiter.owner, waiter.id, request, placement)
    dequeue(waiter)
    redis.call('HSET', key('granted', waiter.owner), waiter.id, lease)
    write_commits()
    return 'granted'
  elseif lane ~= waiter.lane then -- its session has been bound meanwhile
    leave_lane(waiter)
    enter_lane(waiter, lane, now_awaited)
  elseif now_awaited ~= awaited then
    list_lane(is_ordered, lane, now_awaited)
  else
    return are_all_stuck and 'all stuck' or 'stuck'
  end
  return 'moved'
end

-- `freed`, if given, has the addresses of the only backends that have gained room.
local function admit(freed)
  if is_unsettled then
    freed, is_unsettled = nil, false
    redis.call('HDEL', key('meta'), 'unsettled')
  end
  if not has_queue() then
    return
  end
  local heads, told = {}, {}
  for _, awaited in ipairs(freed and awaited_of(freed) or redis.call('SMEMBERS', queue_key(is_ordered, 'awaited'))) do
    heads[awaited] = (freed or not is_serving_and_full(awaited)) and head_at(awaited, 0) or nil
  end
  while next(heads) and (not freed or config.has_tenants or has_any_room(freed)) do
    if steps_left == 0 then
      unsettle()
      told[replica] = true
      break
    end
    local awaited, head = first_of(heads)
    local waiter = read_waiter(string.match(head.ticket, '(%S+) (%d+)$'))
    local is_done, result = pcall(advance, waiter, awaited, head, freed)
    if not is_done then -- which is this waiter's loss alone, and not the caller's
      dequeue(waiter)
      redis.call('HSET', key('granted', waiter.owner), waiter.id .. ' error', text_of(result))
    end
    if result == 'stuck' or result == 'all stuck' then
      head.rank = result == 'stuck' and head.rank + 1
    else
      steps_left = steps_left - 1
    end
    if result == 'granted' or not is_done then
      told[waiter.owner] = true
    end
    heads[awaited] = head.rank and head_at(awaited, head.rank) or nil
  end
  for owner in pairs(told) do
    redis.pcall('PUBLISH', key('grants', owner), '')
  end
end
