-- Tenants' rates, caps and shares. `tenant` is the TenantTerms of proxy/core/placement.py.
--
-- Shares are start-time fair queueing. Each grant moves a tenant's virtual time on by its work
-- over its share, and the tenant with the lowest goes next. None is ever behind the latest grant,
-- so idling earns nothing. Tenants compete only within one priority and one base model.
--include lib/clock
--include lib/scheduling/rates

local IDLE_TENANT_MS = '3600000'

local function change_tenant(name, ...)
  redis.call('HSET', key('tenant', name), ...)
  redis.call('PEXPIRE', key('tenant', name), IDLE_TENANT_MS)
end

local function take_rates(tenant)
  if not (tenant.requests_per_minute or tenant.tokens_per_minute) then
    return nil
  end
  local stored = redis.call('HMGET', key('tenant', tenant.name), 'requests', 'tokens', 'time')
  local bucket = { requests = tonumber(stored[1]), tokens = tonumber(stored[2]), time = tonumber(stored[3]) }
  local refusal = take_from(bucket, tenant, microseconds())
  change_tenant(tenant.name, 'requests', bucket.requests or '', 'tokens', bucket.tokens or '', 'time', whole(bucket.time))
  return refusal
end

local function is_at_cap(tenant)
  return tenant and tenant.max_inflight
    and exceeds_cap(tenant, tonumber(redis.call('HGET', key('tenants', 'inflight'), tenant.name)) or 0)
end

local function count_inflight(name, change)
  if redis.call('HINCRBY', key('tenants', 'inflight'), name, whole(change)) <= 0 then
    redis.call('HDEL', key('tenants', 'inflight'), name)
  end
end

local function virtual_time(name, priority, scope)
  local latest = tonumber(redis.call('HGET', key('tenants', 'time'), priority .. ' ' .. scope)) or 0
  return math.max(latest, tonumber(redis.call('HGET', key('tenant', name), 'time ' .. scope)) or 0)
end

-- A request that was tied to its backend may have overtaken others, and says nothing of their turn.
local function charge_share(tenant, was_in_turn)
  local name, scope = tenant.name, tenant.scope
  local start = virtual_time(name, tenant.priority, scope)
  local work = tenant.work + (tonumber(redis.call('HGET', key('tenant', name), 'owed ' .. scope)) or 0)
  change_tenant(name, 'time ' .. scope, start + math.max(0, work) / tenant.share, 'owed ' .. scope, whole(math.min(0, work)))
  if was_in_turn then
    redis.call('HSET', key('tenants', 'time'), tenant.priority .. ' ' .. scope, start)
  end
end

local function count_waiter(waiter, change)
  local own = key('tenants', 'queue:' .. waiter.tenant)
  if change > 0 then
    redis.call('ZADD', own, waiter.priority, waiter.ticket)
  else
    redis.call('ZREM', own, waiter.ticket)
  end
  if tonumber(redis.call('ZINCRBY', key('tenants', 'queued'), whole(change), waiter.tenant)) <= 0 then
    redis.call('ZREM', key('tenants', 'queued'), waiter.tenant)
  end
end

-- The owner and id of the last waiter of the tenant that has most, if that has more than `name`.
local function last_of_the_greediest(name)
  local most = redis.call('ZREVRANGE', key('tenants', 'queued'), '0', '0', 'WITHSCORES')
  if most[1] and tonumber(most[2]) > (tonumber(redis.call('ZSCORE', key('tenants', 'queued'), name)) or 0) then
    return string.match(redis.call('ZREVRANGE', key('tenants', 'queue:' .. most[1]), '0', '0')[1], '(%S+) (%d+)$')
  end
end
