-- What a placement adds to its backends' load.
--include lib/scheduling/score
--export lease_for

-- Why a backend won, for the log.
local function reason_for(request, picked)
  local backend, leg = picked.backend, leg_of(picked.backend)
  if picked.tied_to then
    return request.pinned[leg] and 'pin' or 'session'
  elseif request.prefix and request.prefix.shares[backend.name] then
    return 'cache'
  elseif request.drawn[leg] == backend.address then
    return 'weight'
  end
  return (picked.turn and 'turn') or (is_timed(request, backend) and 'time') or 'load'
end

-- A backend that prefills is charged for the part of the prompt that it has not cached.
local function charge_for(request, picked, config, load, prefills)
  local backend = picked.backend
  local charge = {
    backend = backend.address, url = backend.url, role = backend.role,
    incarnation = backend.incarnation, load = load + (prefills and request.load.prefill or 0),
    why = reason_for(request, picked), rank = backend.rank, ranks = backend.ranks and #backend.ranks,
  }
  if request.prefix and backend.role ~= 'decode' then
    charge.cached = cached_share_on(request, backend)
    local saved = math.floor(charge.cached * request.tokens * config.token_cost)
    charge.load = math.max(load + 1, charge.load - saved)
  end
  charge.is_measured = request.timing and backend.capacity > 0 and (backend.rank or not backend.ranks) and true or nil
  if request.timing and backend.role ~= 'decode' then
    charge.work, charge.ahead = math.ceil(work_on(request, backend)), backlog_of(backend, request.now)
    charge.likely = request.prefix and request.prefix.likely_shares[backend.name]
    charge.slowness = backend.slowness ~= 1 and backend.slowness or nil
  end
  if request.timing and backend.role ~= 'prefill' then
    charge.beside = backend.load
    charge.decode_slowness = backend.decode_slowness ~= 1 and backend.decode_slowness or nil
  end
  return charge
end

local function lease_for(request, placement, config)
  local prefill, decode = placement.prefill, placement.decode
  local lease = {
    prefill = prefill and charge_for(request, prefill, config, 0, true),
    decode = charge_for(request, decode, config, request.load.decode, not prefill),
  }
  if request.tenant then
    lease.decode.tenant, lease.decode.slots = request.tenant.name, request.tenant.slots
  end
  return lease
end
