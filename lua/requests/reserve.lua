-- Chooses a request's backends and charges them in one step, so that any number of replicas
-- place requests as one would. Where they have no room, it queues the request.
-- Repeating the call returns the same result.
--
-- Input:  id, and request: the SchedulingRequest of proxy/core/placement.py
-- Result: the lease as JSON; {'full'}; nil if nothing can serve it;
--         {'limited', ...} as in lib/scheduling/rates.lua; or
--         {'queued', time of arrival, waiters ahead in its lane, microseconds until it is late}
--include lib/queue/admit
--export reserve

local function enqueue(id, json, request, awaited)
  local time = redis.call('TIME')
  local arrived = json.arrived or time[1] .. string.format('%06d', time[2])
  request.arrived = tonumber(arrived)
  local waiter = {
    owner = replica, id = id, arrived = arrived, ticket = arrived .. ' ' .. replica .. ' ' .. id,
    priority = whole(order(request, config)), demand = cjson.encode(json),
    due = is_ordered and due_for(request, replica, id) or nil,
    tenant = is_ordered and request.tenant and request.tenant.name or nil,
  }
  local ahead = enter_lane(waiter, lane_of(request), awaited)
  redis.call('ZADD', key('queue'), waiter.priority, waiter.ticket)
  if waiter.tenant then
    count_waiter(waiter, 1)
  end
  return waiter, ahead
end

-- Makes room in a full queue, if another tenant has more of it. Returns whether it has.
local function turn_away_another(tenant)
  local owner, id = last_of_the_greediest(tenant)
  local last = owner and read_waiter(owner, id)
  if last and tonumber(last.priority) ~= RESUMED then
    dequeue(last)
    redis.call('HSET', key('granted', owner), id .. ' full', '')
    redis.pcall('PUBLISH', key('grants', owner), '')
    return true
  end
end

-- What a new request with room has to await, if others may have a better claim to that room.
local function awaited_by_newcomer(id, request, placement)
  if not has_queue() then
    return nil
  end
  local cap = request.tenant and request.tenant.max_inflight and not request.is_resumed and TENANT .. request.tenant.name
  if cap and not is_unsettled and redis.call('EXISTS', queue_key(is_ordered, 'awaiting', cap)) == 1 then
    return cap -- or single sequences would starve a request that needs several slots
  end
  local own = request.may_hold and listing_of(true, lane_of(request), order(request, config), due_for(request, replica, id))
  return is_unsettled and ANY or awaited_by_earlier(request, placement, own)
end

local function reserve(call)
  local id, json = call.id, call.request
  local granted = redis.call('HGET', key('leases', replica), id)
  if granted then
    return granted
  end

  local waiter = has_queue() and read_waiter(replica, id)
  if waiter then
    return { 'queued', waiter.arrived, 0, 0 }
  end

  local was_accepted = json.is_resumed or json.is_accepted or json.arrived
  local refusal = json.tenant and not (was_accepted or json.is_overdue) and take_rates(json.tenant)
  if refusal then
    return { 'limited', unpack(refusal) }
  end

  local request, placement = try_to_place(json)
  local has_slot = can_grant(request, placement)
  -- A finished prefill cannot wait, as its prefiller holds the KV for only a short time.
  local cannot_wait = request.plan == 'decode' or json.is_overdue
  local awaited = has_slot and not cannot_wait and awaited_by_newcomer(id, request, placement)
  if has_slot and not awaited then
    return grant(replica, id, request, placement)
  elseif cannot_wait or (may_go_on(request) and not placement) then
    return nil
  end

  local waiter, ahead = enqueue(id, json, request, awaited or (awaited_by(request, placement)))
  if awaited == ANY then
    admit()
    if redis.call('HDEL', key('granted', replica), id) == 1 then
      return redis.call('HGET', key('leases', replica), id)
    end
  end
  local is_too_many = not was_accepted and redis.call('ZCARD', key('queue')) > config.queue_size
  if is_too_many and not (waiter.tenant and turn_away_another(waiter.tenant)) then
    dequeue(read_waiter(replica, id) or waiter)
    json.may_hold, json.is_overdue = nil, true -- holding refuses nothing, but it keeps tenants apart
    return request.may_hold and not request.tenant and reserve(call) or { 'full' }
  end
  return { 'queued', waiter.arrived, ahead, request.timing and may_go_on(request) and slack_of(request) or 0 }
end
