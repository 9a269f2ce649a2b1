-- Chooses a request's backends and charges them in one step, so that any number of replicas
-- place requests as one would. Where they have no room, it queues the request.
-- Repeating the call returns the same result.
--
-- Input:  id, and request: the SchedulingRequest of proxy/core/placement.py
-- Result: the lease as JSON; {'full'}; nil if nothing can serve it; or
--         {'queued', time of arrival, waiters ahead in its lane, microseconds until it is late}
--include lib/queue/admit

local function enqueue(id, json, request, awaited)
  local time = redis.call('TIME')
  local arrived = json.arrived or time[1] .. string.format('%06d', time[2])
  request.arrived = tonumber(arrived)
  local waiter = {
    owner = replica, id = id, arrived = arrived, ticket = arrived .. ' ' .. replica .. ' ' .. id,
    priority = whole(order(request, config)), demand = cjson.encode(json),
    due = is_ordered and due_for(request, replica, id) or nil,
  }
  local ahead = enter_lane(waiter, lane_of(request), awaited)
  redis.call('ZADD', key('queue'), waiter.priority, waiter.ticket)
  return waiter, ahead
end

-- What a new request with room has to await, if others may have a better claim to that room.
local function awaited_by_newcomer(id, request, placement)
  if not has_queue() then
    return nil
  end
  local own = request.may_hold and { priority = order(request, config), ticket = due_for(request, replica, id) }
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

  local request, placement = try_to_place(json)
  local has_slot = can_grant(placement)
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
  local was_accepted = request.is_resumed or json.arrived
  if not was_accepted and redis.call('ZCARD', key('queue')) > config.queue_size then
    dequeue(read_waiter(replica, id) or waiter)
    json.may_hold, json.is_overdue = nil, true -- holding refuses nothing
    return request.may_hold and reserve(call) or { 'full' }
  end
  return { 'queued', waiter.arrived, ahead, request.timing and may_go_on(request) and slack_of(request) or 0 }
end
