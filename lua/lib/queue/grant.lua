-- Turns a route that has room into a lease.
local cost, leases, pools = require('scheduling/cost'), require('queue/leases'), require('fleet/pools')

local grant = {}

-- Why a backend won, for the log.
local function reason_for(request, picked)
  local backend, leg = picked.backend, cost.leg_of(picked.backend)
  if picked.is_tied then
    return request.pinned[leg] and 'pin' or 'session'
  elseif request.prefix and request.prefix.shares[backend.name] then
    return 'cache'
  elseif request.drawn[leg] == backend.address then
    return 'weight'
  end
  return (picked.turn and 'turn') or (backend.role ~= 'decode' and cost.is_time(request, leg) and 'time') or 'load'
end

-- A backend that prefills is charged for the part of the prompt that it has not cached.
local function charge_for(request, picked, config, load)
  local backend, prefix, timing = picked.backend, request.prefix, request.timing
  local charge = {
    backend = backend.address, url = backend.url, role = backend.role, incarnation = backend.incarnation,
    load = load + (picked.partner and 0 or request.prefill_load),
    why = reason_for(request, picked), rank = backend.rank, ranks = backend.ranks and #backend.ranks,
    is_measured = timing and backend.capacity > 0 and (backend.rank or not backend.ranks) and true or nil,
  }
  if prefix and backend.role ~= 'decode' then
    charge.cached, charge.likely = prefix.shares[backend.name] or prefix.common_share, prefix.likely_shares[backend.name]
    charge.load = math.max(load + 1, charge.load - math.floor(charge.cached * request.tokens * config.token_cost))
  end
  if timing and backend.role ~= 'decode' then
    charge.work, charge.ahead = math.ceil(cost.work(request, backend)), backend.backlog
    charge.slowness = backend.slowness ~= 1 and backend.slowness or nil
  elseif backend.role == 'prefill' then
    charge.work = 1000 * charge.load -- which is roughly milliseconds
  end
  if timing and backend.role ~= 'prefill' then
    charge.beside = math.floor(backend.load)
    charge.decode_slowness = backend.decode_slowness ~= 1 and backend.decode_slowness or nil
  end
  return charge
end

local function remember_prefix(tx, request, picked)
  local backend = picked.backend
  local worth = cost.cache_worth(request, backend, tx.config)
  local paid = (pools.burden(backend, tx.config) / backend.weight - picked.lowest) * cost.unit(request, cost.leg_of(backend))
  local holder = not backend.rank and backend.engine or backend -- the engine, where that chooses the rank
  require('affinity/prefixes').remember(tx, request, holder, worth > 0 and paid / worth or 0)
end

-- Returns the lease as JSON.
function grant.lease(tx, owner, id, request, route)
  local prefilling, tenant = route.partner or route, request.tenant
  local lease = {
    prefill = route.partner and charge_for(request, route.partner, tx.config, 0),
    decode = charge_for(request, route, tx.config, request.decode_load),
  }
  if tenant then
    -- Work that nobody else waits for is not held against a tenant.
    lease.decode.tenant, lease.decode.slots = tenant.name, tenant.slots
    lease.decode.is_shared = not request.is_resumed and tx:has_queue() or nil
  end
  if request.session or request.reply then
    require('affinity/sessions').bind(tx, request, lease)
  end
  if lease.decode.is_shared then
    require('queue/tenants').charge_share(tx, tenant)
  end
  if request.prefix and prefilling.backend.role ~= 'decode' then
    remember_prefix(tx, request, prefilling)
  end
  for _, picked in ipairs({ route, route.partner }) do
    if picked.turn then
      pools.set_turn(tx, picked.pool, picked.turn)
    end
    if picked.backend.rank then
      require('fleet/ranks').take_turn(picked.backend)
    end
  end
  return leases.add(tx, owner, id, lease)
end

return grant
