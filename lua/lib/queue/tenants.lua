-- Tenants' rates, caps and shares. `tenant` is the TenantTerms of proxy/core/placement.py.
--
-- Shares are start-time fair queueing. Each grant moves a tenant's virtual time on by its work
-- over its share, and the tenant with the lowest goes next. None is ever behind the latest grant,
-- so idling earns nothing. Tenants compete only within one priority and one base model.
local whole = require('util').whole

local IDLE_TENANT_MS = '3600000'
local RATES = { 'requests', 'tokens' }

local tenants = {}

local function change(tx, name, ...)
  redis.call('HSET', tx:key('tenant', name), ...)
  redis.call('PEXPIRE', tx:key('tenant', name), IDLE_TENANT_MS)
end

-- Rates are token buckets that hold a minute's worth, and a request that is larger than that leaves a debt. Takes
-- a request out of them, or returns {the rate that it exceeds, milliseconds to wait, requests left, tokens left}.
function tenants.take_rates(tx, tenant)
  if not (tenant.requests_per_minute or tenant.tokens_per_minute) then
    return nil
  end
  local stored = redis.call('HMGET', tx:key('tenant', tenant.name), 'requests', 'tokens', 'time')
  local minutes = math.max(0, tx:now() - (tonumber(stored[3]) or 0)) / 60e6
  local wanted, left, exceeded, longest = { 1, tenant.tokens }, {}, nil, 0
  for i, rate in ipairs(RATES) do
    local limit = tenant[rate .. '_per_minute']
    left[i] = limit and math.min(limit, (tonumber(stored[i]) or limit) + limit * minutes)
    local wait = limit and wanted[i] > 0 and math.ceil((math.min(wanted[i], limit) - left[i]) / limit * 60e3) or 0
    if wait > longest then
      exceeded, longest = rate, wait
    end
  end
  if exceeded then
    return { exceeded, longest, math.floor(left[1] or 0), math.floor(left[2] or 0) }
  end
  change(tx, tenant.name, 'requests', left[1] and left[1] - 1 or '',
    'tokens', left[2] and left[2] - wanted[2] or '', 'time', whole(tx:now()))
end

-- What a waiter awaits while its tenant is at its cap.
function tenants.cap_name(name)
  return 'tenant ' .. name
end

-- A request that is larger than the cap, as after a change of that, goes alone.
function tenants.is_at_cap(tx, tenant)
  local inflight = tonumber(redis.call('HGET', tx:key('tenants', 'inflight'), tenant.name)) or 0
  return inflight > 0 and inflight + (tenant.slots or 1) > tenant.max_inflight
end

function tenants.count_inflight(tx, name, added)
  if redis.call('HINCRBY', tx:key('tenants', 'inflight'), name, whole(added)) <= 0 then
    redis.call('HDEL', tx:key('tenants', 'inflight'), name)
  end
  if added < 0 then
    tx.opened[tenants.cap_name(name)] = true
  end
end

function tenants.virtual_time(tx, tenant)
  local latest = tonumber(redis.call('HGET', tx:key('tenants', 'time'), tenant.priority .. ' ' .. tenant.scope)) or 0
  return math.max(latest, tonumber(redis.call('HGET', tx:key('tenant', tenant.name), 'time ' .. tenant.scope)) or 0)
end

function tenants.charge_share(tx, tenant)
  local start, scope = tenants.virtual_time(tx, tenant), tenant.scope
  local work = tenant.work + (tonumber(redis.call('HGET', tx:key('tenant', tenant.name), 'owed ' .. scope)) or 0)
  change(tx, tenant.name, 'time ' .. scope, start + math.max(0, work) / tenant.share,
    'owed ' .. scope, whole(math.min(0, work)))
  redis.call('HSET', tx:key('tenants', 'time'), tenant.priority .. ' ' .. scope, start)
end

-- Corrects what a request was charged, by how much its `tokens` and its `work` were too low.
function tenants.settle(tx, name, scope, tokens, work)
  local key = tx:key('tenant', name)
  if tokens and tonumber(redis.call('HGET', key, 'tokens')) then
    redis.call('HINCRBYFLOAT', key, 'tokens', whole(-tokens))
  end
  if work and redis.call('HEXISTS', key, 'owed ' .. scope) == 1 then
    redis.call('HINCRBY', key, 'owed ' .. scope, whole(work))
  end
end

return tenants
