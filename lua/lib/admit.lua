-- Gives free slots to waiters, in order, and tells their replicas to collect them.
--include grant
--include waiter

-- Per script, so that Redis is never held up. Collecting them admits the next.
local MAX_STEPS = 200

local function lane_of(demand)
  return table.concat({
    demand.plan, demand.alone and 'alone' or '',
    demand.pinned.prefill or '', demand.pinned.decode or '',
    demand.wanted.prefill or '', demand.wanted.decode or '',
    table.concat(demand.avoided, ','), table.concat(demand.excluded, ','), demand.model or '',
  }, '|')
end

-- The one backend without whose release the offer cannot be taken, or ''.
local function awaited_by(offer)
  local answering = offer and offer.answering
  return answering and answering.score >= FULL and answering.only or ''
end

local function head_of(lane)
  local head = redis.call('ZRANGE', key('lane', lane), '0', '0', 'WITHSCORES')
  return head[1] and { ticket = head[1], priority = tonumber(head[2]) }
end

local function first_of(heads)
  local first, best
  for lane, head in pairs(heads) do
    if not best or head.priority < best.priority
      or (head.priority == best.priority and head.ticket < best.ticket) then
      first, best = lane, head
    end
  end
  return first
end

-- `freed`, if given, has the addresses of the only backends that may have gained room.
local function admit(freed)
  if not has_queue() then
    return
  end
  local heads, told = {}, {}
  for lane, awaited in pairs(read_hash(key('lanes'))) do
    if not freed or awaited == '' or freed[awaited] then
      heads[lane] = head_of(lane)
    end
  end
  for _ = 1, MAX_STEPS do
    local lane = first_of(heads)
    if not lane then
      break
    end
    local waiter = read_waiter(string.match(heads[lane].ticket, '%d+ (%S+) (%d+)'))
    local demand = read_demand(cjson.decode(waiter.demand))
    local offer = offer_for(demand)
    if offer and can_take(offer) then
      dequeue(waiter)
      redis.call('HSET', key('granted', waiter.owner), waiter.id,
        grant(waiter.owner, waiter.id, demand, offer))
      told[waiter.owner] = told[waiter.owner] or redis.pcall('PUBLISH', key('grants', waiter.owner), '')
      heads[lane] = head_of(lane)
    elseif lane_of(demand) ~= lane then -- its session has been bound meanwhile
      leave_lane(waiter)
      enter_lane(waiter, lane_of(demand), awaited_by(offer))
      heads[lane] = head_of(lane)
    else
      redis.call('HSET', key('lanes'), lane, awaited_by(offer))
      heads[lane] = nil
    end
  end
  write_commits()
end
