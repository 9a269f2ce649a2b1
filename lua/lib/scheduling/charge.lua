-- What a placement adds to its backends' load.

-- A backend that prefills is charged for the part of the prompt that it has not cached.
local function charge_for(request, backend, config, load, prefills)
  local charge = {
    backend = backend.address, url = backend.url, role = backend.role,
    incarnation = backend.incarnation, load = load + (prefills and request.load.prefill or 0),
  }
  if request.prefix and backend.role ~= 'decode' then
    charge.cached = request.prefix.shares[backend.address] or request.prefix.common_share
    local saved = math.floor(charge.cached * request.tokens * config.token_cost)
    charge.load = math.max(load + 1, charge.load - saved)
  end
  return charge
end

local function lease_for(request, placement, config)
  local prefill, decode = placement.prefill, placement.decode
  return {
    prefill = prefill and charge_for(request, prefill.backend, config, 0, true),
    decode = charge_for(request, decode.backend, config, request.load.decode, not prefill),
  }
end
