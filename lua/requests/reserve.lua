-- Chooses a request's backends and charges them in one step, so that any number of replicas
-- place requests as one would. Where they have no room, it queues the request.
-- Repeating the call returns the same result.
--
-- Input:  id, and request: the SchedulingRequest of proxy/core/placement.py
-- Result: the lease as JSON; {'queued', time of arrival}; {'full'}; or nil if nothing can serve it
--include lib/queue/admit

local function enqueue(id, json, request, awaited)
  local time = redis.call('TIME')
  local arrived = json.arrived or time[1] .. string.format('%06d', time[2])
  local waiter = {
    owner = replica, id = id, arrived = arrived, ticket = arrived .. ' ' .. replica .. ' ' .. id,
    priority = whole(order(request, config)), demand = cjson.encode(json),
  }
  enter_lane(waiter, lane_of(request), awaited)
  redis.call('ZADD', key('queue'), waiter.priority, waiter.ticket)
  return waiter
end

local function reserve(call)
  local id, json = call.id, call.request
  local granted = redis.call('HGET', key('leases', replica), id)
  if granted then
    return granted
  end

  local waiter = has_queue() and read_waiter(replica, id)
  if waiter then
    return { 'queued', waiter.arrived }
  end

  local request, placement = try_to_place(json)
  local has_slot = can_grant(placement)
  -- A finished prefill cannot wait, as its prefiller holds the KV for only a short time.
  local is_urgent = request.plan == 'decode'
  if has_slot and (is_urgent or not (is_unsettled and has_queue())) then
    return grant(replica, id, request, placement)
  elseif is_urgent or (may_go_on(request) and not placement) then
    return nil
  end

  waiter = enqueue(id, json, request, has_slot and ANY or (awaited_by(request, placement)))
  if has_slot then -- which others may have a better claim to
    admit()
    if redis.call('HDEL', key('granted', replica), id) == 1 then
      return redis.call('HGET', key('leases', replica), id)
    end
  end
  local was_accepted = request.is_resumed or json.arrived
  if not was_accepted and redis.call('ZCARD', key('queue')) > config.queue_size then
    dequeue(read_waiter(replica, id) or waiter)
    return { 'full' }
  end
  return { 'queued', waiter.arrived }
end
