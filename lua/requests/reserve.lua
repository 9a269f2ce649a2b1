-- Chooses a request's backends and charges them in one step, so that any number of replicas
-- place requests as one would. Where they have no room, it queues the request.
-- Repeating the call returns the same result.
--
-- Input:  id, and demand: the Demand of proxy/scheduler/placement.py
-- Result: the lease as JSON; {'queued', time of arrival}; {'full'}; or nil if nothing can serve it
--include lib/queue/admit

local function reserve(call)
  local id, demand = call.id, call.demand
  local granted = redis.call('HGET', key('leases', replica), id)
  if granted then
    return granted
  end

  local waiter = has_queue() and read_waiter(replica, id)
  if waiter then
    return { 'queued', waiter.arrived }
  end

  local offer = offer_for(read_demand(demand))
  local has_room = offer and can_take(offer)
  -- A finished prefill cannot wait, as its prefiller holds the KV for only a short time.
  local is_urgent = demand.plan == 'decode'
  if has_room and (is_urgent or not (is_unsettled and has_queue())) then
    return grant(replica, id, demand, offer)
  elseif is_urgent or (is_let_in(demand) and not offer) then
    return nil
  end

  local time = redis.call('TIME')
  local arrived = demand.arrived or time[1] .. string.format('%06d', time[2])
  demand.hits = nil
  waiter = {
    owner = replica, id = id, arrived = arrived, ticket = arrived .. ' ' .. replica .. ' ' .. id,
    priority = demand.is_resumed and RESUMED or whole(demand.priority or 0),
    demand = cjson.encode(demand),
  }
  enter_lane(waiter, lane_of(demand), has_room and ANY or (awaited_by(demand, offer)))
  redis.call('ZADD', key('queue'), waiter.priority, waiter.ticket)

  if has_room then -- which others may have a better claim to
    admit()
    if redis.call('HDEL', key('granted', replica), id) == 1 then
      return redis.call('HGET', key('leases', replica), id)
    end
  end
  local was_accepted = demand.is_resumed or demand.arrived
  if not was_accepted and redis.call('ZCARD', key('queue')) > rules.queue_size then
    dequeue(read_waiter(replica, id) or waiter)
    return { 'full' }
  end
  return { 'queued', arrived }
end
