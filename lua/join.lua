-- Registers a replica's new connection, and puts back whatever Redis lost or missed meanwhile.
-- From here on, calls from the replica's older connections are refused.
--
-- Input:  format       the state format that the replica speaks
--         ttl          milliseconds until the replica counts as dead
--         description  text for people, kept in the heartbeat key
--         view         {version, forgotten_at, records}, as last read from Redis
--         declared     [{address, url, role}], from the replica's flags
--         reached      address -> models (JSON text), for the backends that it believes are up
--         leases       id -> lease
-- Result: the whole view; see lib/view.lua
--include format
--include lease
--include restore
--include view

local format, ttl, description = input.format, input.ttl, input.description
local view, declared, reached, leases = input.view, input.declared, input.reached, input.leases

-- A tombstone stays one, so a starting replica does not bring back what an operator removed.
local function declare(address, url, role)
  redis.call('SADD', key('declared', replica), address)
  local backend = read_backend(address) or new_backend(address, url, role)
  local has_moved = backend.by_api == '0' and (backend.url ~= url or backend.role ~= role)
  if has_moved then
    backend.url, backend.role = url, role
  end
  if has_moved or backend.by_flags == '0' then
    backend.by_flags = '1'
    save_backend(backend, 'add')
  end
end

-- Or a backend that came up during an outage would get no requests until its next probe.
local function vouch_for(address, models)
  local backend = read_backend(address)
  if backend and backend.state ~= 'removed' and backend.health ~= 'up' then
    backend.health, backend.models = 'up', models
    save_backend(backend, 'health')
  end
end

if generation <= (tonumber(redis.call('HGET', key('generations'), replica)) or 0) then
  return redis.error_reply('FENCED this replica has a newer connection')
end

redis.call('HSET', key('meta'), 'format', format)
redis.call('HSET', key('generations'), replica, generation)
redis.call('SADD', key('replicas'), replica)
beat(ttl, description)
if view.version > meta('version') then
  start_recovery(ttl)
end

restore(view)
for _, backend in ipairs(declared) do
  declare(backend.address, backend.url, backend.role)
end
for address, models in pairs(reached) do
  vouch_for(address, models)
end
replace_leases(replica, leases, {})
request_review()
return view_since(0)
