-- The names of what waiters await: the one that a stuck request needs, and those that a release frees.
--include lib/queue/grant
--include lib/queue/waiter
--export ANY, TENANT, room_in, awaited_by, awaited_of

local ANY = 'any backend'
local GATE = 'the gate'
local HELD = 'room in ' -- before the key of a pool
local TENANT = 'tenant ' -- before a name

-- Waiters for adapters that all backends of a role have can await that role's pool together, unless
-- a mixed backend might take some of them and not others.
local function name_of(pool)
  local own = pool_key(pool.role, pool.model, pool.group)
  local is_apart = key_of(pool) == own or redis.call('EXISTS', pool_key('mixed')) == 1
  return is_apart and own or key_of(pool)
end

local function room_in(pool)
  return HELD .. name_of(pool)
end

-- What has to change before a request can be granted: a backend, a pool, or the fleet. Also says
-- whether all others that await the same are sure to be stuck too.
local function awaited_by(request, placement)
  local is_plain = not (next(request.pinned) or request.avoided[1])
  if is_at_cap(request.tenant) then
    return TENANT .. request.tenant.name, true
  elseif not may_go_on(request) or (placement and has_room(placement)) then
    return GATE, not request.tenant or not may_go_on(request)
  elseif not placement then
    return 'a backend for ' .. request.plan .. ' ' .. (request.model or ''), is_plain
  elseif placement.is_one_of_many then
    return ANY, false
  end
  local stuck = placement.decode.backend and placement.prefill or placement.decode
  if request.may_hold and not stuck.tied_to and stuck.floor < FULL then
    return room_in(stuck.pools[1]), true -- smaller ones would take the room that it waits for
  end
  local is_like_all = stuck.tied_to or (is_plain and not next(request.wanted))
  return stuck.tied_to or name_of(stuck.pools[1]), is_like_all and stuck.floor == FULL
end

-- Far fewer pools are awaited than a backend with many adapters is in. A mixed one stands in for any.
local function add_awaited_pools_with(backend, awaited)
  local start = key('pool', '')
  for _, name in ipairs(redis.call('SMEMBERS', queue_key(is_ordered, 'awaited'))) do
    local at = string.find(name, start, 1, true)
    if at and (backend.role == 'mixed' or redis.call('ZSCORE', string.sub(name, at), backend.address)) then
      awaited[#awaited + 1] = name
    end
  end
end

local function awaited_of(freed)
  local awaited = { ANY }
  for name in pairs(freed_tenants) do
    awaited[#awaited + 1], freed_tenants[name] = TENANT .. name, nil
  end
  for address in pairs(freed) do
    local backend = stats_of(address)
    local roles = backend.role == 'mixed' and { 'mixed', 'decode', 'prefill' } or { backend.role }
    awaited[#awaited + 1] = address
    for _, role in ipairs(roles) do
      for _, pool in ipairs(pool_keys_as(role, backend, not adapters_lag)) do
        awaited[#awaited + 1] = pool
        awaited[#awaited + 1] = is_ordered and HELD .. pool or nil
      end
    end
    if backend.has_adapters and adapters_lag then
      add_awaited_pools_with(backend, awaited)
    end
  end
  return awaited
end
