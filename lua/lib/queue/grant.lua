-- Turns a route that has room into a lease.
local cost, leases, pools = require('scheduling/cost'), require('queue/leases'), require('fleet/pools')
local tuning = require('tuning')

local grant = {}

-- Why a backend won, for the log.
local function reason_for(request, picked)
  local backend, leg = picked.backend, cost.leg_of(picked.backend)
  if picked.is_tied then
    return request.pinned[leg] and 'pin' or 'session'
  elseif cost.prefix_on(request, backend.role).shares[backend.name] then
    return 'cache'
  elseif request.drawn[leg] == backend.address then
    return 'weight'
  end
  return (picked.turn and 'turn') or (picked.job ~= 'decode' and cost.is_time(request, leg) and 'time') or 'load'
end

-- What is known of the backend's cache, so that the engine's own count can be held against it.
local function note_cache(charge, request, backend, prefix)
  local last_use = prefix.last_use[backend.name]
  charge.cached = prefix.shares[backend.name] or prefix.common_share
  charge.likely = last_use and math.max(prefix.likely_shares[backend.name], prefix.common_share)
  if last_use and last_use.share > 2 * math.max(prefix.common_share, last_use.shared) and request.timing then
    charge.sent, charge.depth = last_use.share, last_use.depth * backend.retention
  end
end

-- What the fleet as a whole knows of the prompt.
local function note_history(tx, charge, request)
  local one, other = request.prefixes.prefill, request.prefixes.decode or request.prefixes.prefill
  local deeper = other.known_share > one.known_share and other or one
  if deeper.known_share == 0 then
    return
  end
  charge.known, charge.held, charge.common = deeper.known_share, cost.cached_share(request), one.common_share
  charge.idle = deeper.used_at and deeper.used_at > 0 and deeper.deepest > deeper.common and tx:now_ms() - deeper.used_at or nil
end

-- A backend that prefills is charged for the part of the prompt that it has not cached.
local function charge_for(tx, request, picked)
  local backend, timing, prefills = picked.backend, request.timing, picked.job ~= 'decode'
  local prefix, is_prefiller = request.prefixes[backend.role], backend.role == 'prefill'
  local charge = {
    backend = backend.address, url = backend.url, role = backend.role, incarnation = backend.incarnation,
    why = reason_for(request, picked), whole = picked.reason, rank = backend.rank, ranks = backend.ranks and #backend.ranks,
    is_measured = timing and backend.capacity > 0 and (backend.rank or not backend.ranks) and true or nil,
    tokens = is_prefiller and request.decode_load or nil,
  }
  local prefill_load = prefills and request.prefill_load or 0
  if prefix then
    note_cache(charge, request, backend, prefix)
  end
  if prefix and prefills then
    note_history(tx, charge, request)
    prefill_load = math.max(1, prefill_load - math.floor(charge.cached * request.tokens * tx.config.token_cost))
  end
  charge.load = prefill_load + (is_prefiller and 0 or request.decode_load)
  if timing and prefills then
    charge.work, charge.ahead = math.ceil(cost.work(request, backend)), backend.backlog
    charge.slowness = backend.slowness ~= 1 and backend.slowness or nil
  elseif is_prefiller then
    charge.work = 1000 * charge.load -- which is roughly milliseconds
  end
  if timing and picked.job ~= 'prefill' then
    charge.beside = math.floor(pools.kv_load(backend))
    charge.decode_slowness = backend.decode_slowness ~= 1 and backend.decode_slowness or nil
  end
  return charge
end

local function remember_prefix(tx, request, picked, prefix)
  local backend = picked.backend
  local worth = cost.cache_worth(request, backend, picked.job, tx.config)
  local paid = worth > 0 and (pools.burden(backend, tx.config) / backend.weight - picked.lowest) * cost.unit(request, cost.leg_of(backend))
  local holder = not backend.rank and backend.engine or backend -- the engine, where that chooses the rank
  local displacing = cost.displaces(request, backend)
  if displacing then
    local hold = math.floor(displacing / 1000 / tuning.DISPLACING_SHARE)
    holder.displaced_until = math.max(holder.displaced_until, tx:now_ms() + hold)
  end
  local output = picked.job == 'prefill' and 0 or request.decode_load - request.tokens
  require('affinity/prefixes').remember(tx, request, prefix, holder, output, paid and paid / worth or 0)
end

-- Returns the lease as JSON.
function grant.lease(tx, owner, id, request, route)
  local tenant = request.tenant
  local lease = { prefill = route.partner and charge_for(tx, request, route.partner), decode = charge_for(tx, request, route) }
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
  for _, picked in ipairs({ route, route.partner }) do
    if request.prefixes[picked.backend.role] then
      remember_prefix(tx, request, picked, request.prefixes[picked.backend.role])
    end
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
