-- Runs the rules of lib/scheduling on the fleet in Redis, and turns their placement into a lease.
--include lib/affinity/prefixes
--include lib/affinity/sessions
--include lib/queue/lease
--include lib/queue/waiter
--include lib/scheduling/charge
--include lib/scheduling/place

local function may_go_on(request)
  return is_let_in(request.is_resumed, gate or 'awake', gate_mode)
end

-- Returns the request with what Redis knows of it, and its placement; none while it is not let in.
local function try_to_place(json, freed)
  local request = read_request(json, config, is_ordered and microseconds())
  request.freed = freed
  recall_session(request)
  if not may_go_on(request) then
    return request, nil
  end
  write_scores()
  request.prefix = request.prefix_hashes and look_up_prefix(request)
  return request, place(fleet, request, config)
end

-- While Redis may lack some leases, nobody knows whether a capped backend has room.
local function can_grant(request, placement)
  local is_capped = config.max_inflight or (placement and placement.prefill and config.max_prefill_inflight)
    or (request.tenant and request.tenant.max_inflight)
  return placement and has_room(placement) and not (is_capped and is_uncertain) and not is_at_cap(request.tenant)
end

-- Returns the lease as JSON.
local function grant(owner, id, request, placement)
  local lease = lease_for(request, placement, config)
  -- Work that nobody else waits for is not held against a tenant.
  if request.tenant and not request.is_resumed and has_queue() then
    charge_share(request.tenant, not placement.decode.tied_to)
    lease.decode.is_shared = true
  end
  local granted, prefilling = cjson.encode(lease), placement.prefill or placement.decode
  if request.prefix and prefilling.backend.role ~= 'decode' then
    remember_prefix(request, prefilling)
  end
  for _, picked in ipairs({ placement.decode, placement.prefill }) do
    if picked.turn then
      fleet.take_turn(picked.pools[1], picked.turn)
    end
    if picked.backend.rank then
      take_rank_turn(picked.backend)
    end
  end
  if lease.decode.work then
    local backend, work = placement.decode.backend, lease.decode.work
    backend.longest, backend.longest_at = math.max(longest_of(backend, request), work), request.now
    backend.busy_until = request.now + lease.decode.ahead + work
    redis.call('HSET', backend.key, 'busy_until', whole(backend.busy_until),
      'longest', whole(backend.longest), 'longest_at', whole(request.now))
  end
  bind_session(request, lease)
  redis.call('HSET', key('leases', owner), id, granted)
  commit(tally({}, lease, 1))
  return granted
end
