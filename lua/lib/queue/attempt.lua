-- One attempt to place a request, and what it awaits if that fails.
--
-- A request that waits for one backend reserves it: no later one that waits for room goes there.
-- Others use the rest. A request's standing in the queue is:
--   order          its place in the whole queue; nil if the queue is empty
--   reserved       the names of the backends that it has reserved
--   lacked_memory  it has waited for a decoder's memory, and keeps that while it waits for a prefiller
--   is_narrow      all room has been offered to its lane before, so a shortlist will do
local requests, routes = require('scheduling/request'), require('scheduling/routes')
local budget, gate = require('budget'), require('fleet/gate')

local attempt = {}

-- The request, with what Redis knows of it.
function attempt.read(tx, json)
  local request = requests.read(json, tx.config, tx:now())
  if request.session or request.follows then
    require('affinity/sessions').recall(tx, request)
  end
  request.prefix = request.prefix_hashes and require('affinity/prefixes').look_up(tx, request)
  return request
end

-- `wait.chosen` names what it has reserved of its own choice. Those behind it may choose otherwise.
function attempt.lane_of(request, wait)
  local tenant = request.tenant
  return (tenant and tenant.name .. ' ' .. tenant.priority .. '>' or '') .. (request.is_resumed and 'resumed|' or '')
    .. requests.needs(request) .. (wait and wait.chosen or '')
end

function attempt.waiting_for(condition)
  return { reserved = {}, condition = condition }
end

local function reserve(wait, picked)
  local name = picked.lack == 'slot' and picked.backend.address or picked.backend.name
  wait.reserved[#wait.reserved + 1] = name
  wait.chosen = picked.is_tied and wait.chosen or wait.chosen .. ' @' .. name
end

-- No prefiller is kept while the decoder lacks room, since that may take long.
local function wait_for_room(tx, request, route)
  local lacking, wait = route.lack and route or route.partner, { reserved = {}, chosen = '' }
  local lacks_memory = lacking.lack == 'memory'
  local prefers_it = lacking.lack == 'time' -- to others that have room, or else smaller ones would take it
    and (lacking.has_rival or request.reserved[lacking.backend.name] or lacking.backend.backlog < (request.timing.lead or 0))
  wait.lacked_memory = lacks_memory or request.lacked_memory
  if lacking ~= route and request.lacked_memory then
    reserve(wait, route)
  end
  if lacking.is_tied or lacks_memory or prefers_it then
    reserve(wait, lacking)
  end
  if not (lacking.is_tied or prefers_it) then
    local leg = (tx.config.pair_by_group and 'either') or (lacking == route and 'decode') or 'prefill'
    wait.condition = (lacks_memory and 'other ' or '') .. leg .. ' room for ' .. requests.needs(request)
    wait.room = { leg = leg, model = request.pool_model or request.model }
  end
  return wait
end

-- An earlier waiter keeps its tenant's slots, or single sequences would starve one that needs several.
local function wait_for_tenant(tx, request)
  local tenants = require('queue/tenants')
  local name = tenants.cap_name(request.tenant.name)
  local must_wait = tenants.is_at_cap(tx, request.tenant)
    or (request.order and require('queue/waiters').is_awaited_before(tx, name, request.order))
  return must_wait and attempt.waiting_for(name) or nil
end

-- Returns a route that has room; or else nil, the wait, and whether nothing could serve it.
function attempt.make(tx, request)
  tx:spend(budget.ATTEMPT)
  local has_own_cap = request.tenant and request.tenant.max_inflight
  local wait = not gate.lets_in(tx, request.is_resumed) and attempt.waiting_for('the gate')
    or (has_own_cap and wait_for_tenant(tx, request))
  if wait then
    return nil, wait
  end
  local route = routes.choose(tx, request)
  if not route then
    return nil, attempt.waiting_for('a backend for ' .. requests.needs(request)), true
  elseif route.lack or (route.partner and route.partner.lack) then
    return nil, wait_for_room(tx, request, route)
  end
  -- While Redis may lack some leases, nobody knows whether a cap leaves room.
  if tx.meta.uncertain and (has_own_cap or tx.config.max_inflight or (route.partner and tx.config.max_prefill_inflight)) then
    return nil, attempt.waiting_for('the recovery')
  end
  return route
end

return attempt
