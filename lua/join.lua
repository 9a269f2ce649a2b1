-- Registers a replica's new connection, and puts back whatever Redis lost or missed meanwhile.
-- From here on, calls from the replica's older connections are refused. Its waiters queue anew.
--
-- Input:  format       the state format that the replica speaks
--         ttl          milliseconds until the replica counts as dead
--         description  text for people, kept in the heartbeat key
--         flags        its fleet-wide flags, as JSON text
--         config       the flags' FleetConfig as it last read it from Redis, or its own; JSON text
--         applied      the Applied that it knows; the later version wins
--         view         {version, forgotten_at, records, gate}, as last read from Redis
--         declared     [{address, url, role, group, weight}], from the replica's flags
--         reports      on the pods that it discovers; see lib/fleet/reports.lua
--         reached      address -> models (JSON text), for the backends that it believes are up
--         leases       id -> lease
-- Result: the whole view; see lib/fleet/view.lua
--include lib/format
--include lib/fleet/adopt
--include lib/queue/lease
--include lib/fleet/reports
--include lib/fleet/restore
--include lib/fleet/view
--include lib/queue/ordering

local format, ttl, description = input.format, input.ttl, input.description
local view, declared, reached, leases = input.view, input.declared, input.reached, input.leases

-- A tombstone stays one, so a starting replica does not bring back what an operator removed.
local function declare(given)
  redis.call('SADD', key('declared', replica), given.address)
  local backend = read_backend(given.address) or new_backend(given.address, given.url, given.role)
  local has_moved = false
  for _, field in ipairs(backend.by_api == '0' and { 'url', 'role', 'group', 'weight' } or {}) do
    has_moved = has_moved or backend[field] ~= tostring(given[field])
    backend[field] = tostring(given[field])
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

redis.call('HSET', key('flags'), replica, input.flags)
adopt_config(input.config, view.version == 0)
if input.applied.version > applied_version() then
  local is_first_file = view.version == 0 and cjson.decode(input.applied.rules).has_tenants
  if not (is_first_file and has_first_release()) then
    store_applied(input.applied)
    publish({ event = 'config', version = input.applied.version, cause = 'from replica ' .. replica })
  end
end
update_ordering()
restore(view)
for _, backend in ipairs(declared) do
  declare(backend)
end
take_reports(input.reports)
for address, models in pairs(reached) do
  vouch_for(address, models)
end
drop_waiters(replica)
replace_leases(replica, leases, {})
request_review()
unsettle()
return view_since(0, input.applied.version)
